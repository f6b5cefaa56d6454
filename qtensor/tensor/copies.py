"""New tensors made of the same codes: casts, moves, gathered rows and joined weights."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtensor import ops
from qtensor.compat.garbage import collect_after_compiling
from qtensor.layouts import Layout
from qtensor.tensor.dispatch import implements
from qtensor.tensor.quantized import QuantizedTensor
from qtensor.tensor.spec import swapped_axes
from qtensor.tensor.views import axis, swapped

aten = torch.ops.aten


def _copy(op: Any, w: Tensor, dtype: Any = None, memory_format: Any = None, **options: Any) -> Any:
    """`op` of each inner tensor. Only the codes have a memory format, and they keep their dtype."""
    dtype = dtype or w.dtype
    if not isinstance(w, QuantizedTensor) or not dtype.is_floating_point:
        return NotImplemented
    if options.get("layout") not in (None, torch.strided):
        return NotImplemented
    formats = iter([memory_format])  # for the first inner tensor
    copy = w.with_inner(lambda inner: op(inner, memory_format=next(formats, None), **options))
    if memory_format == torch.contiguous_format and not copy.is_contiguous():
        return NotImplemented  # transposed, with codes that have no rows and columns to reorder
    return copy if dtype == w.dtype else copy.with_dtype(dtype)


@implements(aten.clone.default, aten._to_copy.default)
def to_copy(w: Tensor, **options: Any) -> Any:
    collect_after_compiling()
    return _copy(aten._to_copy.default, w, **options)


@implements(torch.empty_like)
def empty_like(input: Tensor, *, requires_grad: bool = False, out: Any = None, **options: Any) -> Any:
    """A quantized tensor of the same layout. It is zeroed, since a stray NaN scale would spoil an edit."""
    if requires_grad or out is not None or torch.compiler.is_compiling():
        return NotImplemented
    return _copy(torch.zeros_like, input, **options)


@implements(aten.empty_like.default)
def scratch_like(w: Tensor, **options: Any) -> Any:
    """`empty_like` inside PyTorch's own ops, which compute in the result, so it is float.

    It stays quantized only if a device and no dtype is given, as `Module.to_empty` does.
    """
    moves = options.get("device") is not None and options.get("dtype") is None
    result = empty_like(w, **options) if moves else NotImplemented
    return factory(aten.empty_like.default, w, **options) if result is NotImplemented else result


def factory(op: Any, w: Tensor, *args: Any, dtype: Any = None, **options: Any) -> Any:
    """An op that takes only the shape, dtype and device of its operand."""
    if not isinstance(w, QuantizedTensor):
        return NotImplemented
    codes = w.inner_tensors()[0]
    like = codes if codes.shape == w.shape else codes.new_empty(w.shape)
    return op(like, *args, dtype=dtype or w.dtype, **options)


for _name in ("zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"):
    implements(getattr(aten, _name).default)(partial(factory, getattr(aten, _name).default))


def _gather(w: QuantizedTensor, change: Any) -> Any:
    """`map_rows` for a `change` that copies. What it leaves shared is copied too."""
    if (rows := w.map_rows(change)) is None:
        return NotImplemented
    codes = rows.inner_tensors()[0]
    return rows.with_inner(lambda inner: inner if inner is codes else inner.clone())


@implements(aten.index_select.default)
def index_select(w: Tensor, dim: int, index: Tensor) -> Any:
    if not isinstance(w, QuantizedTensor):
        return NotImplemented
    dim = axis(w, dim)
    if w.transposed:
        return swapped(index_select(swapped(w), swapped_axes(w.dim())[dim], index))
    return _gather(w, lambda inner: inner.index_select(dim, index)) if dim < w.dim() - 1 else NotImplemented


@implements(aten.index.Tensor)
def index(w: Tensor, indices: list[Tensor | None]) -> Any:
    if not isinstance(w, QuantizedTensor):
        return NotImplemented
    if w.transposed:
        *skipped, last = indices
        if last is None or last.dim() != 1 or any(i is not None for i in skipped):
            return NotImplemented
        return swapped(index(swapped(w), [None] * swapped_axes(w.dim())[len(skipped)] + [last]))
    axes = sum(i.dim() if i is not None and i.dtype in (torch.bool, torch.uint8) else 1 for i in indices)
    return _gather(w, lambda inner: aten.index.Tensor(inner, indices)) if axes < w.dim() else NotImplemented


@implements(aten.constant_pad_nd.default)
def pad(w: Tensor, widths: list[int], value: Any = 0) -> Any:
    """Rows of zeros, or columns where one scale spans a row. DTensor evens out its shards this way."""
    # Only where the kernels take the parts as they are is it known that a row of zeros means zero.
    if not isinstance(w, QuantizedTensor) or not w.is_linear_weight():
        return NotImplemented
    if not w._direct and type(w.qlayout).operands is Layout.operands:
        return NotImplemented
    columns, rows = widths[:2], [0, 0, *widths[2:]]
    joins_columns = not w.adapter and w.qlayout.column_unit == 1 and w.scale.shape[1:] <= (1,)
    if value != 0 or not columns or (any(columns) and not joins_columns):
        return NotImplemented
    padded = _gather(w, lambda inner: F.pad(inner, rows))
    if padded is NotImplemented or not any(columns):
        return padded
    return w.with_parts((qdata := F.pad(padded.qdata, columns), padded.scale), qdata.shape, None)


@implements(aten.embedding.default)
def embedding(w: Tensor, indices: Tensor, *gradient_options: Any) -> Any:
    if not isinstance(w, QuantizedTensor) or w.dim() != 2:
        return NotImplemented
    plain = type(w.qlayout).dequantize is Layout.dequantize and not (w.adapter or w.transposed)
    if plain and w.parts[1].dim() == 2 and w.dtype in ops.DTYPES:
        return ops.embedding(*w.parts, indices, w.dtype, w.qlayout.rotation)[0]
    rows = w.map_rows(lambda inner: aten.embedding.default(inner, indices))
    return NotImplemented if rows is None else rows.dequantize()


@implements(aten.cat.default)
def cat(tensors: list[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if not all(isinstance(w, QuantizedTensor) and _kind(w) == _kind(first) for w in tensors):
        return NotImplemented
    dim, layout = axis(first, dim), first.qlayout
    if first.transposed:
        return swapped(cat([swapped(w) for w in tensors], swapped_axes(first.dim())[dim]))
    if not layout.rowwise or (dim == first.dim() - 1 and not layout.column_unit):
        return NotImplemented
    adapter, adapters = None, [w.adapter for w in tensors]
    if kinds := {type(adapter) for adapter in adapters if adapter}:
        stacked = len(kinds) == 1 and (dim, first.dim()) == (0, 2)
        if not (adapter := stacked and kinds.pop().cat(adapters, [len(w) for w in tensors])):
            return NotImplemented
    shape = torch.cat([torch.empty(w.shape, device="meta") for w in tensors], dim).shape
    if (parts := layout.cat([layout.expand(w.parts, w.shape[:-1]) for w in tensors], dim)) is None:
        return NotImplemented
    if all(part.dim() == 0 and part is first.parts[-1] for w in tensors for part in w.parts[1:]):
        return first.with_parts((parts[0], *map(Tensor.clone, first.parts[1:])), shape, adapter)  # one scale
    return first.with_parts(parts, shape, adapter, layout=layout.per_row())


def _kind(w: QuantizedTensor) -> tuple[Any, ...]:
    return w.qlayout.per_row(), w.dtype, w.transposed, w.dim()
