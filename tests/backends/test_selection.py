import warnings

import pytest
import torch
import torch.nn.functional as F

import qtensor
from qtensor import QuantizedTensor
from qtensor.backends import selection
from qtensor.backends.operands import BackendError
from qtensor.backends.reference import Reference
from tests.support import error


class Preferred(Reference):
    """Stands where Triton would."""

    name = "triton"


@pytest.fixture(autouse=True)
def unprobed(monkeypatch):
    monkeypatch.setattr(selection, "_loaded", {})
    monkeypatch.delenv("QTENSOR_BACKEND", raising=False)


def warnings_from_three_calls():
    x, w = torch.randn(4, 64), torch.randn(32, 64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert error(F.linear(x, QuantizedTensor.from_float(w)), x @ w.t()) < 0.02
    return [str(warning.message) for warning in caught]


def test_a_backend_that_gives_nan_is_dropped_with_one_warning(monkeypatch):
    monkeypatch.setitem(selection._FACTORIES, "triton", Preferred)
    monkeypatch.setattr(
        Preferred, "gemm", lambda self, codes, products, epilogue: products[0].out.fill_(torch.nan)
    )
    (warning,) = warnings_from_three_calls()
    assert "will not use its triton backend on cpu: it gave nan" in warning
    status = qtensor.backends.status()["cpu"]
    assert status.backend == "reference" and "known-answer" in status.unavailable["triton"]


@pytest.mark.parametrize("swapped", [2**bit for bit in range(9)])
def test_a_backend_that_pairs_the_wrong_columns_is_dropped(swapped, monkeypatch):
    def gemm(self, codes, products, epilogue):
        columns = torch.arange(codes.qdata.shape[-1]) ^ swapped
        Reference.gemm(self, codes._replace(qdata=codes.qdata[..., columns]), products, epilogue)

    monkeypatch.setitem(selection._FACTORIES, "triton", Preferred)
    monkeypatch.setattr(Preferred, "gemm", gemm)
    (warning,) = warnings_from_three_calls()
    assert "known-answer check" in warning


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_default_dtype_changes_neither_the_check_nor_a_result(dtype, device):
    x, w = torch.randn(4, 256, device=device), torch.randn(32, 256, device=device)
    torch.set_default_dtype(dtype)  # as hosts do while they load a model
    try:
        got = F.linear(x, QuantizedTensor.from_float(w))
    finally:
        torch.set_default_dtype(torch.float32)
    selection._loaded.clear()
    assert torch.equal(got, F.linear(x, QuantizedTensor.from_float(w)))


def test_a_kernel_that_fails_to_compile_later_is_tried_once(monkeypatch):
    monkeypatch.setitem(selection._FACTORIES, "triton", Preferred)
    assert qtensor.backends.status()["cpu"].backend == "triton"
    attempts = []

    def fail(*_):
        attempts.append(1)
        raise BackendError("no int8 dot")

    monkeypatch.setattr(Preferred, "gemm", fail)
    (warning,) = warnings_from_three_calls()
    assert "no int8 dot" in warning and len(attempts) == 1


def test_a_compile_error_in_triton_becomes_a_backend_error():
    launch = pytest.importorskip("qtensor.backends.triton.launch")

    class Kernel:
        def __getitem__(self, grid):
            raise RuntimeError("in the caller") from ValueError("no int8 dot")

    with pytest.raises(BackendError, match="ValueError: no int8 dot"):
        launch.run([launch.Launch(Kernel(), 1, (), {})], torch.device("cpu"))


def test_an_int_mm_that_saturates_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.int() @ b.int()).clamp(-(2**15), 2**15))
    assert warnings_from_three_calls() == []
    assert "torch._int_mm gave [32768, -32768]" in qtensor.backends.status()["cpu"].detail


def test_an_int_mm_that_starts_to_raise_is_replaced_with_one_warning(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: a.int() @ b.int())
    assert qtensor.backends.status()["cpu"].detail == "torch._int_mm"
    monkeypatch.setattr(torch, "_int_mm", None)
    (warning,) = warnings_from_three_calls()
    assert "float GEMM" in warning


def test_overrides_apply_when_the_op_runs(monkeypatch):
    weight, x = QuantizedTensor.from_float(torch.randn(32, 64)), torch.randn(4, 64)
    compiled = torch.compile(lambda x: F.linear(x, weight), backend="aot_eager", fullgraph=True)
    expected = compiled(x)
    with qtensor.use_backend("triton"), pytest.raises(BackendError, match="needs a CUDA or ROCm device"):
        compiled(x)
    assert torch.equal(compiled(x), expected)
    monkeypatch.setenv("QTENSOR_BACKEND", "triton")
    assert qtensor.backends.status()["cpu"].backend is None
    monkeypatch.setenv("QTENSOR_BACKEND", "cuda")
    with pytest.raises(ValueError, match="QTENSOR_BACKEND: unknown backend 'cuda'"):
        compiled(x)
