"""One denoising step of a diffusers transformer on the GPU, eager and compiled: `python -m benchmarks.step`.

Each contender has a process of its own: see `turns.py`. Without a GPU it runs on the CPU, to try a command
out: add `--sizes heads=2 tokens=64 text=8`.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

import qtensor
from benchmarks import models, peers, turns
from benchmarks.timing import peak_mib


def unfused(model):
    qtensor.fusion.set_enabled(False)
    qtensor.quantize_(model)


def accurate(model):
    qtensor.quantize_(model, attention="accurate")


def kitchen_on_qtensor(model):
    from qtensor.integrations.comfy_kitchen import register

    register()
    peers.comfy_kitchen(model)


FAST = {"qtensor_fast": partial(qtensor.quantize_, attention="fast")}
CONTENDERS = {"bf16": id, "qtensor": qtensor.quantize_, **FAST, **peers.PEERS, **peers.WITH_ATTENTION}
VARIANTS = {variant.__name__: variant for variant in (unfused, accurate, kitchen_on_qtensor)}
GPU = torch.cuda.is_available()


def prepare(model_name, contender, compiled, sizes):
    """Build and warm one contender. A name such as "qtensor:reduce-overhead" gives a compile mode."""
    contender, _, mode = contender.partition(":")
    model, step = models.build(model_name, "cuda" if GPU else "cpu", **sizes)
    expected, _ = turns.first_call(step)
    (CONTENDERS | VARIANTS)[contender](model)
    if mode:
        model.compile(fullgraph=True, mode=mode)
    elif compiled:
        model.compile_repeated_blocks(fullgraph=not contender.startswith("sdnq"))
    output, seconds = turns.first_call(step)
    figures = {"first_call_s": seconds, "error": ((output - expected).norm() / expected.norm()).item()}
    step()
    return step, figures | ({"peak_mib": peak_mib(step)} if GPU else {})


def show(results):
    """Each row with its gain over bf16, and over the fastest peer with either attention."""
    for row in results:
        rivals = [r for r in results if (r["model"], r["compiled"]) == (row["model"], row["compiled"])]
        gains = ""
        for label, names in ("bf16", ["bf16"]), ("best peer", peers.PEERS | peers.WITH_ATTENTION):
            if times := [rival["wall_ms"] for rival in rivals if rival["contender"] in names]:
                gains += f"  {min(times) / row['wall_ms']:.2f}x {label}"
        how = "compiled" if row["compiled"] else "eager"
        print(f"{row['model']:<16}{row['contender']:<24}{how:<9}", turns.describe(row), gains, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["flux"], choices=models.MODELS)
    parser.add_argument("--eager", nargs="*", default=list(CONTENDERS), help=f"also {list(VARIANTS)}")
    parser.add_argument("--compiled", nargs="*", default=list(CONTENDERS), help=f"also {list(VARIANTS)}")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--sizes", nargs="+", default=[], help="arguments of the models, such as tokens=1024")
    parser.add_argument(
        "--processes", type=int, default=16, help="at once, though never less than one model's"
    )
    parser.add_argument("--json", type=Path, help="where to write the results, with the time of each kernel")
    turns.add_arguments(parser)
    args = parser.parse_args()
    sizes = {"batch": args.batch} | {name: int(n) for name, n in (size.split("=") for size in args.sizes)}
    ways = [(name, False) for name in args.eager] + [(name, True) for name in args.compiled]
    print(torch.cuda.get_device_name() if GPU else "CPU", "torch", torch.__version__)
    results, together = [], max(args.processes // len(ways), 1)
    for first in range(0, len(args.models), together):
        cases = [(model, *way) for model in args.models[first : first + together] for way in ways]
        figures = turns.compete({case: partial(prepare, *case, sizes) for case in cases}, args)
        keys = "model", "contender", "compiled"
        show(rows := [dict(zip(keys, case, strict=True)) | figures[case] for case in figures])
        results += rows
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
