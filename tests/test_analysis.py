import copy

import pytest
import torch
from torch import nn

import qtensor
from qtensor import TensorWiseINT8
from tests.support import error

LAYOUT = TensorWiseINT8(per_channel=True)


class Model(nn.Module):
    """One layer sees plain inputs, one an outlier, one a huge outlier, and one is never called."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict(
            {name: nn.Linear(1024, 64, bias=False) for name in ("plain", "odd[0]", "wild", "unused")}
        )
        for layer in self.layers.values():
            layer.weight.data[:, 0] = 0

    def forward(self, x):
        outliers = {"plain": 0, "odd[0]": 12, "wild": 200}
        return [self.layers[name](x.index_fill(-1, torch.tensor(0), size)) for name, size in outliers.items()]


def run(model):
    return model(torch.randn(2, 40, 1024))


def test_the_rules_are_the_cheapest_that_hold_on_new_inputs(capsys):
    model = Model()
    original = copy.deepcopy(model)
    rules = qtensor.analyze(model, run, 0.02, LAYOUT)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert not any(module._forward_hooks for module in model.modules())
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("layers.wild") and "1 row, 1 block, 1 two_pass, 1 never called" in lines[-1]

    qtensor.quantize_(model, LAYOUT, rules=rules)
    assert [layer.weight.qlayout.activations for layer in model.layers.values()] == [
        "row",
        "block",
        "two_pass",
        "row",
    ]
    x = torch.randn(100, 1024)
    for got, expected, (name, layer) in zip(model(x), original(x), model.layers.items(), strict=False):
        measured = rules.errors[f"layers.{name}"][layer.weight.qlayout.activations]
        assert error(got, expected) == pytest.approx(measured, rel=0.1) and error(got, expected) < 0.02


def test_a_layer_that_no_mode_serves_stays_float_and_the_plot_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    rules = qtensor.analyze(Model(), run, 1e-4, plot=tmp_path / "errors.png")
    assert list(rules.values()) == [None] * 3
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_a_failing_run_leaves_no_hooks_and_an_idle_one_is_an_error():
    model = Model()
    with pytest.raises(ZeroDivisionError):
        qtensor.analyze(model, lambda model: 1 / 0)
    assert not any(module._forward_hooks for module in model.modules())
    with pytest.raises(ValueError, match="called no float layer"):
        qtensor.analyze(model, lambda model: None)
