"""What fuses in ComfyUI's own models, in eager and under its `TorchCompileModel`, and the attention node."""

from collections import Counter

import pytest
import torch

import qtensor
from benchmarks.comfyui import sample
from qtensor.checkpoint import convert
from tests.fusion.support import passes_only
from tests.integrations.comfyui.support import MODELS, block_layers, generate, lora_for
from tests.integrations.comfyui.test_names import CHROMA, HUNYUAN
from tests.support import Watch, error

ONE_BLOCK = {
    "Flux": {"depth": 1, "depth_single_blocks": 1},
    "Flux2": {"depth": 1, "depth_single_blocks": 1},
    "WAN21_T2V": {"num_layers": 1},
    "QwenImage": {"num_layers": 1},
}


@pytest.fixture
def one_block(small):
    return lambda name: small(name, MODELS[name][0] | ONE_BLOCK[name])


def counted(comfy, model, name="Flux", steps=1):
    with Watch() as watch:
        return generate(comfy, model, name, steps), watch.calls


def stock_int8(host, state):
    convert(host.models / host.put("diffusion_models", state), host.models / "int8.safetensors")
    return host.run("UNETLoader", unet_name="int8.safetensors", weight_dtype="default")


# The norms that remain are the output layer's, and those of Wan's cross-attention and Qwen-Image's text.
@pytest.mark.parametrize(
    ("name", "rotary", "norms"), [("Flux", 4, 1), ("Flux2", 4, 1), ("WAN21_T2V", 2, 4), ("QwenImage", 2, 2)]
)
def test_eager_blocks_run_on_the_fused_helpers(comfy, host, one_block, name, rotary, norms):
    state = one_block(name)
    model = host.load(state)
    generate(comfy, model, name)  # the first call also runs ComfyUI's own block, to compare
    out, calls = counted(comfy, model, name)
    assert calls["qtensor.rotary"] == rotary and not [op for op in calls if "rope" in op]
    assert calls["aten.layer_norm"] + calls["aten.rms_norm"] == norms
    assert error(out, generate(comfy, stock_int8(host, state), name)) < 0.015


@pytest.mark.parametrize("name", ["Flux", "WAN21_T2V", "QwenImage"])
def test_eager_blocks_take_masks_batches_and_a_time_for_each_frame(comfy, host, one_block, name):
    timestep, extra = {
        "Flux": ([0.3, 0.9], {"attention_mask": (torch.rand(2, 24, 24) > 0.5) * -1e4}),
        "WAN21_T2V": ([[0.0, 500], [900, 100]], {}),
        "QwenImage": ([0.3, 0.9], {"attention_mask": (torch.rand(2, 8) > 0.3) * -1e4}),
    }[name]
    state, args = one_block(name), (torch.randn(2, *MODELS[name][1][0][1:]), torch.tensor(timestep))
    extra["context"] = torch.randn(2, 8, 64)
    network = host.load(state).model.diffusion_model
    network(*args, **extra)
    with Watch() as watch:
        ours = network(*args, **extra)
    assert watch.calls["qtensor.rotary"]
    assert error(ours, host.load_stock(state).model.diffusion_model(*args, **extra)) < 0.015


@pytest.mark.parametrize(("name", "settings"), [("Chroma", CHROMA), ("HunyuanVideo", HUNYUAN)])
def test_other_models_of_fluxs_blocks_in_fp16(comfy, host, small, monkeypatch, name, settings):
    for function in "unet_dtype", "unet_manual_cast":
        monkeypatch.setattr(comfy.model_management, function, lambda *args, **kwargs: torch.float16)
    extra = {"in_channels": 64, "out_channels": 64}
    if name == "HunyuanVideo":
        extra = dict.fromkeys(
            ["guidance_embed", "byt5", "meanflow", "meanflow_sum", "use_cond_type_embedding"], False
        )
        extra["vision_in_dim"] = None
    state = small(name, settings | extra | ONE_BLOCK["Flux"])
    args = (1, 16, 8, 8) if name == "Chroma" else (1, 16, 2, 8, 8), (1, 8, 64), 1
    sample(comfy, model := host.load(state), *args)
    with Watch() as watch:
        out = sample(comfy, model, *args)
    assert (
        watch.calls["qtensor.rotary"] == 4 and error(out, sample(comfy, host.load_stock(state), *args)) < 0.03
    )


