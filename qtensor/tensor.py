"""`QuantizedTensor`: INT8 codes and scales that stand for a float tensor."""

import zlib
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qtensor import ops
from qtensor.dispatch import StandIn
from qtensor.layouts import BlockWiseINT8, ConvRot, Layout, TensorWiseINT8
from qtensor.sharding import ShardingHooks

# The compiler's disk cache does not see subclass code, so this goes into every tensor's metadata.
SOURCE_HASH = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


class Adapter(NamedTuple):
    """A low-rank term beside the codes: `up` (N, r) times int8 `down` (r, K), rotated like the weight."""

    down: Tensor
    down_scale: Tensor
    up: Tensor


class QuantizedTensor(StandIn, ShardingHooks):
    """An operation on it means what the same operation on `dequantize()` means, or raises.

    The layout applies along the last axis. If `transposed`, the tensor is the transpose of such a matrix,
    and so are `qdata` and `scale`; an adapter stays as it is.
    """

    qdata: Tensor
    scale: Tensor
    qlayout: Layout
    transposed: bool
    down: Tensor | None
    down_scale: Tensor | None
    up: Tensor | None
    # The compiler cannot read `qlayout` from a view made in compiled code, but it can read plain values.
    input_settings: tuple[int, str]
    _is_linear_weight: bool
    # A view that shares scales or an adapter with other codes is partial, and is edited through the whole.
    _partial: bool
    _whole: "QuantizedTensor | None"

    @staticmethod
    def __new__(
        cls: Any,
        qdata: Tensor,
        /,
        scale: Any = None,
        layout: Any = None,
        dtype: Any = None,
        transposed: bool = False,
        adapter: Adapter | None = None,
        **parameter: Any,
    ) -> "QuantizedTensor":
        if "requires_grad" in parameter:  # accelerate makes a parameter by calling the class of the old one
            return nn.Parameter(qdata, parameter["requires_grad"])  # type: ignore[return-value]
        if parameter or dtype is None:
            raise TypeError("make a QuantizedTensor with its from_float or from_qdata")
        self = Tensor._make_wrapper_subclass(
            cls, qdata.shape, qdata.stride(), qdata.storage_offset(), dtype=dtype, device=qdata.device
        )
        self.qdata, self.scale, self.qlayout, self.transposed = qdata, scale, layout, transposed
        self.down, self.down_scale, self.up = adapter or (None, None, None)
        self.input_settings = layout.rotation, layout.activations
        self._is_linear_weight = qdata.dim() == 2 and not transposed and bool(layout.multiplies(qdata, scale))
        self._partial, self._whole, self._source_hash = False, None, SOURCE_HASH
        return self

    @classmethod
    def from_float(cls, w: Tensor, layout: Layout = ConvRot()) -> "QuantizedTensor":
        """Quantize `w` (..., K), rounding to nearest."""
        _check_layout(layout)
        if not w.is_floating_point() or w.dim() == 0:
            raise TypeError(f"expected a float tensor with at least one axis, got {w.dtype} {tuple(w.shape)}")
        layout = layout.resolve(w.shape[-1])
        w = w.dequantize() if isinstance(w, StandIn) else w
        return cls(*layout.quantize(w), layout, w.dtype)

    @classmethod
    def from_qdata(
        cls,
        qdata: Tensor,
        scale: Tensor,
        layout: Layout = TensorWiseINT8(),
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedTensor":
        """Wrap existing codes, without a copy. The scales broadcast against them as in eager PyTorch."""
        _check_layout(layout)
        if qdata.dtype != torch.int8 or not dtype.is_floating_point:
            raise TypeError(f"expected int8 codes and a float dtype, got {qdata.dtype} and {dtype}")
        scale = torch.as_tensor(scale, dtype=torch.float32, device=qdata.device).detach()
        layout = layout.resolve(qdata.shape[-1] if qdata.dim() else 1)
        shape = layout.shape(qdata, scale)
        if isinstance(layout, TensorWiseINT8) and scale.numel() > 1:
            layout = TensorWiseINT8(per_channel=True, activations=layout.activations)
        if shape != qdata.shape or 0 in qdata.stride():
            qdata = qdata.expand(shape).contiguous()
        # The parts of a fused weight come with the same single scale, which an edit to one would change.
        return cls(qdata, scale.clone() if scale.numel() == 1 else scale, layout, dtype)

    @property
    def adapter(self) -> Adapter | None:
        if self.down is None or self.down_scale is None or self.up is None:
            return None
        return Adapter(self.down, self.down_scale, self.up)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes really stored."""
        return sum(tensor.nbytes for tensor in self.inner_tensors())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float tensor that this stands for."""
        dtype = dtype or self.dtype
        qdata, scale = (self.qdata.t(), self.scale.t()) if self.transposed else (self.qdata, self.scale)
        if self.up is None:
            w = self.qlayout.dequantize(qdata, scale, dtype)
        else:
            w = (self.qlayout.dequantize(qdata, scale, torch.float32) + self.adapter_term()).to(dtype)
        if self.transposed:
            return w.t().contiguous() if self.qdata.is_contiguous() else w.t()
        return w

    def adapter_term(self) -> Tensor:
        """What the adapter adds to the codes, in fp32 and not transposed."""
        assert self.down is not None and self.down_scale is not None and self.up is not None
        down = ops.dequantize(self.down, self.down_scale, torch.float32, self.qlayout.rotation)
        # `out` keeps autocast from narrowing the product.
        rows = self.up.float().reshape(-1, len(down))
        return torch.mm(rows, down, out=down.new_empty(0)).view(*self.up.shape[:-1], down.shape[1])

    def with_inner(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """A tensor like this one, made of `change` of each inner tensor."""
        adapter = self.adapter and Adapter._make(map(change, self.adapter))
        inner = change(self.qdata), change(self.scale)
        return QuantizedTensor(*inner, self.qlayout, self.dtype, self.transposed, adapter)

    def inner_tensors(self) -> list[Tensor]:
        """The plain tensors that this is made of."""
        return [self.qdata, self.scale, *(self.adapter or ())]

    def is_linear_weight(self) -> bool:
        """Whether the GEMM takes this as the (N, K) weight of a linear layer."""
        return self._is_linear_weight

    def operands(self, bias: Tensor | None = None) -> ops.Weight:
        """The plain tensors that the linear ops take."""
        if not self.is_linear_weight():
            raise ValueError(f"expected a weight (N, K) that is quantized along K, got {self!r}")
        return ops.Weight(self.qdata, self.scale, bias, self.down, self.down_scale, self.up)

    def linear_input_act(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """`Layout.linear_input_act` with this weight."""
        return Layout.linear_input_act(self, x, *args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        notes = (", transposed" if self.transposed else "") + (", with an adapter" if self.adapter else "")
        return f"QuantizedTensor({tuple(self.shape)}, {self.dtype}, {self.device}, {self.qlayout}{notes})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = ["qdata", "scale"] if self.up is None else ["qdata", "scale", *Adapter._fields]
        with torch._C.DisableTorchFunctionSubclass():  # a compiled graph calls this thrice for each weight
            return names, (self.qlayout, self.dtype, self.transposed, self._partial, SOURCE_HASH)

    def _stable_hash_for_caching(self) -> str:
        described = [
            (t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in self.inner_tensors()
        ]
        return repr((self.__tensor_flatten__()[1], self.requires_grad, described))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], outer_size: Any, outer_stride: Any
    ) -> "QuantizedTensor":
        adapter = Adapter._make(inner[name] for name in Adapter._fields) if "up" in inner else None
        layout, dtype, transposed, partial, _ = context
        w = QuantizedTensor(inner["qdata"], inner["scale"], layout, dtype, transposed, adapter)
        w._partial = partial
        return w

    def __reduce_ex__(self, protocol: Any) -> Any:
        w = self.with_inner(Tensor.clone) if self._partial else self
        extras = {name: value for name, value in vars(self).items() if name not in FIELDS}
        return _rebuild, (w.inner_tensors(), w.qlayout, w.dtype, w.transposed, self.requires_grad, extras)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        return _rebuild(*deepcopy(self.__reduce_ex__(None)[1], memo))


FIELDS = (*QuantizedTensor.__annotations__, "_source_hash")


def _rebuild(
    inner: list[Tensor],
    layout: Layout,
    dtype: torch.dtype,
    transposed: bool,
    requires_grad: bool,
    extras: dict[str, Any],
) -> QuantizedTensor:
    qdata, scale, *adapter = inner
    w = QuantizedTensor(qdata, scale, layout, dtype, transposed, Adapter._make(adapter) if adapter else None)
    vars(w).update(extras)
    return w.requires_grad_(requires_grad)  # type: ignore[return-value]


torch.serialization.add_safe_globals([_rebuild, BlockWiseINT8, ConvRot, TensorWiseINT8])


def _check_layout(layout: Layout) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"expected a layout such as ConvRot() or TensorWiseINT8(), got {layout!r}")
