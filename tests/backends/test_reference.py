import pytest
import torch
import torch.nn.functional as F

import qtensor
from qtensor import ConvRot, QuantizedTensor, TensorWiseINT8, ops
from qtensor.backends import selection
from qtensor.backends.reference import Reference
from tests.support import LAYOUTS, error, largest_allocation


def refuse(*_):
    raise NotImplementedError("no such kernel")


@pytest.fixture(params=["int_mm", "float"])
def gemm(request, monkeypatch):
    monkeypatch.setattr(selection, "_loaded", {})
    if request.param == "float":
        monkeypatch.setattr(torch, "_int_mm", refuse)
    with qtensor.use_backend("reference"):
        yield request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_entry_point(gemm, dtype, device):
    w, x, bias = (torch.randn(shape, device=device).to(dtype) for shape in [(48, 256), (5, 256), (48,)])
    weight, expected = QuantizedTensor.from_float(w), F.linear(x.float(), w.float(), bias.float())
    with qtensor.no_fallback():
        results = [
            F.linear(x, weight, bias),
            torch.addmm(bias, x, weight.t()),
            torch.mm(x, weight.t()) + bias,
            ConvRot.linear_residual(weight, x, None, bias),
            ConvRot.linear_multi([weight], x, [bias])[0],
            ConvRot.linear_prepared(weight, ConvRot.prepare_input(weight, x), bias),
        ]
    assert all(y.dtype == dtype and error(y, expected) < 0.02 for y in results)


@pytest.mark.parametrize("lead", [(), (1,), (2,), (16,), (17,), (2, 3, 4)])
@pytest.mark.parametrize(("N", "K"), [(1, 100), (30, 12), (51865, 12), (64, 1), (256, 1024)])
def test_any_rank_and_size(gemm, lead, N, K, device):
    weight, x = (
        QuantizedTensor.from_float(torch.randn(N, K, device=device)),
        torch.randn(*lead, K, device=device),
    )
    qdata, scale = ops.quantize(x, weight.qlayout.rotation)
    exact = (qdata.double() @ weight.qdata.double().t()) * scale * weight.scale[:, 0]
    assert error(F.linear(x, weight), exact) < 1e-6


@pytest.mark.parametrize("mode", ["row", "float"])
@pytest.mark.parametrize("layout", [ConvRot, TensorWiseINT8])
def test_fp16_sums_of_codes_do_not_overflow(gemm, layout, mode):
    x, w = (torch.rand(4, 4096) * 200).half(), (torch.rand(32, 4096) * 0.02).half()
    y = F.linear(x, QuantizedTensor.from_float(w, layout(activations=mode)))
    assert error(y, F.linear(x.float(), w.float())) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_many_slices_equal_one(gemm, layout, dtype, monkeypatch):
    weight = QuantizedTensor.from_float(torch.randn(200, 512).to(dtype), layout)
    x, bias, residual, gate = (
        torch.randn(s).to(dtype) for s in [(3, 11, 512), (200,), (3, 11, 200), (3, 1, 200)]
    )
    whole = weight.linear_input_act(x, bias, "layer_norm", None, 1e-6, residual, gate)
    monkeypatch.setattr(Reference, "_tile_elements", lambda self: 1024)
    for rows in 4, 22:
        monkeypatch.setattr(Reference, "chunk_rows", lambda self, M, row_bytes, rows=rows: rows)
        assert torch.equal(weight.linear_input_act(x, bias, "layer_norm", None, 1e-6, residual, gate), whole)


@pytest.mark.parametrize("mode", ["row", "two_pass", "float"])
def test_no_temporary_is_the_size_of_the_weight_or_a_wide_output(gemm, mode):
    layout = ConvRot(activations=mode)
    tall = QuantizedTensor.from_qdata(
        torch.ones(8192, 2048, dtype=torch.int8), torch.ones(8192, 1), layout, torch.bfloat16
    )
    assert largest_allocation(lambda: F.linear(torch.ones(2, 2048).bfloat16(), tall)) <= tall.nbytes // 4
    x, out = torch.ones(2048, 256).bfloat16(), torch.empty(2048, 4096).bfloat16()
    assert largest_allocation(lambda: tall[:4096, :256].linear_input_act(x, out=out)) <= out.nbytes // 4


def test_the_float_gemm_multiplies_in_the_input_dtype(monkeypatch):
    monkeypatch.setattr(selection, "_loaded", {})
    monkeypatch.setattr(torch, "_int_mm", refuse)
    weight, x = QuantizedTensor.from_float(torch.randn(32, 64).bfloat16()), torch.randn(3, 64).bfloat16()
    dtypes, linear = [], F.linear
    monkeypatch.setattr(F, "linear", lambda x, w: dtypes.append((x.dtype, w.dtype)) or linear(x, w))
    weight.linear_input_act(x)
    assert dtypes == [(torch.bfloat16, torch.bfloat16)]
    assert "float GEMM" in qtensor.backends.status()["cpu"].detail


def test_the_scratch_limit_has_a_floor():
    with pytest.raises(ValueError, match="at least 16 MiB, got 15"):
        qtensor.set_scratch_limit(15)
