"""What adapters cost FLUX.1: `python -m benchmarks.adapters steps`, or `loading`.

`steps` times a step under each kind of adapter, on every linear layer of the blocks. A "swapped" one follows
another LoRA on a compiled model, and so runs in the graph that serves them all. `loading` times a rank-128
LoRA on the whole model, beside diffusers' own loader on the bf16 one.
"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import diffusers
import torch
from safetensors.torch import save_file

import qtensor
from benchmarks import models, turns
from benchmarks.timing import wall_seconds


def lora(N, K, rank):
    return {"lora_A.weight": (rank, K), "lora_B.weight": (N, rank)}


def loha(N, K, rank):
    return {f"hada_w{i}_{side}": shape for i in "12" for side, shape in (("a", (N, rank)), ("b", (rank, K)))}


def lokr(N, K, blocks):
    return {"lokr_w1": (blocks, blocks), "lokr_w2": (N // blocks, K // blocks)}


# The shapes of a layer's tensors, and for a DoRA, the axis that its lengths are taken along.
KINDS = {
    "lora_32": (partial(lora, rank=32), None),
    "lora_128": (partial(lora, rank=128), None),
    "dora_32": (partial(lora, rank=32), 1),
    "dora_32_by_input": (partial(lora, rank=32), 0),
    **{f"loha_{rank}": (partial(loha, rank=rank), None) for rank in (8, 16, 32)},
    **{f"lokr_{blocks}": (partial(lokr, blocks=blocks), None) for blocks in (4, 16)},
}


def adapter(model, kind):
    """A state dict with random values."""
    (shapes, axis), state = KINDS[kind], {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and "blocks." in name:
            parts = {key: torch.randn(shape) / 100 for key, shape in shapes(*layer.weight.shape).items()}
            if axis is not None:
                parts["dora_scale"] = layer.weight.float().norm(dim=axis, keepdim=True).cpu()
            state |= {f"transformer.{name}.{key}": part.bfloat16() for key, part in parts.items()}
    return state


def prepare(case, compiled, device, sizes):
    warnings.filterwarnings("ignore", ".*records no alpha")
    model, step = models.build("flux", device, **sizes)
    kind, _, swapped = case.partition(":")
    kinds = ["lora_32" if kind == "lora_128" else "lora_128"] * bool(swapped) + [kind] * (kind in KINDS)
    states = [adapter(model, each) for each in kinds]
    if kind != "bf16":
        qtensor.quantize_(model)
    if compiled:
        model.compile_repeated_blocks(fullgraph=True)
    for state in states:
        qtensor.load_lora_(model, state, name="style")
    return step, {"first_call_s": turns.first_call(step)[1]}


def steps(args, device, sizes):
    cases = "bf16", "int8", *args.cases
    prepared = {("flux", case): partial(prepare, case, not args.eager, device, sizes) for case in cases}
    results = turns.compete(prepared, args)
    bf16, int8 = (results["flux", case]["wall_ms"] for case in cases[:2])
    for (_, case), figures in results.items():
        wall = figures["wall_ms"]
        print(
            f"{case:<20}",
            turns.describe(figures),
            f" {bf16 / wall:.2f}x bf16  {wall / int8 - 1:+.0%} on int8",
        )


def loading(args, device, sizes):
    model, _ = models.build("flux_12b", device, **sizes)
    others = "scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"
    pipe = diffusers.FluxPipeline(transformer=model, **dict.fromkeys(others))
    with tempfile.TemporaryDirectory() as folder:
        first, second = (Path(folder) / f"{name}.safetensors" for name in "ab")
        for path in first, second:
            save_file(adapter(model, "lora_128"), path)
        print(f"each file has {first.stat().st_size / 2**20:.0f} MiB, and is in the page cache")
        theirs = partial(pipe.load_lora_weights, adapter_name="style")
        actions = partial(theirs, first), partial(theirs, second, hotswap=True), pipe.unload_lora_weights
        report("diffusers", *actions, partial(pipe.set_adapters, "style", 0.5))
        qtensor.quantize_(model)
        ours = partial(qtensor.load_lora_, pipe, name="style")
        actions = partial(ours, first), partial(ours, second), partial(qtensor.unload_lora_, pipe)
        report("qtensor", *actions, partial(qtensor.set_lora_strength_, pipe, 0.5))


def report(loader, load, swap, unload, set_strength):
    """The better of two rounds, since the first also imports modules and compiles kernels."""
    actions = {"load": load, "swap": swap, "strength": set_strength, "unload": unload}
    rounds = [{name: wall_seconds(action, 1) for name, action in actions.items()} for _ in range(2)]
    print(f"{loader:<10}", *(f"{name} {min(each[name] for each in rounds):6.2f} s " for name in actions))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "loading"])
    swapped = [f"{kind}:swapped" for kind in ("lora_32", "dora_32", "lokr_16")]
    parser.add_argument("--cases", nargs="+", default=[*KINDS, *swapped])
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--heads", type=int, default=24, help="of 128 channels each")
    parser.add_argument("--tokens", type=int, default=4096)
    turns.add_arguments(parser)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", "torch", torch.__version__)
    warnings.filterwarnings("ignore", ".*records no alpha")
    sizes = {"heads": args.heads, "tokens": args.tokens, "text": args.tokens // 8}
    {"steps": steps, "loading": loading}[args.what](args, device, sizes)


if __name__ == "__main__":
    main()
