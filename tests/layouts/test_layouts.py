from functools import reduce

import pytest
import torch
import torch.nn.functional as F

from qtensor import BlockWiseINT8, ConvRot, QuantizedTensor, TensorWiseINT8
from tests.support import LAYOUTS, error


@pytest.mark.parametrize("factors", [1, 2, 3, 4, 5])
def test_convrot_is_the_published_rotation(factors):
    group = 4**factors
    h4 = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]).double()
    w = torch.randn(5, 2 * group)
    rotated = (w.double().view(-1, group) @ reduce(torch.kron, [h4 / 2] * factors)).view(5, -1)
    scale = rotated.abs().amax(1, keepdim=True) / 127
    weight = QuantizedTensor.from_float(w, ConvRot(group))
    assert torch.equal(weight.qdata, (rotated / scale).round().to(torch.int8))
    assert error(weight.scale, scale) < 1e-6


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_codes_depend_on_neither_dtype_nor_matmul_settings(layout, device):
    w = torch.randn(64, 512, device=device).bfloat16()
    expected = QuantizedTensor.from_float(w.float(), layout)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            got = QuantizedTensor.from_float(w, layout)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert error(got.qdata, expected.qdata) < 5e-4 and error(got.scale, expected.scale) < 1e-6
    plain = QuantizedTensor.from_float(w, layout)
    assert torch.equal(plain.qdata, expected.qdata) and torch.equal(plain.scale, expected.scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConvRot(128),
        lambda: ConvRot(0),
        lambda: ConvRot(activations="fp8"),
        lambda: BlockWiseINT8(0),
        lambda: ConvRot(256).resolve(640),
        lambda: BlockWiseINT8().resolve(100),
    ],
)
def test_an_impossible_layout_is_refused(make):
    with pytest.raises(ValueError, match=r"must be|does not divide"):
        make()


def test_layouts_are_values():
    assert len({ConvRot(), ConvRot(None), ConvRot(64), ConvRot(activations="float"), TensorWiseINT8()}) == 4


def test_a_row_of_zeros_stays_zero():
    for layout in LAYOUTS:
        weight = QuantizedTensor.from_float(torch.zeros(4, 64), layout)
        assert (weight.scale > 0).all() and not F.linear(torch.zeros(2, 64), weight).any()


def test_finer_modes_tame_an_outlier(device):
    x, w = torch.randn(64, 1024, device=device), torch.randn(128, 1024, device=device)
    x[:, 7], w[:, 7] = 300, 0
    errors = {
        mode: error(
            F.linear(x, QuantizedTensor.from_float(w, TensorWiseINT8(True, activations=mode))), x @ w.t()
        )
        for mode in ("row", "block", "two_pass", "float")
    }
    assert errors["row"] > 2 * errors["block"] > 10 * errors["two_pass"]
    assert errors["float"] < errors["two_pass"] < 0.01
