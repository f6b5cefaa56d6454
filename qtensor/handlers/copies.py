"""New tensors made of the same codes: casts, moves, gathered rows and joined weights."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtensor import ops
from qtensor.dispatch import caller, implements
from qtensor.handlers.views import axis, map_rows, t
from qtensor.layouts import BlockWiseINT8, TensorWiseINT8
from qtensor.tensor import Adapter, QuantizedTensor

aten = torch.ops.aten


def _copy(op: Any, w: Tensor, dtype: Any = None, memory_format: Any = None, **options: Any) -> Any:
    """`op` of each inner tensor. Only the codes have a memory format, and only `up` follows the dtype."""
    dtype = dtype or w.dtype
    if not isinstance(w, QuantizedTensor) or not dtype.is_floating_point:
        return NotImplemented
    if options.get("layout") not in (None, torch.strided):
        return NotImplemented
    adapter = w.adapter and Adapter._make(op(inner, **options) for inner in w.adapter)
    if adapter and dtype in ops.DTYPES:
        adapter = adapter._replace(up=adapter.up.to(dtype))
    qdata = op(w.qdata, memory_format=memory_format or torch.preserve_format, **options)
    return QuantizedTensor(qdata, op(w.scale, **options), w.qlayout, dtype, w.transposed, adapter)


@implements(aten.clone.default, aten._to_copy.default)
def to_copy(w: Tensor, **options: Any) -> Any:
    return _copy(aten._to_copy.default, w, **options)


@implements(torch.empty_like)
def empty_like(input: Tensor, *, requires_grad: bool = False, out: Any = None, **options: Any) -> Any:
    """INT8 again. It is zeroed, since a stray NaN scale would spoil a later edit."""
    if requires_grad or out is not None or torch.compiler.is_compiling():
        return NotImplemented
    return _copy(torch.zeros_like, input, **options)


@implements(aten.empty_like.default)
def scratch_like(w: Tensor, **options: Any) -> Any:
    """Float, as PyTorch's own ops compute in it. `Module.to_empty` comes here too, through a DTensor."""
    result = empty_like(w, **options) if caller("torch.nn.modules.module", "to_empty") else NotImplemented
    return factory(aten.empty_like.default, w, **options) if result is NotImplemented else result


def factory(op: Any, w: Tensor, *args: Any, dtype: Any = None, **options: Any) -> Any:
    """An op that takes only the shape, dtype and device of its operand."""
    if not isinstance(w, QuantizedTensor):
        return NotImplemented
    return op(w.qdata, *args, dtype=dtype or w.dtype, **options)


for _name in ("zeros_like", "ones_like", "full_like", "new_empty", "new_ones", "new_full"):
    implements(getattr(aten, _name).default)(partial(factory, getattr(aten, _name).default))


def _gather(w: QuantizedTensor, change: Any) -> QuantizedTensor:
    """`map_rows` for a `change` that copies. What it leaves shared is copied too."""
    rows = map_rows(w, change)
    adapter = rows.adapter and Adapter(
        rows.adapter.down.clone(), rows.adapter.down_scale.clone(), rows.adapter.up
    )
    return QuantizedTensor(rows.qdata, rows.scale.clone(), w.qlayout, w.dtype, False, adapter)


@implements(aten.index_select.default)
def index_select(w: Tensor, dim: int, index: Tensor) -> Any:
    if not isinstance(w, QuantizedTensor):
        return NotImplemented
    dim = axis(w, dim)
    if w.transposed:
        return t(index_select(t(w), 0, index)) if dim == 1 else NotImplemented
    return _gather(w, lambda inner: inner.index_select(dim, index)) if dim < w.dim() - 1 else NotImplemented


