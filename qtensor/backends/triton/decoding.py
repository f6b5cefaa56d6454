"""Decoding packed codes in registers, as `packing.decode` does. An element of a tensor here is 16 columns.

With a codebook, a block's 16 levels are scaled and rounded once, into a table of four words, and byte
permutes look the codes up in it four at a time. The evenly spaced levels of 5 and 6 bits are computed.
"""

from typing import Any

import triton
import triton.language as tl

from qtensor.backends import packing
from qtensor.backends.packing import Packed
from qtensor.backends.plan import Card
from qtensor.backends.triton.launch import strided

BLOCK = tl.constexpr(packing.BLOCK)
FMA = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter rounds the product too
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding this rounds to even, and leaves the integer in the low bits


@triton.constexpr_function
def _plane(bits: int, i: int) -> int:
    return (*packing.PLANES[bits], 0)[i]


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selector: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """A word of the bytes, out of the eight in `low` and `high`, that the four low nibbles select."""
    if PTX:
        operands = low, high, selector
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1)
    else:
        pool, word = low.to(tl.uint64) | high.to(tl.uint64) << 32, tl.full(low.shape, 0, tl.uint32)
        for i in tl.static_range(4):
            word |= (pool >> (selector << 3 >> 4 * i & 56)).to(tl.uint8).to(tl.uint32) << 8 * i
        return word


