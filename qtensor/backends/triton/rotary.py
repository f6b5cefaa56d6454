"""The norm and rotary embedding of q or k: a helper that attention's quantizer of q shares, and a kernel.

An operand is (pointer, *strides) for (batch, tokens, channels, heads). It has no stride of heads where they
share it, and is then loaded once for all of them.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qtensor.backends.plan import Plan
from qtensor.backends.reference.rotary import Heads, Segment
from qtensor.backends.triton.launch import Launch, strided

BLOCK_H = tl.constexpr(8)


@triton.jit
def load_rows(operand: tl.tuple, at: tl.tuple, cols: tl.tensor) -> tl.tensor:
    """In fp32. `at` is (batch item, token, head), each a scalar or a column, and all within the operand."""
    ptr = operand[0] + at[0] * operand[1] + at[1] * operand[2]
    # A shared operand is spread over the rows too, or it would reach them through shared memory.
    ptr += at[2] * (operand[4] if len(operand) == 5 else 0)
    return tl.load(ptr + cols[None, :].to(tl.int64) * operand[3]).to(tl.float32)


@triton.jit
def _unzip(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _load_compact(table: tl.tuple, at: tl.tuple, D: tl.constexpr) -> tl.tensor:
    """An entry for each pair. Reading each run twice, as wide as a head, gives it to its channels' thread."""
    RUN: tl.constexpr = min(4, D // 2)
    twice = load_rows(table, at, tl.arange(0, D) // (2 * RUN) * RUN + tl.arange(0, D) % RUN)
    once, _ = twice.reshape((twice.shape[0], D // (2 * RUN), 2, RUN)).permute((0, 1, 3, 2)).split()
    return once.reshape((twice.shape[0], D // 2))


@triton.jit
def _turn(x: tl.tensor, cos: tl.tuple, sin: tl.tuple, at: tl.tuple, ROTATION: tl.constexpr) -> tl.tensor:
    """Tables are read in runs of columns, and are taken apart in registers."""
    D: tl.constexpr = x.shape[1]
    cols = tl.arange(0, D)
    if ROTATION == "halves" or ROTATION == "compact_halves":
        others = tl.flip(x.reshape((x.shape[0], 2, D // 2)), 1).reshape(x.shape)
        others = tl.where(cols[None, :] < D // 2, -others, others)
        if ROTATION == "compact_halves":
            cols %= D // 2
        return x * load_rows(cos, at, cols) + others * load_rows(sin, at, cols)
    else:
        real, imaginary = _unzip(x)
        if ROTATION == "pairs":
            return x * load_rows(cos, at, cols) + tl.interleave(-imaginary, real) * load_rows(sin, at, cols)
        elif ROTATION == "matrix":
            a, b = _unzip(load_rows(cos, at, cols // 2 * 4 + cols % 2))
            c, d = _unzip(load_rows(cos, at, cols // 2 * 4 + cols % 2 + 2))
            return tl.interleave(a * real + b * imaginary, c * real + d * imaginary)
        else:
            if ROTATION == "complex":
                c, s = _unzip(load_rows(cos, at, cols))
            else:
                c, s = _load_compact(cos, at, D), _load_compact(sin, at, D)
            return tl.interleave(real * c - imaginary * s, imaginary * c + real * s)


@triton.jit
def make_heads(
    x: tl.tensor,
    segment: tl.tuple,
    at: tl.tuple,
    squares: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    ROTATION: tl.constexpr,
) -> tl.tensor:
    """Normalize and turn the rows `x` of a `Segment`. A norm across heads needs each token's mean square."""
    if NORM == "per_head":
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / x.shape[1] + eps)
    if NORM == "across_heads":
        x *= tl.rsqrt(squares + eps)
    if segment[1] is not None:
        x *= load_rows(segment[1], (0, 0, at[2]), tl.arange(0, x.shape[1]))
    if segment[2] is not None:
        x = _turn(x, segment[2], segment[3], at, ROTATION)
    return x


@triton.jit
def _load_token(x: tl.tuple, T: tl.tensor, H: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    """The program's token, in tiles of BLOCK_H heads: (the tiles, where each is, the mean square).

    The last head is repeated to fill the last tile.
    """
    b, t = (tl.program_id(0) // T).to(tl.int64), (tl.program_id(0) % T).to(tl.int64)
    tiles, places, squares = (), (), tl.zeros((BLOCK_H, D), tl.float32)
    for first in tl.static_range(0, H, BLOCK_H):
        heads = first + tl.arange(0, BLOCK_H)[:, None]
        at = b, t, (heads if first + BLOCK_H <= H else tl.minimum(heads, H - 1)).to(tl.int64)
        tile = load_rows(x, at, tl.arange(0, D))
        squares += tl.where(heads < H, tile * tile, 0.0)
        tiles += (tile,)
        places += (at,)
    return tiles, places, tl.sum(squares) / (H * D)


@triton.jit(do_not_specialize=["T"])
def rotary_kernel(
    segment: tl.tuple,
    out: tl.tuple,
    T: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    NORM: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    """A program takes one token. It stores last, so that the compiler merges its loads of shared operands."""
    tiles, places, squares = _load_token(segment[0], T, H, D)
    results = ()
    for i in tl.static_range(len(tiles)):
        results += (make_heads(tiles[i], segment, places[i], squares, eps, NORM, ROTATION),)
    for i in tl.static_range(len(tiles)):
        heads = i * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        ptr = out[0] + places[i][0] * out[1] + places[i][1] * out[2] + heads.to(tl.int64) * out[3]
        tl.store(ptr + tl.arange(0, D)[None, :], results[i], mask=heads < H)


def operands(segment: Segment) -> tuple[Any, ...]:
    """A segment as a kernel's argument."""
    x, weight, *tables = segment
    tensors = map(strided, (x, None if weight is None else weight[None, None], *tables))
    return tuple(t and (*t[:3], t[4], t[3])[: 5 if t[3] else 4] for t in tensors)


def _launch(x: Tensor, **args: Any) -> Launch:
    """A thread holds up to 48 values, as with FLUX's 24 heads."""
    B, T, H, D = x.shape
    warps = min(max(triton.next_power_of_2(triton.cdiv(H * D, 48 * 32)), 2), 8)
    return Launch.named(
        rotary_kernel, B * T, {"num_warps": warps, "enable_fp_fusion": True}, T=T, H=H, D=D, **args
    )


def works(plan: Plan, heads: Heads, out: Tensor) -> list[Launch]:
    style = {"eps": float(heads.eps), "NORM": heads.norm, "ROTATION": heads.rotation}
    return [
        _launch(part.x, segment=operands(part), out=strided(out[:, tokens]), **style)
        for part, tokens in heads.places()
    ]