@implements(aten.index.Tensor)
def index(w: Tensor, indices: list[Tensor | None]) -> Any:
    if not isinstance(w, QuantizedTensor):
        return NotImplemented
    if w.transposed:
        if len(indices) == 2 and indices[0] is None and indices[1] is not None and indices[1].dim() == 1:
            return t(index(t(w), indices[1:]))
        return NotImplemented
    axes = sum(i.dim() if i is not None and i.dtype in (torch.bool, torch.uint8) else 1 for i in indices)
    return _gather(w, lambda inner: aten.index.Tensor(inner, indices)) if axes < w.dim() else NotImplemented


@implements(aten.constant_pad_nd.default)
def pad(w: Tensor, widths: list[int], value: Any = 0) -> Any:
    """Rows of zeros, or columns where one scale spans a row. DTensor evens out its shards this way."""
    if not isinstance(w, QuantizedTensor) or value != 0 or w.transposed or w.dim() != 2 or len(widths) < 2:
        return NotImplemented
    columns, rows = widths[:2], [0, 0, *widths[2:]]
    if any(columns) and not (isinstance(w.qlayout, TensorWiseINT8) and w.is_linear_weight()):
        return NotImplemented
    w = _gather(w, lambda inner: F.pad(inner, rows))
    adapter = w.adapter and w.adapter._replace(down=F.pad(w.adapter.down, columns))
    return QuantizedTensor(F.pad(w.qdata, columns), w.scale, w.qlayout, w.dtype, False, adapter)


def with_row_scales(w: Any) -> QuantizedTensor:
    scale = torch.atleast_1d(w.scale).expand(*w.shape[:-1], -1)
    return QuantizedTensor(w.qdata, scale, per_row(w.qlayout), w.dtype, False, w.adapter)


@implements(aten.embedding.default)
def embedding(w: Tensor, indices: Tensor, *gradient_options: Any) -> Any:
    if not isinstance(w, QuantizedTensor) or w.dim() != 2 or w.transposed:
        return NotImplemented
    return map_rows(w, lambda inner: aten.embedding.default(inner, indices)).dequantize()


@implements(aten.cat.default)
def cat(tensors: list[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if not all(isinstance(w, QuantizedTensor) and _kind(w) == _kind(first) for w in tensors):
        return NotImplemented
    dim = axis(first, dim)
    if first.transposed:
        joined = cat([t(w) for w in tensors], 1 - dim)
        return joined if joined is NotImplemented else t(joined)
    adapted = any(w.up is not None for w in tensors)
    scales = [with_row_scales(w).scale for w in tensors]
    if dim == first.dim() - 1:
        if adapted or not isinstance(first.qlayout, BlockWiseINT8):  # only there do columns own their scales
            return NotImplemented
    elif (adapted and first.dim() != 2) or len({s.shape[-1] for s in scales}) > 1:
        return NotImplemented
    qdata, layout = torch.cat([w.qdata for w in tensors], dim), first.qlayout
    if first.scale.dim() == 0 and all(w.scale is first.scale for w in tensors):
        scale = first.scale.clone()
    else:
        scale, layout = torch.cat(scales, dim), per_row(layout)
    return QuantizedTensor(
        qdata, scale, layout, first.dtype, False, _joined_adapter(tensors) if adapted else None
    )


def per_row(layout: Any) -> Any:
    """The layout of the same codes with a scale for each row."""
    return replace(layout, per_channel=True) if isinstance(layout, TensorWiseINT8) else layout


def _kind(w: QuantizedTensor) -> tuple[Any, ...]:
    return per_row(w.qlayout), w.dtype, w.transposed, w.dim()


def _joined_adapter(weights: list[QuantizedTensor]) -> Adapter:
    """The adapters of stacked weights, side by side: each acts on its own rows."""
    adapters = [w.adapter for w in weights if w.adapter]
    ups = [adapters[0].up.new_empty(len(w), 0) if w.up is None else w.up for w in weights]
    scales = [adapter.down_scale.reshape(-1, 1).expand(len(adapter.down), 1) for adapter in adapters]
    return Adapter(
        torch.cat([adapter.down for adapter in adapters]), torch.cat(scales), torch.block_diag(*ups)
    )
