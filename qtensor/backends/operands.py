"""What a backend is given. Shapes are already checked and broadcast, and nothing is empty.

Per-token operands are (B, T, columns) views with any strides, so a value per channel, per batch item
or per token is only a stride of zero. M is B · T.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

ACTIVATION_MODES = ("row", "block", "two_pass", "float")
BLOCK = 128  # columns that share a scale in "block" mode
MIN_SCALE = 2.0**-126  # the least normal fp32, so that its reciprocal is finite
EXACT_SPAN = 2**16  # this many products of two codes cannot wrap an int32
NORMS = ("rms_norm", "layer_norm")
GATED = ("swiglu", "geglu", "situ")


class Part(NamedTuple):
    """A run of input columns: `act(x)`, or `act(x, y)` for the two halves of a gated activation."""

    act: str
    x: Tensor
    y: Tensor | None = None


class Prologue(NamedTuple):
    """`cat(parts) · weight · (1 + scale) + shift`, in fp32."""

    parts: tuple[Part, ...]
    eps: float = 0.0
    weight: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None


class Codes(NamedTuple):
    """A rotated, quantized input: contiguous `qdata` (M, planes, K) and `scale` (M, planes, blocks).

    The planes add up to the input; only "two_pass" has a second. In "float" mode the codes are unrounded,
    and have no scale (0 blocks) unless they are fp16, whose range needs one.
    """

    qdata: Tensor
    scale: Tensor


class Product(NamedTuple):
    """`out = input · (qdata · scale)ᵀ + hidden · upᵀ + bias`, with `scale` (N, blocks) and `out` (M, N)."""

    qdata: Tensor
    scale: Tensor
    out: Tensor
    bias: Tensor | None = None
    hidden: Tensor | None = None
    up: Tensor | None = None


class Epilogue(NamedTuple):
    """`residual + scale · product`, rounded once."""

    residual: Tensor | None = None
    scale: Tensor | None = None


class Heads(NamedTuple):
    """`x` (B, T, H, D) and its norm's weight (D,). `cos` and `sin` (B, tokens, 1, D) span the output."""

    x: Tensor
    weight: Tensor
    eps: float
    cos: Tensor
    sin: Tensor


class BackendError(RuntimeError):
    """The backend cannot run on this device. Raised before it has written any output."""


class Backend(Protocol):
    """The kernels for one device. They write into tensors that the caller allocated."""

    name: str

    @property
    def detail(self) -> str:
        """What it runs on this device, for `status()`."""

    def chunk_rows(self, M: int, row_bytes: int) -> int:
        """How many of M rows to take at a time, if each needs `row_bytes` of scratch."""

    def quantize(self, prologue: Prologue, group_size: int, codes: Codes) -> None: ...

    def gemm(self, codes: Codes, products: list[Product], epilogue: Epilogue) -> None: ...

    def dequantize(self, qdata: Tensor, scale: Tensor, group_size: int, out: Tensor) -> None:
        """`out = rotate(qdata · scale)`; `qdata` and `out` are (N, K), and `scale` is (N, 1) or (N, K)."""

    def rotary(self, heads: Heads, start: int, out: Tensor) -> None:
        """Write the normalized, turned heads into contiguous `out`, from token `start` on."""
