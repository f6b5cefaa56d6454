"""In-place ops and `out=`: they run on floats, and what they changed is rounded back into the codes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map_only

from qtensor import rounding
from qtensor.dispatch import StandIn, implements, written
from qtensor.lazy import DequantizedView, spread, window
from qtensor.tensor import QuantizedTensor

aten = torch.ops.aten

# These adjust a value and may do so by less than a step. They run in fp32 and are rounded without bias.
_UPDATES = {"add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv", "addmm", "addmv", "addr", "addbmm"}
_UPDATES |= {"baddbmm", "index_add", "scatter_add"}


class _Edit:
    """The floats of a tensor that owns its scales, while an op works on them."""

    def __init__(self, w: QuantizedTensor, update: bool) -> None:
        self.w, self.update = w, update
        self.old = spread(w, torch.float32)
        dtype = _widened(w.dtype) if update else w.dtype
        self.new = self.old.new_empty_strided(w.shape, w.stride(), dtype=dtype).copy_(self.old)

    def check(self) -> None:
        """Find what changed. A value that is not finite would take all that share its scale with it."""
        before = self.old.to(self.new.dtype)
        self.changed = (self.new != before) & ~(self.new.isnan() & before.isnan())
        self.new = torch.where(self.changed, self.new.float(), self.old, out=self.old)
        if not self.w.is_meta:
            _check_finite(self.new.isfinite() | ~self.changed)

    def commit(self) -> None:
        w = self.w
        if w.is_meta or not self.changed.any():
            return
        tensors = w.qdata, w.scale, self.new, self.changed
        qdata, scale, values, changed = (tensor.t() if w.transposed else tensor for tensor in tensors)
        if w.up is not None:
            values = values - w.adapter_term()
        rounding.store_(qdata, scale, w.qlayout.rotation, values, changed, self.update)
        _mark_changed(w)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _check_finite(finite: Tensor) -> None:
    if not finite.all():
        raise ValueError("a QuantizedTensor cannot take NaN or Inf in an edit; it was left as it was")


def _mark_changed(w: QuantizedTensor) -> None:
    """Backward passes that saved the codes must notice."""
    torch.autograd.graph.increment_version(w.inner())


def _owner(view: Any) -> QuantizedTensor:
    """The tensor that holds every code whose scale a write to `view` may change."""
    w = view.source if isinstance(view, DequantizedView) else view
    if is_fake(w.qdata):
        raise NotImplementedError("a QuantizedTensor cannot be edited in place inside compiled code")
    if w._partial and w._whole is None:
        raise RuntimeError(
            "this QuantizedTensor was cut from a larger one and may share its scales; edit a clone() of it"
        )
    return w if w._whole is None else w._whole


@implements("write")
def write(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.set_:
        raise NotImplementedError(
            f"{op} cannot reshape a QuantizedTensor in place; use the op that makes a view"
        )
    name = op.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
    return _edit(op, args, kwargs, name in _UPDATES)


def _edit(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], update: bool) -> Any:
    outputs = written(op, args, kwargs)
    targets = [tensor for tensor in outputs if isinstance(tensor, StandIn)]
    edits: dict[int, _Edit] = {}
    floats = {id(tensor): tensor for tensor in outputs}
    for target in targets:
        owner = _owner(target)
        edit = edits[id(owner.qdata)] = edits.get(id(owner.qdata)) or _Edit(owner, update)
        floats[id(target)] = window(edit.new, owner, target)

    def operand(tensor: Tensor) -> Tensor:
        if id(tensor) in floats:
            return floats[id(tensor)]
        dtype = _widened(tensor.dtype) if update and tensor.dtype == targets[0].dtype else tensor.dtype
        if isinstance(tensor, QuantizedTensor):
            return tensor.dequantize(dtype)
        return (tensor.dequantize() if isinstance(tensor, StandIn) else tensor).to(dtype)

    args, kwargs = tree_map_only(Tensor, operand, (args, kwargs))
    result = op(*args, **kwargs)
    for target in targets:
        if (shape := floats[id(target)].shape) != target.shape:
            raise RuntimeError(f"{op} cannot resize a QuantizedTensor from {target.shape} to {shape}")
    for edit in edits.values():
        edit.check()
    for edit in edits.values():
        edit.commit()
    originals = {id(floats[id(target)]): target for target in targets}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


@implements(aten.copy_.default)
def copy_(w: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """Replace all of `w`: with the source's own codes if they fit, else rounding to nearest."""
    if not isinstance(w, QuantizedTensor) or w._partial or w.dim() == 0:
        return NotImplemented
    if not _same_format(w, source):
        if getattr(source, "up", None) is not None:  # rounding to nearest would erase the adapter
            return _edit(aten.copy_.default, (w, source), {}, update=True)
        source = _quantized_like(_owner(w), source)
        if not _same_format(w, source):
            return NotImplemented
    assert isinstance(source, QuantizedTensor)
    for mine, theirs in zip(w.inner(), source.inner(), strict=False):
        mine.copy_(theirs.reshape(mine.shape), non_blocking)
    if w.up is not None and source.up is None:
        w.up.zero_()
    _mark_changed(w)
    return w


def _same_format(w: QuantizedTensor, other: Tensor) -> bool:
    if not isinstance(other, QuantizedTensor) or (w.shape, w.transposed) != (other.shape, other.transposed):
        return False
    if w.qlayout != replace(other.qlayout, activations=w.qlayout.activations):
        return False
    shapes = [[t.shape if t.numel() != 1 else () for t in tensor.inner()] for tensor in (w, other)]
    return shapes[0][: len(shapes[1])] == shapes[1]


def _quantized_like(w: QuantizedTensor, source: Tensor) -> Tensor:
    values = source.dequantize() if isinstance(source, StandIn) else source
    values = values.to(w.device, values.dtype if values.is_floating_point() else w.dtype).expand(w.shape)
    result = QuantizedTensor.from_float(values.t() if w.transposed else values, w.qlayout)
    if not w.is_meta:
        _check_finite(result.scale.isfinite())
    return result.t() if w.transposed else result
