"""What diffusers, accelerate, PEFT and transformers do to a weight, done by the real libraries."""

import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import qtensor
from qtensor import QuantizedTensor
from tests.support import Watch, error
from tests.tensor.weights import same_bytes, with_adapter

accelerate = pytest.importorskip("accelerate")
diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TARGETS = ["to_q", "to_v", "proj_mlp"]
PACKED = {"*.to_add_out": qtensor.ConvRot(bits=4), "*.add_?_proj": qtensor.ConvRot(bits=6)}


def flux(quantized=True):
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    ).eval()
    if quantized:
        qtensor.quantize_(model, rules=PACKED)
    return model


def adapted_flux():
    model = flux()
    layer = model.transformer_blocks[0].attn.to_q
    layer.weight = nn.Parameter(with_adapter(layer.weight.data), requires_grad=False)
    return model


def pipeline(model):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, None, None, None, None, None, model)


@torch.no_grad()
def run(model, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    shapes = (1, 20, 16), (1, 6, 32), (1, 32), (1,), (20, 3), (6, 3)
    return model(*(torch.randn(shape, generator=generator).to(device) for shape in shapes)).sample


def int8_layers(model):
    return sum(isinstance(parameter, QuantizedTensor) for parameter in model.parameters())


def lora():
    generator, state = torch.Generator().manual_seed(2), {}
    for name, module in flux(quantized=False).named_modules():
        if name.endswith(tuple(TARGETS)):
            for factor, shape in (("A", (4, module.in_features)), ("B", (module.out_features, 4))):
                state[f"transformer.{name}.lora_{factor}.weight"] = (
                    torch.randn(shape, generator=generator) / 4
                )
    return state


@pytest.mark.parametrize("safe", [False, True])
def test_a_lora_acts_as_in_float_loaded_fused_and_unfused(safe):
    reference, pipe = pipeline(flux(quantized=False)), pipeline(flux())
    model, layers = pipe.transformer, int8_layers(pipe.transformer)
    base, float_base = run(model), run(reference.transformer)
    reference.load_lora_weights(lora())
    effect = run(reference.transformer) - float_base
    pipe.load_lora_weights(lora())
    with qtensor.no_fallback(), Watch() as watch:
        assert error(run(model) - base, effect) < 0.05
    assert watch.calls["qtensor.linear"] == layers
    pipe.fuse_lora(safe_fusing=safe)
    assert error(run(model) - base, effect) < 0.05
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    assert (run(model) - base).norm() < 0.05 * effect.norm()
    assert int8_layers(model) == layers


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
def test_group_offload(level, stream, device):
    if stream and device.type == "cpu":
        pytest.skip("streams need a GPU to load onto")
    expected, model = run(adapted_flux().to(device), device), adapted_flux()
    layers = int8_layers(model)
    model.enable_group_offload(
        device, offload_type=level, num_blocks_per_group=1, use_stream=stream, record_stream=stream
    )
    for _ in range(2):
        with qtensor.no_fallback():
            assert torch.equal(run(model, device), expected)
    assert int8_layers(model) == layers
    if not stream:
        assert not any(
            inner.is_cuda for inner in model.transformer_blocks[0].attn.to_q.weight.inner_tensors()
        )


def test_sequential_offload(device):
    expected, model = run(adapted_flux().to(device), device), adapted_flux()
    layers = int8_layers(model)
    accelerate.cpu_offload(model, device)  # all that `enable_sequential_cpu_offload` does to a model
    for _ in range(2):
        with qtensor.no_fallback():
            assert torch.equal(run(model, device), expected)
    assert int8_layers(model) == layers and all(parameter.is_meta for parameter in model.parameters())


def test_model_offload(device):
    expected = run(adapted_flux().to(device), device)
    model, hook = accelerate.cpu_offload_with_hook(adapted_flux(), device)
    for _ in range(2):
        assert torch.equal(run(model, device), expected)
        hook.offload()


def test_accelerate_does_not_take_every_weight_for_a_tied_one():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    model[1].weight = model[0].weight
    qtensor.quantize_(model)
    x, tied = torch.randn(3, 64), {model[0].weight.data_ptr(): {}}
    expected = model(x)
    for i in range(4):
        accelerate.utils.set_module_tensor_to_device(
            model[i], "weight", "cpu", model[i].weight.data, tied_params_map=tied
        )
    assert torch.equal(model(x), expected)


def test_accelerate_fills_an_empty_model():
    source = nn.Linear(64, 64)
    qtensor.quantize_(source)
    with accelerate.init_empty_weights():
        layer = nn.Linear(64, 64)
        qtensor.quantize_(layer)
    assert isinstance(layer.weight, QuantizedTensor) and layer.weight.is_meta
    accelerate.utils.set_module_tensor_to_device(layer, "weight", "cpu", source.weight.data)
    assert isinstance(layer.weight, nn.Parameter) and same_bytes(layer.weight, source.weight)


def test_fused_qkv_projections_compute_the_same():
    model = flux()
    expected = run(model)
    model.fuse_qkv_projections()
    assert error(run(model), expected) < 0.01


@pytest.mark.parametrize(
    "config",
    [
        lambda **options: peft.LoraConfig(r=32, use_dora=True, modules_to_save=["proj_mlp"], **options),
        lambda **options: peft.OFTConfig(r=0, oft_block_size=2, **options),
        lambda **options: peft.PeanutConfig(r=32, **options),
        lambda **options: peft.LilyConfig(r=32, **options),
    ],
)
def test_quantizing_spares_what_peft_trains(config):
    model = peft.get_peft_model(flux(quantized=False), config(target_modules=["to_q", "to_v"]))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    report = qtensor.quantize_(model, include="*", exclude="*.to_q")
    assert [id(p) for p in model.parameters() if p.requires_grad] == [*map(id, trainable)]
    reasons = {row.name.rpartition("attn.")[2]: row.reason for row in report.layers}
    assert (reasons["to_q.base_layer"], reasons["to_v.base_layer"]) == ("excluded", "")


def test_a_lora_on_int8_layers_under_layerwise_casting_to_fp8(tmp_path):
    save_file(lora(), path := tmp_path / "lora.safetensors")
    models = flux(), flux()
    qtensor.load_lora_(models[0], path, 0.01)
    for model in models:
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    base = run(models[1])
    qtensor.load_lora_(models[1], path, 0.01)
    assert (run(models[1]) - run(models[0])).norm() < 0.01 * (run(models[0]) - base).norm()


def test_weights_that_are_on_disk_are_not_read_as_uninitialized_memory(tmp_path):
    model = flux(quantized=False)
    model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=tmp_path)
    for action in (
        qtensor.quantize_,
        lambda m: qtensor.analyze(m, run),
        lambda m: qtensor.save(m, tmp_path / "m"),
    ):
        with pytest.raises(RuntimeError, match="before enabling the offloading"):
            action(model)


