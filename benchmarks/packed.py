"""4-bit and 6-bit weights beside INT8 and comfy-kitchen's: `python -m benchmarks.packed [suite ...]`.

`layers` and `rtx_path` are in microseconds, as in `benchmarks.layers`. `whole_model` quantizes the 12B
FLUX.1, and times a step with its weights on the card and streamed from the host's memory.
"""

import argparse
import gc
from functools import partial

import torch
import torch.nn.functional as F

import qtensor
from benchmarks import models
from benchmarks.layers import DEVICE, KITCHEN, as_rtx, race, randn, show, weights
from benchmarks.timing import host_microseconds, wall_seconds
from qtensor import ConvRot
from qtensor.model.offloading import offload_groups

GPU = DEVICE == "cuda"  # a CPU gets tiny sizes, which only show that this runs
LAYOUTS = {"int8": ConvRot(), "6 bits": ConvRot(bits=6), "4 bits": ConvRot(bits=4)}
SHAPES = [(12288, 3072), (5120, 13824), (3072, 3072)] if GPU else [(64, 256)]
ROWS = [1, 16, 128, 512, 4608] if GPU else [1, 17]
FLUX = {"double": 19, "single": 38} if GPU else {"heads": 1, "tokens": 8, "text": 8, "double": 1, "single": 1}


def kitchen_weight(w, bits):
    from comfy_kitchen.tensor import QuantizedTensor

    return QuantizedTensor.from_float(w, "AsymW4A8Int8Layout", bits=bits)


def layers(peers=KITCHEN):
    for N, K in SHAPES:
        sets, bias = weights(N, K, **LAYOUTS), randn(N)
        for bits in (6, 4) if peers else ():
            sets[f"ck W{bits}A8"] = [kitchen_weight(w, bits) for w in sets["bfloat16"]]
        for M in ROWS:
            run = partial(F.linear, randn(M, K), bias=bias)
            race((M, N, K), {name: (run, ws) for name, ws in sets.items()}, M, settle=0.2)
        race(
            ("decode", N, K),
            {name: (lambda w: w.qlayout.unpack(*w.parts), sets[name]) for name in [*LAYOUTS][1:]},
        )
        x = randn(128, K)
        show(
            ("host", 128, N, K),
            host_microseconds({n: partial(F.linear, x, ws[0]) for n, ws in sets.items()}, 20),
        )


def rtx_path():
    with as_rtx():
        layers(peers=False)


def milliseconds(step):
    """The best of several, since diffusers copies the layers outside the blocks to fresh memory each step."""
    step()
    return 1e3 * min(wall_seconds(step, 1) for _ in range(8))


def one_model(layout):
    model, step = models.build("flux", DEVICE, **FLUX)
    figures = {"quantize_ s": wall_seconds(partial(qtensor.quantize_, model, layout), 1)}
    figures |= {"GB": sum(p.nbytes for p in model.parameters()) / 1e9, "resident ms": milliseconds(step)}
    model.to("cpu").enable_group_offload(torch.device(DEVICE), num_blocks_per_group=1, use_stream=GPU)
    figures["streamed ms"] = milliseconds(step)
    for group in (group for module in model.modules() for group in offload_groups(module)):
        group.record_stream = group.stream is not None  # as the argument of that name would
    figures["with record_stream"] = milliseconds(step)
    model.compile_repeated_blocks()
    return figures | {"and compiled": milliseconds(step)}


def whole_model():
    for name, layout in LAYOUTS.items():
        show(name, one_model(layout))
        gc.collect()  # the offloading hooks keep a model alive


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (layers, *[rtx_path] * GPU, whole_model)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {list(suites)}")
    print(torch.cuda.get_device_name() if GPU else "CPU", "torch", torch.__version__)
    with torch.no_grad():
        for name in parser.parse_args().suites or suites:
            print(f"\n{name}")
            suites[name]()
            torch.cuda.empty_cache()
