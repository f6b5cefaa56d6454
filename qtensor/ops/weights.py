"""Weights to codes and back."""

import torch
from torch import Tensor

from qtensor.backends import selection
from qtensor.ops.arguments import DTYPES, Input, check_group_size
from qtensor.ops.forward import quantize_rows
from qtensor.ops.library import define


def quantize(w: Tensor, group_size: int = 1) -> tuple[Tensor, Tensor]:
    """Rotate and round each row of `w` (..., K) in fp32: int8 codes (..., K) and fp32 scales (..., 1)."""
    w = w.detach() if w.dtype in DTYPES else w.detach().float()
    qdata, scale = quantize_rows(*Input([w], "none", None, 0.0, None, None, group_size, "row", w.dtype))
    # `detach` leaves tensors that are no views, which `swap_tensors` and serialization prefer.
    return qdata.squeeze(-2).detach(), scale.squeeze(-2).detach()


def dequantize(qdata: Tensor, scale: Tensor, dtype: torch.dtype, group_size: int = 1) -> Tensor:
    """`(qdata.float() * scale).to(dtype)`, broadcast as in eager, with the last axis rotated back first."""
    return _dequantize_op(qdata, scale, dtype, group_size)


def _empty_result(qdata: Tensor, scale: Tensor, dtype: torch.dtype, group_size: int) -> Tensor:
    check_group_size(group_size)
    shape = torch.broadcast_shapes(qdata.shape, scale.shape)
    if group_size > 1 and (not shape or shape[-1] % group_size):
        raise ValueError(f"group size {group_size} does not divide the last axis of {tuple(shape)}")
    if scale.device != qdata.device and (scale.dim() or scale.device.type != "cpu"):
        raise RuntimeError(f"codes and scales must be on one device, got {qdata.device} and {scale.device}")
    return qdata.new_empty(shape, dtype=dtype)


def _dequantize(qdata: Tensor, scale: Tensor, dtype: torch.dtype, group_size: int) -> Tensor:
    out = _empty_result(qdata, scale, dtype if dtype in DTYPES else torch.float32, group_size)
    if out.numel():
        *lead, K = out.shape or (1,)
        qdata = qdata.expand(*lead, K).reshape(-1, K)
        scale = torch.atleast_1d(scale.to(out.device)).expand(*lead, -1).reshape(len(qdata), -1)
        selection.run(
            out.device, lambda backend: backend.dequantize(qdata, scale, group_size, out.view(-1, K))
        )
    return out.to(dtype)


_dequantize_op = define(
    "dequantize(Tensor qdata, Tensor scale, ScalarType dtype, int group_size) -> Tensor",
    _dequantize,
    _empty_result,
)


def dequantize_blocks(qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Codes (..., K) times scales (..., blocks), each for an equal run of columns."""
    return dequantize(qdata.unflatten(-1, (scale.shape[-1], -1)), scale[..., None], dtype).flatten(-2)
