"""Weights to codes and back."""

import torch
from torch import Tensor

from qtensor.backends.plan import Outputs, Plan
from qtensor.backends.selection import schedule
from qtensor.ops.arguments import DTYPES, Input, check_device, check_group_size
from qtensor.ops.forward import quantize_rows
from qtensor.ops.library import define_planned
from qtensor.ops.packed import as_matrix


def quantize(w: Tensor, group_size: int = 1) -> tuple[Tensor, Tensor]:
    """Rotate and round each row of `w` (..., K) in fp32: int8 codes (..., K) and fp32 scales (..., 1)."""
    w = w.detach() if w.dtype in DTYPES else w.detach().float()
    qdata, scale = quantize_rows(*Input([w], "none", None, 0.0, None, None, group_size, "row", w.dtype))
    # `detach` leaves tensors that are no views, which `swap_tensors` and serialization prefer.
    return qdata.squeeze(-2).detach(), scale.squeeze(-2).detach()


def dequantize(qdata: Tensor, scale: Tensor, dtype: torch.dtype, group_size: int = 1) -> Tensor:
    """`(qdata.float() * scale).to(dtype)`, broadcast as in eager, with the last axis rotated back first."""
    scale = scale.to(qdata.device) if scale.dim() == 0 and scale.is_cpu else scale
    return _dequantize(qdata, scale, dtype if dtype in DTYPES else torch.float32, group_size)[0].to(dtype)


def _outputs(qdata: Tensor, scale: Tensor, dtype: torch.dtype, group_size: int) -> Outputs:
    check_group_size(group_size)
    shape = torch.broadcast_shapes(qdata.shape, scale.shape)
    if group_size > 1 and (not shape or shape[-1] % group_size):
        raise ValueError(f"group size {group_size} does not divide the last axis of {tuple(shape)}")
    check_device(qdata, scale)
    return [(shape, dtype)]


def _build(
    plan: Plan, outs: list[Tensor], qdata: Tensor, scale: Tensor, dtype: torch.dtype, group_size: int
) -> None:
    if outs[0].numel():
        *lead, K = outs[0].shape or (1,)
        qdata, scale = qdata.expand(*lead, K), torch.atleast_1d(scale).expand(*lead, -1)
        qdata, scale = as_matrix(plan, qdata), as_matrix(plan, scale)
        schedule(plan, "dequantize", qdata, scale, group_size, outs[0].view(-1, K))


_dequantize = define_planned(
    "dequantize(Tensor qdata, Tensor scale, ScalarType dtype, int group_size) -> Tensor[]", _outputs, _build
)


def _embedding_outputs(
    qdata: Tensor, scale: Tensor, indices: Tensor, dtype: torch.dtype, group_size: int
) -> Outputs:
    if indices.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"an embedding's indices must be int32 or int64, got {indices.dtype}")
    check_device(qdata, indices)
    ((shape, _),) = _outputs(qdata, scale, dtype, group_size)
    return [((*indices.shape, shape[1]), dtype)]


def _build_embedding(
    plan: Plan,
    outs: list[Tensor],
    qdata: Tensor,
    scale: Tensor,
    indices: Tensor,
    _: torch.dtype,
    group_size: int,
) -> None:
    if outs[0].numel():
        out, rows = outs[0].view(-1, qdata.shape[1]), plan.contiguous(indices).view(-1)
        schedule(plan, "dequantize", qdata, scale.expand(len(qdata), -1), group_size, out, rows)


# `dequantize` of some rows of a matrix, in one pass
embedding = define_planned(
    "embedding(Tensor qdata, Tensor scale, Tensor indices, ScalarType dtype, int group_size) -> Tensor[]",
    _embedding_outputs,
    _build_embedding,
)


def dequantize_blocks(qdata: Tensor, scale: Tensor, dtype: torch.dtype, group_size: int = 1) -> Tensor:
    """`dequantize` with one scale, or scales (..., blocks) that each cover an equal run of the K columns."""
    if scale.dim() == 0 or scale.shape[-1] <= 1:
        return dequantize(qdata, scale, dtype, group_size)
    blocks = qdata.unflatten(-1, (scale.shape[-1], -1))
    if blocks.shape[-1] % group_size:  # a rotation group spans blocks
        return dequantize(qdata, scale.repeat_interleave(blocks.shape[-1], -1), dtype, group_size)
    return dequantize(blocks, scale[..., None], dtype, group_size).flatten(-2)
