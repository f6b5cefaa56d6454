"""What follows the q and k projections. Only the compiler pass calls this op.

In an INT8 FLUX step on an H200, Inductor's own kernels for it take 0.65 ms, and this 0.21.
"""

from functools import partial

from torch import Tensor

from qtensor.backends import replay, selection
from qtensor.backends.operands import Backend, Heads
from qtensor.ops.library import define


def _empty_output(
    xs: list[Tensor], weights: list[Tensor], eps: float, cos: Tensor, sin: Tensor
) -> list[Tensor]:
    B, _, H, D = xs[0].shape
    if D < 2 or D & (D - 1) or any((x.shape[0], *x.shape[2:]) != (B, H, D) for x in xs):
        raise ValueError(f"expected (B, T, H, D) with D a power of 2, got {[tuple(x.shape) for x in xs]}")
    return [replay.empty((B, sum(x.shape[1] for x in xs), H, D), xs[0].dtype, xs[0].device)]


def _run(heads: Heads, start: int, out: Tensor, backend: Backend) -> None:
    backend.rotary(heads, start, out)


def _rotary(xs: list[Tensor], weights: list[Tensor], eps: float, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Normalize the heads of each of `xs`, join their tokens, and turn each pair of columns by its angle."""
    (out,) = _empty_output(xs, weights, eps, cos, sin)
    B, T, _, D = out.shape
    start = 0
    for x, weight in zip(xs, weights, strict=True):
        heads = Heads(x, weight.expand(D), eps, cos.expand(B, T, 1, D), sin.expand(B, T, 1, D))
        if x.numel():
            selection.run(out.device, partial(_run, heads, start, out))
        start += x.shape[1]
    return [out]


rotary = define(
    "rotary(Tensor[] xs, Tensor[] weights, float eps, Tensor cos, Tensor sin) -> Tensor[]",
    replay.replayed(_rotary),
    _empty_output,
)
