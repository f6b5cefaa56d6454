"""One layer at a time, beside bf16 and the installed peers: `python -m benchmarks.layers [suite ...]`.

Times are in microseconds and include quantizing the input. Each call takes the next of several weights, so
that none stays in the cache.
"""

import argparse
import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F

import qtensor
from benchmarks import peers
from benchmarks.timing import device_microseconds, host_microseconds, peak_mib
from qtensor import BlockWiseINT8, ConvRot, QuantizedTensor, TensorWiseINT8
from qtensor.backends import plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KITCHEN = "comfy_kitchen" in peers.PEERS
LARGE = [
    (8192, 21504, 5376),
    (16384, 3072, 3072),
    (4608, 3072, 3072),
    (4608, 12288, 3072),
    (4608, 3072, 15360),
]
MODE_WEIGHTS = [(3072, 3072), (12288, 3072), (5120, 13824)]
OTHER_MODELS = [
    (32760, 8960, 1536),
    (32760, 1536, 8960),
    (75600, 5120, 13824),
    (4608, 6144, 24576),
    (4224, 10240, 3840),
    (8192, 4608, 1152),
    (6187, 7168, 2688),
    (8192, 640, 640),
    (2048, 1280, 5120),
]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def show(label, figures):
    print(f"{label!s:<34}", "  ".join(f"{name} {value:.1f}" for name, value in figures.items()), flush=True)


def race(label, contenders, rows=0, settle=0.1):
    """`contenders` maps a name to a function and the weights to call it with."""
    runs = {name: lambda f=f, ws=ws: [f(w) is None for w in ws] for name, (f, ws) in contenders.items()}
    seconds = settle if rows > 2048 else 0.01  # large layers settle at the power limit
    times = device_microseconds(runs, seconds)
    show(label, {name: time / len(contenders[name][1]) for name, time in times.items()})


