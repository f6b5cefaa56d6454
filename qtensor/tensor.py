"""`QuantizedTensor`: INT8 codes and scales that stand for a float tensor."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtensor import ops
from qtensor.dispatch import FUNCTION_HANDLERS, dispatch
from qtensor.layouts import ConvRot, Layout, TensorWiseINT8

# The compiler's disk cache does not see subclass code, so this goes into every tensor's metadata.
SOURCE_HASH = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


class Adapter(NamedTuple):
    """A low-rank term beside the codes: `up` (N, r) times int8 `down` (r, K), rotated like the weight."""

    down: Tensor
    down_scale: Tensor
    up: Tensor


class QuantizedTensor(Tensor):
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

    @staticmethod
    def __new__(
        cls: Any,
        qdata: Tensor,
        scale: Tensor,
        layout: Layout,
        dtype: torch.dtype,
        transposed: bool = False,
        adapter: Adapter | None = None,
    ) -> "QuantizedTensor":
        self = Tensor._make_wrapper_subclass(
            cls, qdata.shape, strides=qdata.stride(), dtype=dtype, device=qdata.device
        )
        self.qdata, self.scale, self.qlayout, self.transposed = qdata, scale, layout, transposed
        self.down, self.down_scale, self.up = adapter or (None, None, None)
        self._source_hash = SOURCE_HASH
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def from_float(cls, w: Tensor, layout: Layout = ConvRot()) -> "QuantizedTensor":
        """Quantize `w` (..., K), rounding to nearest."""
        _check_layout(layout)
        if not w.is_floating_point() or w.dim() == 0:
            raise TypeError(f"expected a float tensor with at least one axis, got {w.dtype} {tuple(w.shape)}")
        layout = layout.resolve(w.shape[-1])
        w = w.dequantize() if isinstance(w, QuantizedTensor) else w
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
        return cls(qdata if shape == qdata.shape else qdata.expand(shape).contiguous(), scale, layout, dtype)

    @property
    def adapter(self) -> Adapter | None:
        if self.down is None or self.down_scale is None or self.up is None:
            return None
        return Adapter(self.down, self.down_scale, self.up)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes really stored."""
        return sum(getattr(self, name).nbytes for name in self.__tensor_flatten__()[0])

    def dequantize(self) -> Tensor:
        """The float tensor that this stands for."""
        qdata, scale = (self.qdata.t(), self.scale.t()) if self.transposed else (self.qdata, self.scale)
        if adapter := self.adapter:
            down = ops.dequantize(adapter.down, adapter.down_scale, torch.float32, self.qlayout.rotation)
            w = (
                self.qlayout.dequantize(qdata, scale, torch.float32)
                .addmm_(adapter.up.float(), down)
                .to(self.dtype)
            )
        else:
            w = self.qlayout.dequantize(qdata, scale, self.dtype)
        return w.t() if self.transposed else w

    def is_linear_weight(self) -> bool:
        """Whether the GEMM takes this as the (N, K) weight of a linear layer."""
        return (
            self.qdata.dim() == 2 and not self.transposed and self.qlayout.multiplies(self.qdata, self.scale)
        )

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
        return names, (self.qlayout, self.dtype, self.transposed, SOURCE_HASH)

    def _stable_hash_for_caching(self) -> str:
        names, context = self.__tensor_flatten__()
        parts = [getattr(self, name) for name in names]
        described = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in parts]
        return repr((context, self.requires_grad, described))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], outer_size: Any, outer_stride: Any
    ) -> "QuantizedTensor":
        adapter = Adapter._make(inner[name] for name in Adapter._fields) if "up" in inner else None
        layout, dtype, transposed, _ = context
        return QuantizedTensor(inner["qdata"], inner["scale"], layout, dtype, transposed, adapter)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in FUNCTION_HANDLERS:
                result = FUNCTION_HANDLERS[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(cls, func, args, kwargs or {})


def _check_layout(layout: Layout) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"expected a layout such as ConvRot() or TensorWiseINT8(), got {layout!r}")
