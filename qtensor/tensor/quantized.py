"""`QuantizedTensor`: a logical shape, and the stored parts that stand for a float tensor of that shape."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor, nn

from qtensor import functional, ops
from qtensor.compat.garbage import collect_after_compiling
from qtensor.layouts import ConvRot, Layout, TensorWiseINT8
from qtensor.layouts.base import Parts, check_layout
from qtensor.tensor.adapter import Adapter
from qtensor.tensor.dispatch import StandIn, implements
from qtensor.tensor.spec import Spec, attributes_of, logical_strides, swap, swap_sizes

# Called whenever a weight is made, is unpickled or becomes a parameter; never by a product or compiled code.
entry_hooks: list[Callable[[], None]] = []


class QuantizedTensor(StandIn):
    """An operation on it means what the same operation on `dequantize()` means, or raises.

    Each tensor of its layout and of its adapter is an attribute. The layout applies along the last axis. If
    `transposed`, the tensor is the `swap` of such a tensor, and so is each of the layout's parts.
    """

    qdata: Tensor
    scale: Tensor
    down: Any = None
    down_scale: Any = None
    up: Any = None
    _whole: "QuantizedTensor | None" = None  # what a partial view is edited through
    _is_linear_weight: bool
    _adapter_multiplies: bool  # whether it would be one but for an adapter that has its own `linear`
    _geometry: tuple[torch.Size, tuple[int, ...]]
    # These come from `attributes_of`.
    qlayout: Layout
    transposed: bool
    input_settings: tuple[int, str]
    _spec: Spec
    _flattened: tuple[list[str], Spec]
    _direct: bool  # whether the kernels take the inner tensors as they are

    @staticmethod
    def __new__(cls: Any, data: Tensor, /, *args: Any, **parameter: Any) -> Any:
        """accelerate makes a parameter by calling the class of the old one, with its attributes."""
        if args or "requires_grad" not in parameter:
            raise TypeError("make a QuantizedTensor with its from_float, from_qdata or from_parts")
        return nn.Parameter(data, parameter["requires_grad"])

    @classmethod
    def from_float(cls, w: Tensor, layout: Layout = ConvRot()) -> "QuantizedTensor":
        """Quantize `w` (..., K), rounding to nearest."""
        check_layout(layout)
        if not w.is_floating_point() or w.dim() == 0:
            raise TypeError(f"expected a float tensor with at least one axis, got {w.dtype} {tuple(w.shape)}")
        layout = layout.resolve(w.shape[-1])
        w = w.dequantize() if isinstance(w, StandIn) else w.detach()
        _run_entry_hooks()
        return assemble(layout.quantize(w), Spec(layout, w.dtype), w.shape)

    @classmethod
    def from_qdata(
        cls,
        qdata: Tensor,
        scale: Tensor,
        layout: Layout = TensorWiseINT8(),
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedTensor":
        """Wrap existing codes, without a copy. The scales broadcast against them as in eager PyTorch."""
        check_layout(layout)
        if qdata.dtype != torch.int8 or not dtype.is_floating_point:
            raise TypeError(f"expected int8 codes and a float dtype, got {qdata.dtype} and {dtype}")
        scale = torch.as_tensor(scale, dtype=torch.float32, device=qdata.device).detach()
        layout = layout.resolve(qdata.shape[-1] if qdata.dim() else 1)
        shape = layout.shape(qdata, scale)
        if shape != qdata.shape or 0 in qdata.stride():
            qdata = qdata.expand(shape).contiguous()
        # The pieces of a fused weight come with the same single scale, which an edit to one would change.
        scale, layout = (scale, layout.per_row()) if scale.numel() > 1 else (scale.clone(), layout)
        _run_entry_hooks()
        return assemble((qdata, scale), Spec(layout, dtype), shape)

    @classmethod
    def from_parts(cls, parts: Parts, layout: Layout, dtype: Any = torch.float32) -> "QuantizedTensor":
        """Wrap the parts of any layout, without a copy."""
        shape = layout.shape(*parts)
        _run_entry_hooks()
        return assemble(parts, Spec(layout.resolve(shape[-1] if shape else 1), dtype), shape)

    @property
    def parts(self) -> Parts:
        """The layout's tensors, as its methods take them: not transposed."""
        parts = [getattr(self, name) for name in self.qlayout.parts]
        return _transpose(parts) if self.transposed else tuple(parts)

    @property
    def adapter(self) -> Adapter | None:
        kind = self._spec.adapter
        return kind(*(getattr(self, name) for name in kind.names())) if kind else None

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes really stored."""
        return sum(tensor.nbytes for tensor in self.inner_tensors())

    # On torch 2.11 a compiled graph calls these two for every weight, and `__torch_function__` is slow.
    def size(self, dim: Any = None) -> Any:
        return self._geometry[0] if dim is None else self._geometry[0][dim]

    def stride(self, dim: Any = None) -> Any:
        return self._geometry[1] if dim is None else self._geometry[1][dim]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float tensor that this stands for."""
        dtype, layout = dtype or self.dtype, cast(Any, self.qlayout)
        if adapter := self.adapter:
            w = adapter.added_to(layout.dequantize(*self.parts, torch.float32), layout).to(dtype)
        else:
            w = layout.dequantize(*self.parts, dtype).to(dtype)
        if self.transposed:
            return swap(w).clone(memory_format=torch.contiguous_format) if self.is_contiguous() else swap(w)
        return w

    def inner_tensors(self) -> list[Tensor]:
        """The plain tensors that this is made of: the layout's as they are stored, then the adapter's."""
        return [getattr(self, name) for name in self._flattened[0]]

    def with_inner(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """A tensor like this one, made of `change` of each inner tensor."""
        spec = self._spec._replace(partial=False)
        return assemble([*map(change, self.inner_tensors())], spec, self.shape)

    def with_parts(
        self, parts: Parts, shape: Sequence[int], adapter: Adapter | None, **changes: Any
    ) -> "QuantizedTensor":
        """A tensor of `shape` made of these `parts`, with the `Spec` of this one but for `changes`."""
        spec = self._spec._replace(adapter=type(adapter) if adapter else None, partial=False, **changes)
        parts = _transpose(parts) if spec.transposed else parts
        return assemble((*parts, *(adapter.tensors() if adapter else ())), spec, shape)

    def with_adapter(self, adapter: Adapter | None) -> "QuantizedTensor":
        """A new tensor with the same codes, and this adapter in place of any that it has."""
        return self.with_parts(self.parts, self.shape, adapter)

    def with_dtype(self, dtype: torch.dtype) -> "QuantizedTensor":
        """`to(dtype)` without a copy of the codes."""
        return self.with_parts(self.parts, self.shape, self.adapter and self.adapter.cast(dtype), dtype=dtype)

    def with_row_scales(self) -> "QuantizedTensor":
        """The same, with any scale that rows share repeated for each, so that shards can differ in it."""
        if self.transposed or not self.qlayout.rowwise:
            return self
        parts = self.qlayout.expand(self.parts, self.shape[:-1])
        return self.with_parts(parts, self.shape, self.adapter, layout=self.qlayout.per_row())

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor | None":
        """Apply `change`, which leaves the last axis alone, to all that is stored for each row."""
        if self.transposed or not self.qlayout.rowwise:
            return None
        if (adapter := self.adapter) and not (adapter := adapter.rows(change)):
            return None
        parts = self.qlayout.rows(self.parts, self.shape[:-1], change)
        return self.with_parts(parts, (*parts[0].shape[:-1], self.shape[-1]), adapter)

    def mark_partial(self, whole: "QuantizedTensor | None") -> None:
        """Note that this view shares scales or an adapter with `whole`, through which it must be edited."""
        vars(self).update(attributes_of(self._spec._replace(partial=True)), _whole=whole)

    def is_finite(self) -> bool:
        """Whether the parts hold no NaN or Inf."""
        return self.is_meta or self.qlayout.is_finite(self.parts)

    def is_linear_weight(self) -> bool:
        """Whether the kernels take this as the (N, K) weight of a linear layer."""
        return self._is_linear_weight

    def operands(self, bias: Tensor | None = None) -> list[Tensor | None]:
        """For a linear weight, its entries in a linear op's `weights`."""
        if self._direct:
            return [self.qdata, self.scale, bias, self.down, self.down_scale, self.up]
        adapter = self.adapter.operands() if self.adapter else (None, None, None)
        qdata, scale = self.qlayout.operands(*self.parts)
        return ops.Weight(qdata, scale, bias, *adapter).flat()

    def adapted_linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output, from an adapter that has its own `linear`."""
        source = ops.Input([x], "none", None, 0.0, None, None, *self.input_settings, x.dtype)
        qdata, scale = self.qlayout.operands(*self.parts)
        return cast(Adapter, self.adapter).linear(source, ops.Weight(qdata, scale, bias))

    def linear_input_act(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """`Layout.linear_input_act` with this weight."""
        return functional.linear_input_act(self, x, *args, **kwargs)

    def own_attributes(self) -> dict[str, Any]:
        """The attributes that make this tensor what it is. Others are marks that a host has put on it."""
        others = "_is_linear_weight", "_adapter_multiplies", "_geometry", "_whole"
        names = *attributes_of(self._spec), *self._flattened[0], *others
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:  # type: ignore[override]
        notes = (", transposed" if self.transposed else "") + (", with an adapter" if self.adapter else "")
        return f"QuantizedTensor({tuple(self.shape)}, {self.dtype}, {self.device}, {self.qlayout}{notes})"

    def __tensor_flatten__(self) -> tuple[list[str], Spec]:
        return self._flattened  # a compiled graph asks for this on every call, for every weight

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], spec: Spec, size: Any, stride: Any) -> Tensor:
        collect_after_compiling()
        tensors = [inner[name] for name in attributes_of(spec)["_flattened"][0]]
        if not size:  # some hosts pass none
            parts = tensors[: len(spec.layout.parts)]
            shape = spec.layout.shape(*(_transpose(parts) if spec.transposed else parts))
            size = swap_sizes(shape) if spec.transposed else shape
        return assemble(tensors, spec, size)

    def _stable_hash_for_caching(self) -> str:
        inner = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in self.inner_tensors()]
        return repr((self._spec, self._spec.code_version(), self.shape, self.requires_grad, inner))

    def __reduce_ex__(self, protocol: Any) -> Any:
        inner = (self.with_inner(Tensor.clone) if self._spec.partial else self).inner_tensors()
        own, (layout, dtype, transposed, adapter, _) = self.own_attributes(), self._spec
        marks = {name: value for name, value in vars(self).items() if name not in own}
        later = self.shape, adapter, self._spec.code_version()  # torch 2.11 keys its cache by the pickle
        return _rebuild, (inner, layout, dtype, transposed, self.requires_grad, marks, *later)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        return _rebuild(*deepcopy(self.__reduce_ex__(None)[1], memo))


def assemble(inner: Sequence[Tensor], spec: Spec, shape: Sequence[int]) -> QuantizedTensor:
    """The tensor of `shape` that is made of these inner tensors."""
    attributes, codes = attributes_of(spec), inner[0]
    stride, offset = logical_strides(codes, shape, spec.transposed)
    w: Any = Tensor._make_wrapper_subclass(
        QuantizedTensor, shape, stride, offset, dtype=spec.dtype, device=codes.device
    )
    vars(w).update(attributes, _geometry=(torch.Size(shape), tuple(stride)))
    vars(w).update(zip(attributes["_flattened"][0], inner, strict=True))
    matrix = len(shape) == 2 and not spec.transposed
    w._is_linear_weight = matrix and attributes["_fused"] and bool(spec.layout.multiplies(*w.parts))
    w._adapter_multiplies = matrix and attributes["_own_product"] and bool(spec.layout.multiplies(*w.parts))
    return w


@implements(Tensor.requires_grad_)  # which unpickling, `nn.Parameter` and `load_state_dict(assign=True)` call
def _run_entry_hooks(*args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        for hook in entry_hooks:
            hook()
    return NotImplemented


def _transpose(parts: Sequence[Tensor]) -> Parts:
    return tuple(map(swap, parts))


def _rebuild(
    inner: list[Tensor],
    layout: Layout,
    dtype: torch.dtype,
    transposed: bool,
    requires_grad: bool,
    marks: dict[str, Any],
    shape: torch.Size | None = None,
    adapter: type[Adapter] | None = None,
    code_version: str = "",
) -> QuantizedTensor:
    """Pickles name this function, so its name and arguments must stay. The oldest end at `marks`."""
    if shape is None:
        low_rank = next(kind for kind in Adapter.__subclasses__() if kind.__name__ == "LowRank")
        shape, adapter = inner[0].shape, low_rank if len(inner) > 2 else None
    w = assemble(inner, Spec(layout, dtype, transposed, adapter), shape)
    vars(w).update(marks)
    return w.requires_grad_(requires_grad)  # type: ignore[return-value]


_rebuild.__module__ = "qtensor.tensor"
torch.serialization.add_safe_globals([_rebuild])