def test_offloading_int8_weights_to_disk_is_refused_before_it_starts(tmp_path):
    model = flux()
    with pytest.raises(ValueError, match="offload_to_disk_path"):
        model.enable_group_offload(
            torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path=tmp_path
        )
    assert not any(hasattr(module, "_diffusers_hook") for module in model.modules())


def test_t5_checks_the_dtype_of_its_weights():
    config = transformers.T5Config(
        vocab_size=64,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    )
    model, ids = transformers.T5EncoderModel(config).eval(), torch.randint(64, (2, 9))
    expected = model(ids).last_hidden_state
    qtensor.quantize_(model, include="*", embeddings=True)
    with qtensor.no_fallback():
        assert error(model.bfloat16()(ids).last_hidden_state, expected) < 0.04


def fine_tune(model, ids):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = peft.get_peft_model(model, config).eval()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for _ in range(8):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses), model


@pytest.mark.download
def test_a_peft_fine_tune_tracks_the_float_one():
    text = "The lighthouse keeper counted eleven herons on the weir, and wrote the number in a green ledger."
    ids = transformers.AutoTokenizer.from_pretrained("distilgpt2")(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained("distilgpt2")
    expected, _ = fine_tune(copy.deepcopy(model), ids)
    qtensor.quantize_(model)
    with qtensor.no_fallback():
        losses, model = fine_tune(model, ids)
    assert losses[-1] < 0.7 * losses[0]
    torch.testing.assert_close(losses, expected, rtol=0.03, atol=0)
    with torch.no_grad():
        trained = model(input_ids=ids, labels=ids).loss
        merged = model.merge_and_unload()
        assert merged(input_ids=ids, labels=ids).loss.item() == pytest.approx(trained.item(), rel=0.03)
    assert int8_layers(merged) == 24


@pytest.mark.parametrize("move", ["to", "group offloading"])
@torch.no_grad()
def test_weights_can_be_swapped_straight_after_compiling(move):
    from diffusers.hooks.group_offloading import _apply_to_inner_tensors, _swap_wrapper_tensor

    torch.compiler.reset()
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(3, 64)
    qtensor.quantize_(model)
    expected, weight = model(x), model[0].weight
    torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    gc.disable()
    try:
        garbage = [weakref.ref(weight)]  # as Dynamo leaves it, if a collection has not come by
        garbage.append(garbage)
        del garbage
        if move == "to":
            model.double().float()
        else:
            _swap_wrapper_tensor(weight, _apply_to_inner_tensors(weight, torch.clone))
    finally:
        gc.enable()
    assert torch.equal(model(x), expected)
