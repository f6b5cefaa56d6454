"""Views and copies that keep the codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qtensor.dispatch import implements
from qtensor.tensor import Adapter, QuantizedTensor

aten = torch.ops.aten


def _map(w: QuantizedTensor, fn: Callable[[Tensor], Tensor], dtype: torch.dtype) -> QuantizedTensor:
    adapter = w.adapter and Adapter._make(map(fn, w.adapter))
    return QuantizedTensor(fn(w.qdata), fn(w.scale), w.qlayout, dtype, w.transposed, adapter)


@implements(aten.detach.default, aten.alias.default)
def detach(w: QuantizedTensor) -> Any:
    with torch.inference_mode(w.is_inference()):
        return _map(w, Tensor.detach, w.dtype)


@implements(aten.clone.default)
def clone(w: QuantizedTensor, memory_format: Any = None) -> Any:
    return _map(w, Tensor.clone, w.dtype)


@implements(aten._to_copy.default)
def to_copy(
    w: QuantizedTensor, dtype: Any = None, device: Any = None, non_blocking: bool = False, **_: Any
) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    return _map(w, lambda t: t.to(device or w.device, non_blocking=non_blocking, copy=True), dtype or w.dtype)


@implements(aten.t.default)
def t(w: QuantizedTensor) -> Any:
    if w.dim() != 2:
        return NotImplemented
    with torch.inference_mode(w.is_inference()):
        scale = w.scale[None] if w.scale.dim() == 1 else w.scale
        return QuantizedTensor(w.qdata.t(), scale.t(), w.qlayout, w.dtype, not w.transposed, w.adapter)


@implements(aten.slice.Tensor)
def slice_rows(w: QuantizedTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if dim != 0 or not w.is_linear_weight():
        return NotImplemented
    rows = slice(start, end, step)
    with torch.inference_mode(w.is_inference()):
        scale = w.scale if w.scale.numel() == 1 else w.scale[rows]
        adapter = w.adapter and w.adapter._replace(up=w.adapter.up[rows])
        return QuantizedTensor(w.qdata[rows], scale, w.qlayout, w.dtype, False, adapter)
