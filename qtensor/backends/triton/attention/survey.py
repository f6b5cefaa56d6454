"""The step before the quantizers of k and v: which keys a mask keeps, and the means to subtract.

Padding may hold any value, so it is never read. That also shortens attention's loop over the keys.
"""

import triton
import triton.language as tl

from qtensor.backends.reference import attention as reference
from qtensor.backends.triton.attention.loading import load_keys
from qtensor.backends.triton.attention.quantizer import INF, make_rotation
from qtensor.backends.triton.epilogue import LEADER, begin
from qtensor.backends.triton.quantizer import LOG2E

SAMPLES, MASKED = tl.constexpr(reference.SAMPLES), tl.constexpr(reference.MASKED)
SCAN = tl.constexpr(4096)  # entries of a mask that are read at a time


@triton.jit
def _bias(ptr: tl.tensor, stride: tl.tensor, keys: tl.tensor, S: tl.tensor) -> tl.tensor:
    entries = tl.load(ptr + keys.to(tl.int64) * stride, mask=keys < S)
    if entries.dtype.is_floating():
        return tl.where(keys < S, entries.to(tl.float32), -INF)
    else:
        return tl.where((keys < S) & (entries != 0), 0.0, -INF)


@triton.jit
def _compact(ptr: tl.tensor, stride: tl.tensor, kept_ptr: tl.tensor, S: tl.tensor) -> tl.tuple:
    """List (key, bias) for the keys that a row of the mask keeps. Returns the two `lengths`."""
    largest = 0.0
    if ptr.dtype.element_ty.is_floating():
        largest = -INF
        for start in range(0, S, SCAN):
            largest = tl.maximum(largest, tl.max(_bias(ptr, stride, start + tl.arange(0, SCAN), S)))
        largest = tl.where(largest == -INF, 0.0, largest)
    length, plain = 0, S
    for start in range(0, S, SCAN):
        keys = start + tl.arange(0, SCAN)
        bias = _bias(ptr, stride, keys, S) - largest
        kept = ~(bias <= -MASKED) & (keys < S)
        places = length + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(kept_ptr + places, keys, mask=kept)
        tl.store(kept_ptr + S + places, (bias * LOG2E).to(tl.int32, bitcast=True), mask=kept)
        plain = tl.minimum(plain, tl.min(tl.where(kept & (bias != 0), places, S)))
        length += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()  # other threads read the list next
    return length, tl.minimum(plain, length)


@triton.jit(do_not_specialize=["mask_batch", "mask_head", "first", "heads", "S"])
def survey_kernel(
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    mask_batch: tl.tensor,
    mask_head: tl.tensor,
    kept_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    k_mean_ptr: tl.tensor,
    v_mean_ptr: tl.tensor,
    first: tl.tensor,
    heads: tl.tensor,
    S: tl.tensor,
    D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program finds the keys that a head keeps, and the means of a sample of them. That of k is rotated."""
    if PDL:
        begin(LEADER)
    slot, head = tl.program_id(0), first + tl.program_id(0)
    length, plain = S, S
    if mask is not None:
        row = (head // heads).to(tl.int64) * mask_batch + (head % heads).to(tl.int64) * mask_head
        length, plain = _compact(mask[0] + row, mask[1], kept_ptr + 2 * slot * S, S)
    tl.store(lengths_ptr + 2 * slot, length)
    tl.store(lengths_ptr + 2 * slot + 1, plain)
    i = tl.arange(0, SAMPLES)
    keys = ((i * SAMPLES + i * 79 % SAMPLES).to(tl.int64) * length // (SAMPLES * SAMPLES)).to(tl.int32)
    valid = keys < length
    if mask is not None:
        keys = tl.load(kept_ptr + 2 * slot * S + keys, mask=valid)
    mean = tl.sum(load_keys(k, head, heads, keys, valid, D).to(tl.float32), 0) / SAMPLES
    cols = slot * mean.numel + tl.arange(0, mean.numel)
    tl.store(k_mean_ptr + cols, tl.sum(mean[:, None] * make_rotation(D), 0))
    if v_mean_ptr is not None:
        tl.store(
            v_mean_ptr + cols, tl.sum(load_keys(v, head, heads, keys, valid, D).to(tl.float32), 0) / SAMPLES
        )
