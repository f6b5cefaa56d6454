"""The quantizers of k and v. Each reads its input once, since there is a scale for each tile of keys.

A launch takes `count` heads, numbered over the whole batch from `first`, and a head's `slot` is its place
among them. Masked keys are left out, and the others move up. `operands.Quantized` describes the results.
"""

import triton
import triton.language as tl

from qtensor.backends.reference import attention as reference
from qtensor.backends.triton.attention.loading import load_keys
from qtensor.backends.triton.epilogue import FOLLOWER, LEADER, begin, end
from qtensor.backends.triton.quantizer import ROUNDER

MIN_PEAK, SIGNS = tl.constexpr(reference.MIN_PEAK), tl.constexpr(reference.SIGNS)
INF = tl.constexpr(float("inf"))


@triton.jit
def to_int8(x: tl.tensor, OFFSET: tl.constexpr = 0) -> tl.tensor:
    return (x + (ROUNDER + OFFSET)).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _peak(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest magnitude. Comparing bits keeps a NaN, which then reaches the output through the scale."""
    bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS)
    return tl.maximum(bits.to(tl.float32, bitcast=True), MIN_PEAK, tl.PropagateNan.ALL)


@triton.jit
def rotated_peak(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The rotation spreads a NaN over its whole row, so the quicker maximum of floats keeps it."""
    return _peak(tl.max(tl.abs(x), 1, keep_dims=True), AXIS)


@triton.jit
def rotation_for(x: tl.tuple, D: tl.constexpr) -> tl.tensor:
    return make_rotation(D).to(x[0][0].dtype.element_ty)


@triton.jit
def _store(ptr: tl.tensor, block: tl.tensor, rows: tl.tensor, x: tl.tensor) -> None:
    offsets = rows[:, None] * x.shape[1] + tl.arange(0, x.shape[1])[None, :]
    tl.store(ptr + block.to(tl.int64) * x.numel + offsets, x)


@triton.jit
def _hadamard(N: tl.constexpr) -> tl.tensor:
    bits = tl.arange(0, N)[:, None] & tl.arange(0, N)[None, :]
    return 1.0 - 2.0 * (0x6996 >> bits & 1)  # the constant lists the parities of 0 to 15


@triton.jit
def make_rotation(D: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = 64 if D <= 64 else 128
    rows = tl.arange(0, WIDTH)[:, None]
    matrix = _hadamard(WIDTH // 8)[:, None, :, None] * _hadamard(8)[None, :, None, :]
    return matrix.reshape((WIDTH, WIDTH)) * (1.0 - 2.0 * (rows * rows * rows * SIGNS >> 13 & 1))


@triton.jit
def _interleave(i: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The column of a product that must hold item `i` for each thread to end up with RUN adjacent items.

    Tensor cores deal a row's columns to four threads, two at a time.
    """
    return i // (4 * RUN) * (4 * RUN) + i % RUN // 2 * 8 + i // RUN % 4 * 2 + i % 2


@triton.jit
def deinterleave(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Put such a product's columns back in order. On NVIDIA cards no value changes its thread."""
    runs = x.reshape((x.shape[0], x.shape[1] // (4 * RUN), RUN // 2, 4, 2))
    return runs.permute((0, 1, 3, 2, 4)).reshape(x.shape)


@triton.jit
def _keys(
    kept_ptr: tl.tensor, lengths_ptr: tl.tensor, slot: tl.tensor, places: tl.tensor, S: tl.tensor
) -> tl.tuple:
    """The keys at some places among those kept, whether there are any, and their bias in octaves."""
    if kept_ptr is None:
        return places, places < S, tl.where(places < S, 0.0, -INF)
    else:
        valid = places < tl.load(lengths_ptr + 2 * slot)
        kept_ptr += 2 * slot * S + places
        bias = tl.load(kept_ptr + S, mask=valid).to(tl.float32, bitcast=True)
        return tl.load(kept_ptr, mask=valid), valid, tl.where(valid, bias, -INF)


@triton.jit(do_not_specialize=["first", "count", "heads", "S"])
def key_kernel(
    k: tl.tuple,
    kept_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    k_mean_ptr: tl.tensor,
    k_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    S: tl.tensor,
    D: tl.constexpr,
    KEYS: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Persistent, so that the rotation is made once. RUN weights share a register in the second product."""
    if PDL:
        begin(LEADER)
    rotation, rows = rotation_for(k, D), _interleave(tl.arange(0, KEYS), RUN)
    for item in range(tl.program_id(0), count * tl.cdiv(S, KEYS), tl.num_programs(0)):
        slot, tile = item % count, item // count
        keys, valid, bias = _keys(kept_ptr, lengths_ptr, slot, tile * KEYS + tl.arange(0, KEYS), S)
        x = tl.dot(load_keys(k, first + slot, heads, keys, valid, D), rotation)
        mean = tl.load(k_mean_ptr + slot * x.shape[1] + tl.arange(0, x.shape[1]))
        x = tl.fma(tl.where(valid, -1.0, 0.0)[:, None], mean[None, :], x)
        scale = rotated_peak(x, None) / 127
        tile += slot * tl.cdiv(S, KEYS)
        _store(k_ptr, tile, rows, to_int8(x * (1 / scale)))
        tl.store(k_scale_ptr + tile, scale)
        tl.store(bias_ptr + tile * KEYS + rows, bias)


@triton.jit(do_not_specialize=["first", "count", "heads", "S"])
def value_kernel(
    v: tl.tuple,
    kept_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    v_mean_ptr: tl.tensor,
    v_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    S: tl.tensor,
    D: tl.constexpr,
    KEYS: tl.constexpr,
    LIMIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one tile. With a mean, it centres and scales each channel."""
    if PDL:
        begin(FOLLOWER)
    slot, tile = tl.program_id(0) % count, tl.program_id(0) // count
    keys, valid, _ = _keys(kept_ptr, lengths_ptr, slot, tile * KEYS + tl.arange(0, KEYS), S)
    x = load_keys(v, first + slot, heads, keys, valid, D).to(tl.float32)
    tile += slot * tl.cdiv(S, KEYS)
    WIDTH: tl.constexpr = x.shape[1]
    rows = _interleave(tl.arange(0, WIDTH), 8)
    if v_mean_ptr is None:
        scale = _peak(x, None) / LIMIT
        tl.store(v_scale_ptr + tile, scale)
        x *= 1 / scale
    else:
        mean = tl.load(v_mean_ptr + slot * WIDTH + tl.arange(0, WIDTH))
        x = tl.where(valid[:, None], x - mean[None, :], 0.0)
        scale = _peak(x, 0) / LIMIT
        x *= (1 / scale)[None, :]
        pairs = v_scale_ptr + 2 * (tile * WIDTH + rows)
        tl.store(pairs, scale)
        if v_ptr.dtype.element_ty == tl.int8:
            x = to_int8(x)
            # The portable kernel's products have weights less 128, and start from ROUNDER. This undoes both.
            tl.store(pairs + 1, (128 * tl.sum(x.to(tl.int32), 0) - ROUNDER) * scale)
    _store(v_ptr, tile, rows, tl.trans(x.to(v_ptr.dtype.element_ty)))
    if PDL:
        end()
