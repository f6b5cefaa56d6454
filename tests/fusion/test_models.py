"""Unmodified diffusers blocks."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import qtensor
from tests.fusion.support import passes_only
from tests.support import error

models = pytest.importorskip("benchmarks.models")

NORM, MODULATION = "layer_norm scale shift", "silu > 1"
OUT, MLP = "none > 1 gate residual", [f"{NORM} > 1", "gelu_tanh > 1 gate residual"]
TWO_STREAMS = [f"{NORM} > 3", OUT] * 2
Z_IMAGE = ["none > 1", "swiglu > 1"]
CASES = {
    "flux": (
        {"double": 3, "single": 3},
        [
            [*TWO_STREAMS, *MLP * 2, *[MODULATION, "rotary 2"] * 2],
            [MODULATION, f"{NORM} > 4", *["rotary 1"] * 2, "none gelu_tanh > 1 gate residual"],
        ],
    ),
    "flux2": (
        {"double": 2, "single": 2},
        [
            [*TWO_STREAMS, *[f"{NORM} > 1", "swiglu > 1 gate residual", "rotary 2"] * 2],
            [f"{NORM} > 1", *["rotary 1"] * 2, "none swiglu > 1 gate residual"],
        ],
    ),
    "wan": (
        {"layers": 3, "ffn": 512},
        [[f"{NORM} > 3", OUT, "layer_norm weight shift > 1", "none > 2", "none > 1 residual", *MLP]],
    ),
    "qwen_image": ({"layers": 2}, [[*TWO_STREAMS, *MLP * 2, *[MODULATION] * 2]]),
    "z_image": (
        {"layers": 1},
        [
            ["none > 1", "rms_norm weight scale > 3", "rms_norm weight scale > 2", *Z_IMAGE],
            ["rms_norm weight > 3", "rms_norm weight > 2", *Z_IMAGE],
        ],
    ),
}


def distinct(graphs):
    return {tuple(sorted(graph)) for graph in graphs}


def quantized(name, device, tokens=32):
    model, step = models.build(
        name, device, heads=4, head_dim=64, tokens=tokens, text=8, batch=2, **CASES[name][0]
    )
    qtensor.quantize_(model)
    return model, step


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_what_folds(name, device, graphs):
    """With batch 2, and with dynamic shapes once a second token count has been seen."""
    for tokens in 32, 64:
        model, step = quantized(name, device, tokens)
        expected = step()
        model.compile_repeated_blocks(fullgraph=True, backend=passes_only)
        assert error(step(), expected) < 0.015
    assert len(graphs) > len(CASES[name][1])
    assert distinct(graphs) == distinct(CASES[name][1])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["flux", "wan"])
@torch.no_grad()
def test_inductor_compiles_no_graph_for_each_block(name, dynamic, device, graphs):
    model, step = quantized(name, device)
    expected = step()
    model.compile_repeated_blocks(fullgraph=True, dynamic=dynamic)
    assert error(step(), expected) < 0.01
    # As in float, a kind's first block may have a graph of its own: later ones get their inputs as views.
    assert distinct(graphs) == distinct(CASES[name][1]) and max(map(graphs.count, graphs)) <= 2


@torch.no_grad()
def test_seventy_blocks_and_three_token_counts_share_a_graph():
    blocks = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(70))
    )
    qtensor.quantize_(blocks)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = [torch.compile(block, fullgraph=True, dynamic=True, backend=counter) for block in blocks]
    for tokens in 77, 215, 4096:
        x = torch.randn(tokens, 64)
        assert all(torch.equal(fast(x), block(x)) for fast, block in zip(compiled, blocks, strict=True))
    assert counter.frame_count == 1


@pytest.mark.gpu
@torch.no_grad()
def test_reduce_overhead_replays_without_copying_weights():
    torch.compiler.reset()
    layers = torch.nn.Linear(4096, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 4096)
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    qtensor.quantize_(model)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(200, 4096, device="cuda", dtype=torch.bfloat16)
        assert error(compiled(x), model(x)) < 0.01
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        compiled(x)
    assert not any(
        "qtensor::" in event.name or "[4096, 4096]" in str(event.input_shapes) for event in profile.events()
    )