@pytest.mark.parametrize("how", ["patch", "forward", "module", "hook"])
def test_another_nodes_patch_inside_a_block_still_acts(comfy, host, one_block, how):
    state, outs = one_block("Flux"), []
    for model in host.load(state), host.load_stock(state):
        path = "diffusion_model.double_blocks.0.img_norm1"
        if how == "patch":
            model.set_model_attn1_output_patch(lambda x, options: x * 3)
        elif how == "forward":
            model.add_object_patch(f"{path}.forward", lambda x: x * 3)
        elif how == "module":
            model.add_object_patch(path, torch.nn.Softplus())
        else:
            model.get_model_object(path).register_forward_hook(lambda module, args, out: out * 3)
        outs.append(generate(comfy, model))
    assert error(*outs) < 0.02 < error(outs[0], generate(comfy, host.load(state)))


def test_a_comfyui_whose_block_has_changed_runs_its_own(comfy, host, one_block, monkeypatch, caplog):
    from qtensor.integrations.comfyui import switching

    state, layers = one_block("Flux"), comfy.ldm.flux.layers
    monkeypatch.setattr(switching, "_fused_class", switching._fused_class.__wrapped__)
    monkeypatch.setattr(layers, "apply_mod", lambda x, scale, *_: x * scale * 2)
    assert error(generate(comfy, host.load(state)), generate(comfy, host.load_stock(state))) < 0.03
    assert "runs unfused" in caplog.text


@pytest.fixture
def compiled(host, graphs, monkeypatch):
    """The stock node, but without generating C++."""
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model, backend, **options: compile(model, backend=_Backend(), **options)
    )
    return lambda model: host.run("TorchCompileModel", model=model, backend="inductor")


class _Backend:
    """All are equal, as Inductor's are, so that clones share Dynamo's cache."""

    __name__ = "passes_only"

    def __call__(self, module, inputs, **_):
        return passes_only(module, inputs)

    def __eq__(self, other):
        return isinstance(other, _Backend)


COMPILED = {
    "Flux": {
        "silu > 1": 3,
        "layer_norm scale shift > 1": 5,
        "none > 1 gate residual": 2,
        "gelu_tanh > 1 gate residual": 2,
        "none gelu_tanh > 1 gate residual": 1,
        "per_head matrix 2": 2,
        "per_head matrix 1": 2,
    },
    "WAN21_T2V": {
        "layer_norm scale shift > 3": 2,
        "none > 1 gate residual": 2,
        "layer_norm weight shift > 1": 2,
        "none > 4": 1,
        "none > 1 residual": 2,
        "layer_norm scale shift > 1": 2,
        "gelu_tanh > 1 gate residual": 2,
        "across_heads matrix 1": 4,
    },
    "QwenImage": {  # nothing reads the last block's text
        "silu > 4": 1,
        "layer_norm scale shift > 3": 4,
        "none > 1 gate residual": 3,
        "layer_norm scale shift > 1": 3,
        "gelu_tanh > 1 gate residual": 3,
        "per_head matrix 2": 4,
    },
}


@pytest.mark.parametrize("loader", ["stock", "own"])
@pytest.mark.parametrize("name", COMPILED)
def test_the_stock_compile_node_fuses(comfy, host, small, compiled, graphs, bf16, name, loader):
    state = small(name, MODELS[name][0] | (ONE_BLOCK[name] if name == "Flux" else {"num_layers": 2}))
    if loader == "stock":
        model = stock_int8(host, state)
    else:
        lora = host.put("loras", lora_for(state, block_layers(state)[::2]))
        model = host.run("QTensorLoraLoader", model=host.load(state, bits="4"), lora_name=lora)
    assert error(generate(comfy, compiled(model), name), generate(comfy, model, name)) < 0.03
    (graph,) = graphs
    # Torch 2.11 moves a sum that only a norm reads into that norm, as at the end of a stream of tokens.
    last = "gelu_tanh > 1"
    assert graph.count(last) <= {"Flux": 0, "WAN21_T2V": 1, "QwenImage": 2}[name]
    assert Counter(f"{node} gate residual" if node == last else node for node in graph) == COMPILED[name]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Flux", {"per_head matrix 2": 2, "per_head matrix 1": 1}),
        ("WAN21_T2V", {"across_heads matrix 1": None, "across_heads pairs 1": None}),
    ],
)
def test_compiled_attention_makes_its_own_operands(
    comfy, host, one_block, compiled, graphs, bf16, eight_bit, name, expected
):
    model = host.run("QTensorAttention", model=host.load(one_block(name)))
    assert error(generate(comfy, compiled(model), name), generate(comfy, model, name)) < 0.03
    (graph,) = graphs
    queries = {f"attention of {heads}, {values}" for heads, values in expected.items() if values}
    assert {node for node in graph if ">" not in node} == {*expected, *queries}


