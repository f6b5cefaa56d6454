"""`copy_`: the source's own codes where they fit, and else its values, rounded to nearest."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qtensor.dispatch import StandIn, implements
from qtensor.handlers.copies import per_row
from qtensor.handlers.writes import check_finite, edit, mark_changed, owner
from qtensor.lazy import spread, window
from qtensor.tensor import QuantizedTensor

aten = torch.ops.aten


@implements(aten.copy_.default)
def copy_(w: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(w, QuantizedTensor) or w.dim() == 0:
        return NotImplemented
    if _copy_codes(w, source, non_blocking):
        return w
    if getattr(source, "up", None) is not None:  # rounding to nearest would erase the adapter
        return edit(aten.copy_.default, (w, source), {}, update=True, outputs=[w])
    # Rows that share only an adapter can leave it, where an edit would have to cancel it in their codes.
    whole = owner(w)
    replaceable = whole is w or w.up is not None
    return w if replaceable and _copy_values(w, source) else NotImplemented


def _copy_values(w: QuantizedTensor, source: Tensor) -> bool:
    values = source.dequantize() if isinstance(source, StandIn) else source
    values = values.to(w.device, values.dtype if values.is_floating_point() else w.dtype).expand(w.shape)
    # DistributedDataParallel sends a weight its own values, and rounding them again would add noise.
    if w.is_meta or torch.equal(values, w.dequantize(values.dtype)):
        return True
    rounded = QuantizedTensor.from_float(values.t() if w.transposed else values, w.qlayout)
    check_finite(rounded.scale.isfinite())
    return _copy_codes(w, rounded.t() if w.transposed else rounded, False)


def _copy_codes(w: QuantizedTensor, source: Tensor, non_blocking: bool) -> bool:
    """Copy the inner tensors, if that gives `w` the source's values and changes no others."""
    inner = _fitted(w, source)
    if inner is None or (w._partial and not w.is_meta and not _spares_the_rest(w, inner)):
        return False
    for mine, theirs in zip(w.inner_tensors(), inner, strict=True):
        mine.copy_(theirs, non_blocking)
    mark_changed(w)
    return True


def _fitted(w: QuantizedTensor, source: Tensor) -> list[Tensor] | None:
    """The source's inner tensors, in the shapes of those of `w`. `None` if they cannot take them."""
    if not isinstance(source, QuantizedTensor) or (w.shape, w.transposed) != (
        source.shape,
        source.transposed,
    ):
        return None
    if per_row(w.qlayout) != replace(per_row(source.qlayout), activations=w.qlayout.activations):
        return None
    qdata, scale, *adapter = source.inner_tensors()
    if scale.numel() > 1 and w.scale.numel() == 1 and not scale.is_meta and scale.min() == scale.max():
        scale = scale.min()
    if scale.numel() == 1:
        scale = scale.reshape(()).clone().expand(w.scale.shape)
    if w.adapter and not adapter:
        adapter = [w.adapter.down, w.adapter.down_scale, torch.zeros_like(w.adapter.up)]
    inner = [qdata, scale, *adapter]
    fits = [t.shape for t in inner] == [t.shape for t in w.inner_tensors()]
    overlaps = any(
        size > 1 and not stride for size, stride in zip(w.scale.shape, w.scale.stride(), strict=True)
    )
    return inner if fits and not overlaps else None


def _spares_the_rest(w: QuantizedTensor, inner: list[Tensor]) -> bool:
    """Whether the partial view `w` can take `inner` without changing a value outside itself."""
    whole = owner(w)
    if all(
        torch.equal(mine, theirs.to(mine))
        for mine, theirs in zip(w.inner_tensors()[1:], inner[1:], strict=True)
    ):
        return True
    trial = whole.with_inner(lambda t: t.new_empty_strided(t.shape, t.stride()).copy_(t))
    for copy, original, part, new in zip(
        trial.inner_tensors(), whole.inner_tensors(), w.inner_tensors(), inner, strict=True
    ):
        window(copy, original, part).copy_(new)
    before, after = spread(whole, torch.float32), spread(trial, torch.float32)
    window(before, whole, w).zero_()
    window(after, whole, w).zero_()
    return torch.equal(before, after)