def weights(N, K, dtype=torch.bfloat16, **layouts):
    floats = [randn(N, K, dtype=dtype) / K**0.5 for _ in range(min(max(130_000_000 // (N * K), 2), 24))]
    makers = {name: partial(QuantizedTensor.from_float, layout=layout) for name, layout in layouts.items()}
    if not layouts:
        makers = {"qtensor": QuantizedTensor.from_float} | (
            {"ck": peers.kitchen_weight} if KITCHEN and K % 4 == 0 else {}
        )
    return {str(dtype)[6:]: floats} | {name: [make(w) for w in floats] for name, make in makers.items()}


def linear(rows, N, K, dtype=torch.bfloat16, **layouts):
    sets, bias = weights(N, K, dtype, **layouts), randn(N, dtype=dtype)
    for M in rows:
        run = partial(F.linear, randn(M, K, dtype=dtype), bias=bias)
        race((M, N, K), {name: (run, ws) for name, ws in sets.items()}, M)


def large():
    for M, N, K in LARGE:
        linear([M], N, K)


@contextmanager
def as_rtx():
    """Inside, the card at hand runs the kernels, tiles and `mma.sync` instructions of an RTX 30 or 40."""
    card = plan.card_of(torch.device("cuda", torch.cuda.current_device()))._replace(arch=89)
    with (
        patch.object(plan, "card_of", lambda _: card),
        patch.dict(os.environ, DISABLE_MMA_V3="1"),
        qtensor.use_backend("triton"),
    ):
        yield


def rtx_path():
    with as_rtx():
        linear([1, 512, 4608], 12288, 3072, qtensor=ConvRot())
        linear([4608], 3072, 15360, qtensor=ConvRot())


def reference():
    """The backend of Turing cards and of installs without Triton, beside comfy-kitchen's eager one."""
    with qtensor.use_backend("reference"), peers.kitchen_eager():
        large()
        linear([512, 2048, 4608], 3072, 3072, torch.float16)


def other_models():
    for M, N, K in OTHER_MODELS:
        linear([M], N, K)


def few_rows():
    for N, K in (2048, 2048), (3072, 3072), (4096, 4096), (18432, 3072), (3072, 12288):
        linear([1, 2, 16, 17, 77, 128, 200, 256, 384, 512, 640, 1024, 2048], N, K)


def dtypes_and_odd_sizes():
    for dtype in torch.float16, torch.float32:
        linear([2, 4100], 3072, 3072, dtype)
    for N, K in (3001, 3072), (3072, 3001), (3000, 3000):
        linear([2, 4100], N, K)


def modes():
    layouts = {mode: ConvRot(activations=mode) for mode in ("row", "block", "two_pass", "float")}
    layouts |= {"blockwise": BlockWiseINT8(), "float, unrotated": TensorWiseINT8(True, activations="float")}
    for N, K in MODE_WEIGHTS:
        linear([1, 16, 512, 4608], N, K, **layouts)


def weight_only():
    large = [(4096, 4096), (18432, 3072), (3072, 12288), (3072, 15360), (21504, 5376), (6144, 6144)]
    for N, K in *MODE_WEIGHTS, *large, (10240, 3840), (7168, 2688), (8960, 1536), (2048, 2048):
        linear([1, 8, 16, 32, 128], N, K, float=ConvRot(activations="float"))


def fused():
    """Beside comfy-kitchen's own fused call."""
    import comfy_kitchen

    for act, M, N, K in (
        ("situ", 6187, 3072, 8192),
        ("gelu_tanh", 4608, 3072, 12288),
        ("swiglu", 4224, 3840, 10240),
        ("rms_norm", 8192, 7168, 5376),
    ):
        ws, x = (
            weights(N, K, qtensor=ConvRot())["qtensor"],
            randn(M, K * (2 if act in ("situ", "swiglu") else 1)),
        )
        options = {"input_act": act, "input_act_weight": randn(K) if act == "rms_norm" else None}
        options |= {"input_act_eps": 1e-6, "residual": randn(M, N), "residual_scale": randn(N)}

        def theirs(w, x=x, options=options):
            return comfy_kitchen.int8_linear(x, w.qdata, w.scale, convrot=True, **options)

        race(
            (act, M, N, K),
            {"qtensor": (partial(ConvRot.linear_input_act, x=x, **options), ws), "ck": (theirs, ws)},
            M,
        )


@torch.enable_grad()
def forward_and_backward(x, grad, w):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.linear(x, w), x, grad)


def interfaces():
    """Each way to call a layer, and the other operations that a model does with its weights."""
    import comfy_kitchen

    from qtensor.integrations.comfy_kitchen import register

    for M, N, K in (3, 2560, 1280), (5000, 6144, 2560):
        sets = weights(N, K, qtensor=ConvRot())
        x, bias, y, ids = randn(M, K), randn(N), randn(M, N), torch.randint(N, (M,), device=DEVICE)
        calls = {
            "mm": lambda w, x=x: torch.mm(x, w.t()),
            "addmm": lambda w, x=x, y=y: torch.addmm(y, x, w.t(), alpha=2),
            "matmul": lambda w, x=x: x[None] @ w.t(),
            "weight @ x": lambda w, x=x: w @ x.t(),
            "embedding": partial(F.embedding, ids),
            "backward": partial(forward_and_backward, x, y),
        }
        for name, call in calls.items():
            race((name, M, N, K), {label: (call, ws) for label, ws in sets.items()})
        run, theirs = partial(F.linear, x, bias=bias), [peers.kitchen_weight(w) for w in sets["bfloat16"]]
        priority = comfy_kitchen.registry.selection_state()[0]
        for label, choose in (
            ("ck on qtensor", register),
            ("ck", partial(comfy_kitchen.set_backend_priority, list(priority))),
        ):
            choose()
            race((M, N, K), {label: (run, theirs)})
            show(("host", M, N, K), host_microseconds({label: partial(run, theirs[0])}, calls=50))


def host():
    for M, N, K in (16, 2048, 2048), (512, 2048, 2048):
        x, bias = randn(1, M, K), randn(N)
        runs = {name: partial(F.linear, x, ws[0], bias) for name, ws in weights(N, K).items()}
        show(("host", M, N, K), host_microseconds(runs))


def quantize():
    makers = {"qtensor": QuantizedTensor.from_float} | ({"ck": peers.kitchen_weight} if KITCHEN else {})
    floats = [randn(12288, 3072) for _ in range(3)]
    race("quantize 12288 x 3072", {name: (make, floats) for name, make in makers.items()})


def memory():
    """Wan's MLP on 75,600 tokens: peak MiB, and the time under each scratch limit."""
    x = randn(1, 75600, 5120)
    for name in "bfloat16", "qtensor":
        layers = torch.nn.Linear(5120, 13824), torch.nn.GELU("tanh"), torch.nn.Linear(13824, 5120)
        mlp = torch.nn.Sequential(*layers).to(DEVICE, torch.bfloat16)
        if name == "qtensor":
            qtensor.quantize_(mlp)
        runs = {"eager": partial(mlp, x), "compiled": partial(torch.compile(mlp, fullgraph=True), x)}
        show(f"peak MiB, {name}", {how: (run(), peak_mib(run))[1] for how, run in runs.items()})

    def limited(mib):
        qtensor.set_scratch_limit(mib)
        runs["compiled"]()

    show(
        "scratch limit, MiB",
        device_microseconds({f"{m}:": partial(limited, m) for m in (16, 4096, 128)}, 0.1),
    )


def cpu():
    for M, N, K in (1024, 3072, 3072), (256, 12288, 3072), (1, 18432, 3072), (4096, 1280, 1280):
        x, models = randn(M, K), {}
        for name, apply in {"bfloat16": id, "qtensor": qtensor.quantize_, **peers.PEERS}.items():
            models[name] = torch.nn.Sequential(torch.nn.Linear(K, N, dtype=torch.bfloat16))
            apply(models[name])
        show((M, N, K), device_microseconds({name: partial(m, x) for name, m in models.items()}, 0.3, 5))


SUITES = [
    large,
    rtx_path,
    reference,
    other_models,
    few_rows,
    dtypes_and_odd_sizes,
    modes,
    weight_only,
    fused,
    interfaces,
    host,
    quantize,
    memory,
]

if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (SUITES if DEVICE == "cuda" else [cpu])}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {list(suites)}")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch", torch.__version__)
    with torch.no_grad():
        for name in parser.parse_args().suites or suites:
            print(f"\n{name}")
            suites[name]()
            torch.cuda.empty_cache()
