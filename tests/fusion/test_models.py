"""Unmodified diffusers blocks."""

from unittest.mock import patch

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
Z_IMAGE = ["none > 1", "swiglu > 1", *["per_head complex 1"] * 2]
ONE, TWO = ["per_head pairs 1"] * 2, ["per_head pairs 2"] * 2
DOUBLE, JOINED_OUT = [*TWO_STREAMS, *MLP * 2, "silu > 2"], "none gelu_tanh > 1 gate residual"
RMS = "rms_norm scale shift"
CASES = {
    "flux": ({"double": 3, "single": 3}, [[*DOUBLE, *TWO], [MODULATION, f"{NORM} > 4", *ONE, JOINED_OUT]]),
    "flux2": (
        {"double": 2, "single": 2},
        [
            [*TWO_STREAMS, *[f"{NORM} > 1", "swiglu > 1 gate residual"] * 2, *TWO],
            [f"{NORM} > 1", *ONE, "none swiglu > 1 gate residual"],
        ],
    ),
    "wan": (
        {"layers": 3, "ffn": 512},
        [
            [
                *[f"{NORM} > 3", *["across_heads compact_pairs 1"] * 2, OUT],
                *["layer_norm weight shift > 1", "none > 2", "none > 1 residual", *MLP],
            ]
        ],
    ),
    "qwen_image": ({"layers": 2}, [[*DOUBLE, *["per_head complex 2"] * 2]]),
    "z_image": (
        {"layers": 1},
        [
            ["none > 1", "rms_norm weight scale > 3", "rms_norm weight scale > 2", *Z_IMAGE],
            ["rms_norm weight > 3", "rms_norm weight > 2", *Z_IMAGE],
        ],
    ),
}
# These take too long to trace twice. The video and the sound of LTX-2 each attend to themselves, to the text,
# and to the other. HunyuanVideo's image tokens come in transposed, so their residuals stay.
LTX_STREAM = [
    *[f"{RMS} > 3", OUT, "rms_norm > 1", "none > 2", "none > 1 residual", f"{RMS} > 1", f"{RMS} > 2", OUT],
    *[f"{RMS} > 1", MLP[1]],
]
VIDEO = {
    "ltx2": ({"layers": 1}, [[*LTX_STREAM * 2, *["across_heads compact_halves 1"] * 8]]),
    "hunyuan_video": (
        {"double": 1, "single": 1},
        [
            [*[f"{NORM} > 3", MLP[0]] * 2, OUT, MLP[1], "none > 1", "gelu_tanh > 1", "silu > 2", *TWO],
            [MODULATION, f"{NORM} > 4", *TWO, JOINED_OUT],
        ],
    ),
}


def distinct(graphs):
    return {tuple(sorted(graph)) for graph in graphs}


def quantized(name, device, tokens=32):
    model, step = models.build(
        name, device, heads=4, head_dim=64, tokens=tokens, text=8, batch=2, **(CASES | VIDEO)[name][0]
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


@torch.no_grad()
def test_packed_layers_fold_alike_and_no_graph_decodes_them(device, graphs):
    model, step = models.build("flux", device, heads=4, head_dim=64, tokens=32, text=8, double=1, single=1)
    qtensor.quantize_(model, qtensor.ConvRot(bits=4), rules={"*.to_k": qtensor.ConvRot(bits=6)})
    expected = step()
    model.compile_repeated_blocks(fullgraph=True, backend=passes_only)
    with patch.object(qtensor.ops.packed, "_unpack", None):
        assert error(step(), expected) < 0.015
    assert distinct(graphs) == distinct(CASES["flux"][1])


@pytest.mark.parametrize(("name", "dynamic"), [("ltx2", False), ("hunyuan_video", True)])
@torch.no_grad()
def test_what_folds_in_video_models(name, dynamic, device, graphs):
    """`dynamic=True` would make the epsilon of HunyuanVideo's hand-written norms an input of the graph."""
    model, step = quantized(name, device)
    expected = step()
    for block in *model.transformer_blocks, *getattr(model, "single_transformer_blocks", []):
        block.compile(fullgraph=True, backend=passes_only, dynamic=dynamic)
    assert error(step(), expected) < 0.015
    assert distinct(graphs) == distinct(VIDEO[name][1])


def attention(style, runs=1, values=None):
    """The rotary op makes k, and attention makes q unless its norm is across heads."""
    return {f"{style} {runs}", f"attention of {style} {runs}, {values or runs}"}


ATTENTION = {
    "flux": attention("per_head pairs", 2) | attention("per_head pairs"),
    "wan": {"across_heads compact_pairs 1", "across_heads pairs 1"},
    "qwen_image": attention("per_head complex", 2),
    "z_image": attention("per_head complex"),
    # The heads of its sound are too narrow here for 8 bits.
    "ltx2": {"across_heads compact_halves 1", "across_heads pairs 1"},
    "hunyuan_video": attention("per_head pairs", 2) | attention("per_head pairs", 2, values=1),
}


@pytest.mark.parametrize("name", ATTENTION)
@torch.no_grad()
def test_what_folds_into_8_bit_attention(name, device, graphs):
    """On float layers, whose own error would hide a wrong fold, with weights that are not all 1."""
    sizes = {"heads": 2, "head_dim": 64, "tokens": 32, "text": 8, "batch": 2}
    model, step = models.build(name, device, torch.float16, **sizes, **(CASES | VIDEO)[name][0])
    for key, weight in model.named_parameters():
        if "norm_" in key and weight.dim() == 1:
            weight.uniform_(1, 3)
    qtensor.set_attention_(model, "accurate")
    with qtensor.use_backend("triton" if device.type == "cuda" else "reference"):
        expected = step()
        for block in model.modules():
            if type(block).__name__.endswith("TransformerBlock"):
                block.compile(fullgraph=True, backend=passes_only, dynamic=name == "qwen_image")
        assert error(step(), expected) < (0.005 if device.type == "cuda" else 0.003)
    assert {op for graph in graphs for op in graph} == ATTENTION[name]


@torch.no_grad()
def test_a_hand_written_norm_folds_with_dynamic_shapes_and_each_epsilon_counts(graphs):
    norms = pytest.importorskip("diffusers.models.normalization")
    for eps in 1e-6, 3.0:
        block = torch.nn.Sequential(norms.RMSNorm(64, eps), torch.nn.Linear(64, 64))
        qtensor.quantize_(block)
        x = torch.randn(5, 64)
        assert error(torch.compile(block, backend=passes_only, dynamic=True)(x), block(x)) < 1e-3
    assert graphs == [["rms_norm weight > 1"]] * 2


@torch.no_grad()
def test_an_epsilon_read_after_the_last_layer_is_not_fixed_behind_dynamos_back():
    """Compile caches are keyed on the graph from Dynamo, so a constant epsilon must be one there."""
    block, inputs = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)), []
    qtensor.quantize_(block)

    def backend(module, example_inputs):
        inputs[:] = [getattr(x, "dtype", None) for x in example_inputs]
        return torch._dynamo.lookup_backend("aot_eager")(module, example_inputs)

    torch.compiler.reset()
    torch.compile(block, backend=backend, dynamic=True)(torch.randn(5, 64))
    assert torch.float32 in inputs and torch.float64 not in inputs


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
