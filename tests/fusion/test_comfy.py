"""The rule for ComfyUI's spellings, on comfy-kitchen alone. tests/integrations/comfyui has its models."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from qtensor import QuantizedTensor
from qtensor.backends.reference import int_mm
from tests.fusion.support import passes_only
from tests.support import error

ck = pytest.importorskip("comfy_kitchen")


@pytest.fixture
def run(graphs):
    """Compile a function, compare it with eager, and return what the pass made of it."""

    def run(function, *args, dynamic=False):
        with torch.inference_mode():
            got = torch.compile(function, backend=passes_only, fullgraph=True, dynamic=dynamic)(*args)
            assert error(got, function(*args)) < 0.01
        return graphs[-1]

    return run


@pytest.mark.parametrize("bias", [True, False])
def test_comfy_kitchens_weights_reach_the_pass(run, monkeypatch, bias):
    from qtensor.integrations.comfy_kitchen import register

    monkeypatch.setattr(int_mm, "_problems", {torch.device("cpu"): None})
    monkeypatch.setattr(int_mm, "_attempt", lambda x, w: (x.double() @ w.double().t()).int())
    monkeypatch.setattr(ck.registry, "_priority", list(ck.registry._priority))
    register()
    w = ck.tensor.QuantizedTensor.from_float(torch.randn(64, 64) / 8, "TensorWiseINT8Layout")
    b = torch.randn(64) if bias else None

    def block(x, shift, scale, gate):
        y = F.linear(torch.addcmul(shift, F.layer_norm(x, (64,)), 1 + scale), w, b)
        return torch.addcmul(x, y, gate)

    args = torch.randn(2, 5, 64), *torch.randn(3, 2, 1, 64)
    assert run(block, *args) == ["layer_norm scale shift > 1 gate residual"]


@pytest.mark.parametrize(("op", "norm"), [("adaln", "layer_norm"), ("rms_adaln", "rms_norm")])
def test_modulated_norms(run, op, norm):
    w, modulated = QuantizedTensor.from_float(torch.randn(64, 64)), getattr(ck, op)
    args = torch.randn(2, 5, 64), *torch.randn(2, 2, 1, 64)
    assert run(lambda *args: F.linear(modulated(*args, 0.5), w), *args) == [f"{norm} scale shift > 1"]


ROPES = {
    "apply_rope": (lambda q, k, table, gains: ck.apply_rope(q, k, table), "none", 2),
    "rms_rope": (lambda q, k, table, gains: ck.rms_rope(q, k, table, *gains.unbind(), 0.5), "per_head", 2),
    "rms_rope, one gain": (lambda q, k, table, gains: ck.rms_rope(q, k, table, gains[0]), "per_head", 2),
    "rms_rope1": (lambda q, k, table, gains: [ck.rms_rope1(q, table, gains[1], 0.5)], "per_head", 1),
}


@pytest.mark.parametrize("name", ROPES)
def test_rotary_ops(run, name):
    (rope, norm, count), w = ROPES[name], QuantizedTensor.from_float(torch.randn(128, 64) / 8)

    def heads(x, table, gains):
        return torch.stack(list(rope(*F.linear(x, w).unflatten(2, (2, 4, 16)).unbind(2), table, gains)))

    args = torch.randn(2, 5, 64), torch.randn(1, 5, 1, 8, 2, 2), torch.randn(2, 16)
    for axis_of_tokens in args[:2]:
        torch._dynamo.mark_dynamic(axis_of_tokens, 1)
    assert run(heads, *args, dynamic=None)[1:] == [f"{norm} matrix 1"] * count


def test_a_table_with_spare_tokens_is_left_to_comfy_kitchen(run):
    w = QuantizedTensor.from_float(torch.randn(64, 64))

    def heads(x, table):
        return ck.apply_rope1(F.linear(x, w).unflatten(2, (4, 16)).transpose(1, 2), table)

    assert run(heads, torch.randn(2, 5, 64), torch.randn(1, 1, 9, 8, 2, 2)) == ["none > 1"]


@torch.no_grad()
def test_the_rotary_frequencies_are_computed_once(graphs):
    weight = QuantizedTensor.from_float(torch.randn(64, 64))

    def run(x, positions):
        angles = positions[:, None] / 10000 ** torch.linspace(0, 1, 32, dtype=torch.float64)
        return F.linear(x, weight) * torch.cat([angles.cos(), angles.sin()], -1).float()

    args = torch.randn(50, 64), torch.arange(50.0)
    got, (code,) = run_and_get_code(torch.compile(run, fullgraph=True), *args)
    torch.testing.assert_close(got, run(*args))
    assert re.search(r"empty_strided_cpu\(\(32, \), \(1, \), torch.float64\)", code)