@triton.jit
def _load_plane(
    starts: tl.tensor,
    stride: tl.tensor,
    blocks: tl.tensor,
    mask: tl.tensor,
    BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The BYTES of each block, as one little-endian integer."""
    WORD: tl.constexpr = tl.uint64 if BYTES == 8 else tl.uint32 if BYTES == 4 else tl.uint16
    if ALIGNED:
        return tl.load(starts.to(tl.pointer_type(WORD)) + blocks, mask, other=0)
    else:
        ptrs = starts + blocks * BYTES * stride
        word = tl.full(ptrs.shape, 0, WORD)
        for i in tl.static_range(BYTES):
            word |= tl.load(ptrs + i * stride, mask, other=0).to(tl.uint8).to(WORD) << 8 * i
        return word


@triton.jit
def load_blocks(
    qdata: tl.tuple,
    block_scale: tl.tuple,
    rows: tl.tensor,
    blocks: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    SHARING: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The two planes and the scale of each of these blocks. Past the `count` in a row they are zeros."""
    LOW: tl.constexpr = 2 * _plane(BITS, 0)  # a block's bytes in each plane
    HIGH: tl.constexpr = 2 * _plane(BITS, 1)
    starts, wide, mask = qdata[0] + rows * qdata[1], blocks.to(tl.int64), blocks < count
    scale = tl.load(block_scale[0] + rows * block_scale[1] + wide // SHARING * block_scale[2], mask, other=0)
    low = _load_plane(starts, qdata[2], wide, mask, LOW, ALIGNED)
    if HIGH:
        high = _load_plane(
            starts + tl.cast(count, tl.int64) * LOW * qdata[2], qdata[2], wide, mask, HIGH, ALIGNED
        )
    else:
        high = tl.zeros_like(scale)
    return low, high, scale


@triton.jit
def load_levels(codebook: tl.tuple, BITS: tl.constexpr) -> tl.tuple:
    levels = ()
    for i in tl.static_range(2**BITS if BITS <= 4 else 0):
        levels += (tl.load(codebook[0] + i * codebook[1]),)
    return levels


@triton.jit
def _nibbles(plane: tl.tensor, HALF: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The fields of a block's first or last eight columns, each widened to four bits."""
    x = (plane >> 8 * WIDTH * HALF).to(tl.uint32)
    if WIDTH < 4:
        x &= 2 ** (8 * WIDTH) - 1
        x = (x | x << 16 - 4 * WIDTH) & 0x00010001 * (2 ** (4 * WIDTH) - 1)
        x = (x | x << 8 - 2 * WIDTH) & 0x01010101 * (2 ** (2 * WIDTH) - 1)
        x = (x | x << 4 - WIDTH) & 0x11111111 * (2**WIDTH - 1)
    return x


@triton.jit
def _word(values: tl.tuple, FIRST: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The int8 codes of four scaled levels."""
    codes = ()
    for i in tl.static_range(FIRST, FIRST + 4):
        codes += ((tl.clamp(values[i], -127.0, 127.0) + _ROUNDER).to(tl.uint32, bitcast=True),)
    a, b, c, d = codes  # type: ignore[misc]
    pair = tl.full(a.shape, 0x40, tl.uint32)
    low, high = _permute(a, b, pair, PTX), _permute(c, d, pair, PTX)
    return _permute(low, high, tl.full(a.shape, 0x5410, tl.uint32), PTX)


@triton.jit
def _look_up(table: tl.tuple, indices: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """Two words of codes for eight nibbles. A permute reaches eight bytes, so 16 levels take three."""
    within, upper = indices & 0x77777777, (indices >> 1) & 0x44444444 | 0x32103210
    words = ()
    for i in tl.static_range(2):
        word = _permute(table[0], table[1], within >> 16 * i, PTX)
        if len(table) == 4:
            word = _permute(word, _permute(table[2], table[3], within >> 16 * i, PTX), upper >> 16 * i, PTX)
        words += (word,)
    return words


@triton.jit
def _compute(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    SHORT: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Two words of codes for eight pairs of nibbles. Under the exponent of 2²³, a byte is a float.

    A SHORT scale has the four digits of an e4m3, so that its product with ZERO is exact.
    """
    ZERO: tl.constexpr = 2.0**23 + 2 ** (BITS - 1)
    even, odd = low & 0x0F0F0F0F | (high & 0x0F0F0F0F) << 4, (low >> 4) & 0x0F0F0F0F | high & 0x30303030
    exponent, values = tl.full(scale.shape, 0x4B000000, tl.uint32), ()
    for i in tl.static_range(8):
        selector = tl.full(scale.shape, 0x7440 + i // 2, tl.uint32)
        index = _permute(odd if i % 2 else even, exponent, selector, PTX).to(tl.float32, bitcast=True)
        values += (tl.fma(index, scale, scale * -ZERO) if SHORT else (index - ZERO) * scale,)
    return _word(values, 0, PTX), _word(values, 4, PTX)


@triton.jit
def decode(loaded: tl.tuple, levels: tl.tuple, BITS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The codes of what `load_blocks` gave, as words, on two more axes of length 2."""
    low, high, scale = loaded
    E4M3: tl.constexpr = scale.dtype == tl.uint8
    if E4M3:  # as `packing.scale_values`, since cards before sm_89 have no e4m3
        bits = scale.to(tl.int8, bitcast=True).to(tl.int16) << 7
        scale = (bits & -0x4001).to(tl.float16, bitcast=True).to(tl.float32) * 256
    values, table, words = (), (), ()
    for i in tl.static_range(len(levels)):
        values += (levels[i] * scale,)
    for i in tl.static_range(len(levels) // 4):
        table += (_word(values, 4 * i, PTX),)
    for half in tl.static_range(2):
        indices = _nibbles(low, half, _plane(BITS, 0))
        if BITS == 3:
            indices |= _nibbles(high, half, 1) << 2
        if BITS <= 4:
            words += _look_up(table, indices, PTX)
        else:
            words += _compute(indices, _nibbles(high, half, _plane(BITS, 1)), scale, E4M3 and FMA, BITS, PTX)
    return tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))  # type: ignore[misc]


def arguments(card: Card, packed: Packed) -> dict[str, Any]:
    """What a kernel needs for the functions here, by name. SHARING is the blocks under one scale."""
    qdata = packed.qdata
    return {
        "qdata": strided(qdata),
        "block_scale": strided(packed.block_scale),
        "codebook": strided(packed.codebook),
        "count": packed.shape[1] // packing.BLOCK,
        "BITS": packed.bits,
        "SHARING": packed.block // packing.BLOCK,
        "ALIGNED": qdata.stride(1) == 1 and (qdata.stride(0) | qdata.data_ptr()) % 8 == 0,
        "PTX": isinstance(card.arch, int),
    }
