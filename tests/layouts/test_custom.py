"""A layout from outside the package works everywhere, and its own methods say what it means."""

import copy
import importlib
import io
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import qtensor
from qtensor import ConvRot, Layout, QuantizedTensor
from tests.layouts.custom import Clipped, Codebook, Flat, Nibbles, Reversed, ReversedBlocks
from tests.support import Watch, error
from tests.tensor.test_edits import WRITES, gain, small_delta
from tests.tensor.test_products import PRODUCTS, K, N
from tests.tensor.test_views import DEQUANTIZE, KEEP_THE_CODES
from tests.tensor.weights import same_bytes, with_adapter

# Each with the error of rounding Gaussian values, and a margin.
ERRORS = {
    Nibbles(): 0.08,
    Codebook(16): 0.04,
    Reversed(): 0.03,
    ReversedBlocks(32): 0.03,
    Flat(): 1e-3,
    Clipped(): 0.01,
}
every_layout = pytest.mark.parametrize("layout", ERRORS, ids=lambda layout: type(layout).__name__)


def weight(layout, shape=(12, K)):
    return QuantizedTensor.from_float(torch.randn(shape), layout)


def test_two_codes_take_a_byte():
    values = torch.randn(12, K)
    w = QuantizedTensor.from_float(values, Nibbles())
    assert (w.shape, w.packed.shape, w.packed.dtype) == ((12, K), (12, K // 2), torch.uint8)
    assert w.nbytes == 12 * (K // 2 + 2 * 4 * K // 16) and error(w, values) < 0.08


@every_layout
@pytest.mark.parametrize("adapted", [False, True])
def test_products_and_their_gradients(layout, adapted):
    w = with_adapter(weight(layout, (N, K))) if adapted else weight(layout, (N, K))
    x, b = torch.randn(4, 6, K, requires_grad=True), torch.randn(N)
    for name, product in PRODUCTS.items():
        got, expected = product(x, w, b), product(x, w.dequantize(), b)
        assert error(got, expected) < 0.015, name
        upstream = torch.randn_like(expected)
        assert error(*(torch.autograd.grad(y, x, upstream)[0] for y in (got, expected))) < 1e-5, name
        with torch.inference_mode():
            assert error(product(x, w, b), expected) < 0.015, name


@every_layout
def test_the_kernels_multiply_only_what_they_are_known_to(layout):
    with Watch() as watch:
        F.linear(torch.randn(3, K), weight(layout))
    assert watch.calls["qtensor.linear"] == isinstance(layout, Clipped | Codebook)


@every_layout
@pytest.mark.parametrize("mode", ["row", "block", "two_pass", "float"])
def test_the_fused_helpers(layout, mode):
    w, other = weight(replace(layout, activations=mode), (N, 256)), weight(ConvRot(), (N, 256))
    x, bias, residual, gate = torch.randn(5, 256), torch.randn(N), torch.randn(5, N), torch.randn(N)
    linear = F.linear(F.silu(x) * 3, w.dequantize(), bias)
    options = {"input_act": "silu", "modulate": (torch.tensor(2.0), None)}
    got = w.linear_input_act(
        x, bias, residual=residual, residual_scale=gate, out=torch.empty(5, N), **options
    )
    assert error(got, residual + gate * linear) < 0.02
    assert error(Layout.linear_multi([other, w, w], x, [None, None, bias], **options)[2], linear) < 0.02
    assert error(Layout.linear_prepared(w, Layout.prepare_input(w, x, **options), bias), linear) < 0.02


@every_layout
def test_views_and_copies(layout):
    w = weight(layout)
    others = {"embedding": lambda w: F.embedding(torch.tensor([3, 1]), w), "zeros": torch.zeros_like}
    others |= {"columns": lambda w: torch.cat([w, w], 1), "padded columns": lambda w: F.pad(w, (1, 2))}
    for name, op in (KEEP_THE_CODES | DEQUANTIZE | others).items():
        torch.testing.assert_close(op(w) + 0, op(w.dequantize()), msg=name)


@pytest.mark.parametrize("layout", [Nibbles(), Codebook(16)])
def test_a_layout_that_declares_rows_keeps_its_codes(layout):
    w = weight(layout)
    for name in KEEP_THE_CODES.keys() - {"pad", "whole groups" if layout.shared else ""}:
        with qtensor.no_fallback():
            assert isinstance(KEEP_THE_CODES[name](w), QuantizedTensor), name


@every_layout
def test_edits_reach_every_alias(layout):
    for name, write in WRITES.items():
        w = weight(layout)
        alias, twin, v = w[1:].t(), w.dequantize(), torch.randn(12, K)
        write(w, v)
        write(twin, v)
        expected = QuantizedTensor.from_float(twin, layout).dequantize()
        assert error(w, expected) < 3 * ERRORS[layout], name
        assert torch.equal(alias, w.dequantize()[1:].t()), name


def test_an_edit_goes_through_the_layouts_quantize():
    w = weight(Clipped())
    before = w.clone()
    w[3] *= 100
    assert w.abs().max() <= 5.001 and same_bytes(w[4:], before[4:])


@pytest.mark.parametrize("layout", [Nibbles(), Reversed(), Clipped()])
def test_an_update_below_one_step_survives(layout):
    w = weight(layout, (512, 512))
    before, delta = w.dequantize(), small_delta(w) * 100 * ERRORS[layout]
    assert gain(w.add_(delta).dequantize(), before, delta) == pytest.approx(1, abs=0.1)


@every_layout
def test_casts_copies_and_pickles(layout):
    for w in weight(layout), weight(layout).t():
        torch.save(w, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
        names, spec = w.__tensor_flatten__()
        rebuilt = w.__tensor_unflatten__({name: getattr(w, name) for name in names}, spec, None, None)
        for twin in loaded, rebuilt, copy.deepcopy(w), w.double(), torch.empty_like(w).copy_(w):
            assert same_bytes(twin, w) and twin.shape == w.shape


@every_layout
def test_a_model_saves_and_loads(layout, tmp_path):
    model, fresh = (torch.nn.Sequential(torch.nn.Linear(K, N, device=device)) for device in ("cpu", "meta"))
    qtensor.quantize_(model, layout)
    path = qtensor.save(model, tmp_path / "model.safetensors")
    qtensor.load_(fresh, path)
    assert same_bytes(fresh[0].weight, model[0].weight)
    assert torch.equal(fresh(x := torch.randn(3, K)), model(x))
    transposed = qtensor.load_state_dict(qtensor.save({"w": model[0].weight.t()}, path))["w"]
    assert torch.equal(transposed, model[0].weight.t())


@pytest.mark.parametrize("host", ["transformers", "diffusers"])
def test_a_hosts_folder_reloads(host, tmp_path):
    library = pytest.importorskip(host)
    importlib.import_module(f"qtensor.integrations.{host}")
    if host == "transformers":
        model = library.GPT2Model(library.GPT2Config(n_embd=64, n_layer=1, n_head=4, vocab_size=96))
    else:
        model = library.DiTTransformer2DModel(2, 16, num_layers=1, sample_size=4, num_embeds_ada_norm=2)
    qtensor.quantize_(model, Nibbles(), include=["*attn*"])
    model.save_pretrained(tmp_path)
    saved, loaded = model.state_dict(), type(model).from_pretrained(tmp_path).state_dict()
    packed = [key for key, w in saved.items() if isinstance(w, QuantizedTensor)]
    assert packed and all(same_bytes(loaded[key], saved[key]) for key in packed)


@pytest.mark.parametrize("layout", [Nibbles(), Codebook(16), Reversed()])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_with_gradients(layout, dynamic):
    torch.compiler.reset()
    layer, x = torch.nn.Linear(K, N), torch.randn(2, 5, K, requires_grad=True)
    qtensor.quantize_(layer, layout)

    def run(x):
        w = layer.weight
        return (
            layer(x)
            + w.linear_input_act(x, None, "gelu")
            + F.linear(x, w[8:9])
            + Layout.linear_input_act(w[:1], x)
        )

    results = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=dynamic)(x), run(x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_the_compilers_cache_does_not_outlive_a_layouts_code():
    x, values = torch.randn(3, K), torch.randn(N, K)
    for factor in (1, 2):

        @dataclass(frozen=True)
        class Edited(Layout):
            def dequantize(self, *args, factor=factor):
                return super().dequantize(*args) * factor

        Edited.__qualname__, globals()["Edited"] = "Edited", Edited  # as in a script that is run again
        torch.compiler.reset()
        got = torch.compile(lambda x, w: F.linear(x, w))(x, QuantizedTensor.from_float(values, Edited()))
        assert error(got, factor * F.linear(x, values)) < 0.02


def test_a_part_cannot_hide_an_attribute_of_tensors():
    @dataclass(frozen=True)
    class Hiding(Layout):
        parts = ("data", "scale")

    with pytest.raises(ValueError, match=r"\['data'\]: the name is taken"):
        weight(Hiding())


@dataclass(frozen=True)
class Renamed(qtensor.Layout):
    """The base class's parts and `dequantize`, under other names."""

    parts = ("codes", "steps")
    rowwise = True

    def quantize(self, w):
        return qtensor.ops.quantize(w)


def test_an_embedding_does_not_depend_on_the_names_of_the_parts():
    w, ids = QuantizedTensor.from_float(torch.randn(8, 64), Renamed()), torch.tensor([3, 1])
    assert torch.equal(F.embedding(ids, w), w.dequantize()[ids])