def test_a_second_size_fuses_as_the_first(comfy, host, one_block, compiled, graphs):
    model = host.load(one_block("Flux"))
    fast = compiled(model)
    for size in 8, 12:
        args = (1, 16, size, size + 2), (1, size, 64), 1
        assert error(sample(comfy, fast, *args), sample(comfy, model, *args)) < 0.02
    assert [dict(Counter(graph)) for graph in graphs] == [COMPILED["Flux"]] * 2


@pytest.fixture
def eight_bit(monkeypatch):
    """Attention runs in 8 bits on the CPU too. Returns a list that receives the mode of each call."""
    from qtensor.backends.reference import attention

    modes, original = [], attention.attention
    monkeypatch.setattr(
        attention, "attention", lambda call, *args: modes.append(call.mode) or original(call, *args)
    )
    with qtensor.use_backend("reference"):
        yield modes


@pytest.mark.parametrize(("name", "calls"), [("Flux", 2), ("WAN21_T2V", 2), ("QwenImage", 1)])
def test_attention_on_one_clone_of_a_float_model(comfy, host, one_block, bf16, eight_bit, name, calls):
    model = host.load_stock(one_block(name))
    exact = generate(comfy, model, name)
    out, counts = counted(comfy, host.run("QTensorAttention", model=model, mode="fast"), name)
    assert counts["qtensor.attention"] == calls and 0 < error(out, exact) < 0.03
    assert torch.equal(generate(comfy, model, name), exact)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_range_of_steps(comfy, host, one_block, bf16, eight_bit, compiled, compiles):
    model = host.load(one_block("QwenImage"))
    late = host.run("QTensorAttention", model=model, mode="fast", start_percent=0.4)
    mixed = host.run("QTensorAttention", model=late, mode="accurate", start_percent=0.7, end_percent=0.8)
    for clone, modes in (model, []), (mixed, ["fast", "accurate"]), (model, []), (late, ["fast"] * 2):
        eight_bit.clear()
        generate(comfy, compiled(clone) if compiles else clone, "QwenImage", steps=4)
        assert eight_bit == modes


def test_calls_that_stay_exact_go_to_the_earlier_attention(comfy, host, one_block, bf16, eight_bit):
    from comfy.ldm.modules.attention import optimized_attention

    model, earlier = host.load_stock(one_block("Flux")), []
    model.set_model_optimized_attention(lambda q, *args, **kwargs: earlier.append(kwargs) or q)
    options = host.run("QTensorAttention", model=model).model_options["transformer_options"]
    options |= {"qtensor_attention": "fast"}
    q, mask = torch.randn(2, 16, 256).bfloat16(), torch.rand(2, 1, 16) > 0.3
    out = optimized_attention(q, q, q, 2, mask, scale=0.02, transformer_options=options)
    assert error(out, optimized_attention(q, q, q, 2, mask, scale=0.02)) < 0.05 and not earlier
    declined = {"low_precision_attention": False}, {"attn_precision": torch.float32}, {"window": 4}
    for extra in *declined, {"mask": torch.rand(2, 16, 16) > 0.5}:
        assert optimized_attention(q, q, q, 2, transformer_options=options, **extra) is q
    with pytest.raises(ValueError, match="start_percent <= end_percent"):
        host.run("QTensorAttention", model=model, start_percent=0.6, end_percent=0.5)


def test_a_lokr_and_another_strength_on_a_compiled_model(comfy, host, one_block, compiled, graphs):
    state = one_block("WAN21_T2V")
    lora = lora_for(state, ["blocks.0.self_attn.q", "blocks.0.ffn.2"], size=1)
    lora |= {
        "lora_unet_blocks_0_ffn_0.lokr_w1": torch.randn(4, 4) / 4,
        "lora_unet_blocks_0_ffn_0.lokr_w2": torch.randn(128, 64) / 4,
    }
    base, file = host.load(state), host.put("loras", lora)
    for strength in 1.0, -1.0, 0.0:
        model = host.run("QTensorLoraLoader", model=base, lora_name=file, strength_model=strength)
        assert (
            error(generate(comfy, compiled(model), "WAN21_T2V"), generate(comfy, model, "WAN21_T2V")) < 0.02
        )
    assert len(graphs) == 2  # with adapters, and without
