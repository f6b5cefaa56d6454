import runpy

import pytest
import torch
import torch.nn.functional as F

from qtensor import ops
from qtensor.backends import selection
from tests.support import ROOT, Watch, error

ck = pytest.importorskip("comfy_kitchen")


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """As ComfyUI does at start-up, on a CPU that counts as one with a fast INT8 product."""
    monkeypatch.setattr(selection, "_loaded", {})
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    monkeypatch.setattr(
        "qtensor.backends.reference._int_mm", lambda x, w: (x.double() @ w.double().t()).int()
    )
    priority = list(ck.registry.selection_state()[0])
    assert runpy.run_path(str(ROOT / "comfyui/qtensor_backend/__init__.py"))["NODE_CLASS_MAPPINGS"] == {}
    yield
    ck.set_backend_priority(priority)


def arguments(device, act=None, convrot=True, K=256):
    def randn(*shape):
        return torch.randn(shape, device=device)

    weight, scale = ops.quantize(randn(48, K), 64 if convrot else 1)
    return {
        "x": randn(2, 20, K * (2 if act in ("swiglu", "situ") else 1)),
        "weight": weight,
        "weight_scale": scale[:, 0] if convrot else scale.max(),
        "bias": randn(48),
        "out_dtype": torch.float32,
        "convrot": convrot,
        "convrot_groupsize": 64,
        "input_act": act,
        "input_act_weight": randn(K),
        "input_act_eps": 0.5,
        "residual": randn(2, 20, 48),
        "residual_scale": randn(48),
    }


def ours_and_eager(call):
    with Watch() as watch:
        got = ck.int8_linear(**call)
    with ck.registry.use_backend("eager"):
        return watch.calls["qtensor.linear"], got, ck.int8_linear(**call)


@pytest.mark.parametrize("convrot", [True, False])
@pytest.mark.parametrize("act", [None, "none", "gelu_tanh", "swiglu", "situ", "rms_norm"])
def test_all_twelve_arguments_agree_with_the_eager_backend(act, convrot, device):
    call = arguments(device, act, convrot)
    calls, got, expected = ours_and_eager(call)
    assert calls == 1 and error(got, expected) < 1e-3
    calls, got, expected = ours_and_eager(call | {"out_dtype": torch.bfloat16})
    assert calls == 1 and got.dtype == torch.bfloat16 and error(got, expected) < 6e-3


def test_its_own_linear_reaches_qtensor(device):
    from benchmarks.peers import kitchen_weight

    w, x = torch.randn(64, 256, device=device).bfloat16(), torch.randn(30, 256, device=device).bfloat16()
    weight = kitchen_weight(w)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = F.linear(x, weight)
    assert "qtensor::linear" in {event.name for event in profile.events()}
    assert error(y, x.float() @ w.float().t()) < 0.02


def test_what_it_declines_goes_to_the_next_backend():
    calls, got, expected = ours_and_eager(arguments("cpu", convrot=False, K=40))
    assert calls == 0 and torch.equal(got, expected)
    with pytest.raises(ValueError, match="residual requires residual_scale"):
        ck.int8_linear(**arguments("cpu") | {"residual_scale": None})
