"""The GEMM for few rows and a packed weight, which it decodes in registers. Its time goes into decoding.

A program takes only 16 rows of the weight, so that a small layer still reaches every SM, and does split-K
over its warps. Their sums are integers, so a token gets the same bits as from the other GEMMs.
"""

import triton
import triton.language as tl

from qtensor.backends.operands import Codes, Epilogue, PackedProduct
from qtensor.backends.plan import Card, Plan
from qtensor.backends.triton import decoding
from qtensor.backends.triton.decoding import BLOCK, decode, load_blocks, load_levels
from qtensor.backends.triton.epilogue import SERIAL, begin, end, ending_arguments, load_columns, store_tile
from qtensor.backends.triton.launch import Launch
from qtensor.backends.triton.schedule import role_of

TILE = tl.constexpr(16)  # rows of the input, and of the weight
WARPS, RUNS = tl.constexpr(4), tl.constexpr(2)  # in a step, a warp takes RUNS runs of 4 blocks in every row


@triton.jit
def _places(i: tl.tensor, first: tl.tensor) -> tl.tuple:
    """The rows and first blocks of half `i % 2` of run `i // 2`: 8 rows for each warp, so 4 threads a row."""
    threads = tl.arange(0, 8 * WARPS)[:, None]
    return i % 2 * 8 + threads % 8, first + 4 * (threads // 8 * RUNS + i // 2)


@triton.jit
def _load_inputs(
    x_ptr: tl.tensor, top: tl.tensor, M: tl.tensor, first: tl.tensor, count: tl.tensor
) -> tl.tuple:
    """The words of each half of each run in a step."""
    loaded = ()
    for i in tl.static_range(2 * RUNS):
        rows, blocks = _places(i, first)
        words = 4 * blocks + tl.arange(0, 16)
        ptrs = x_ptr.to(tl.pointer_type(tl.uint32)) + (top + rows).to(tl.int64) * (4 * count) + words
        loaded += (tl.load(ptrs, (top + rows < M) & (words < 4 * count), other=0),)
    return loaded


@triton.jit
def _load_weights(
    packed: tl.tuple,
    first: tl.tensor,
    BITS: tl.constexpr,
    SHARING: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The blocks of the same."""
    qdata, block_scale, left, N, count = packed
    loaded = ()
    for i in tl.static_range(2 * RUNS):
        rows, blocks = _places(i, first)
        rows, blocks = tl.minimum(left + rows, N - 1).to(tl.int64), blocks + tl.arange(0, 4)
        loaded += (load_blocks(qdata, block_scale, rows, blocks, count, BITS, SHARING, ALIGNED),)
    return loaded


@triton.jit
def _operand(upper: tl.tensor, lower: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The words of a run's halves as (WARPS, TILE, columns) codes, each of which stays in its thread.

    Tensor cores deal a thread other columns than its block's, which changes no sum while both operands are
    permuted alike.
    """
    words = tl.join(upper, lower)
    if PTX:  # this hides the join, after which Triton 3.6 would deal the columns out differently
        words = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [words], tl.uint32, False, 1)
    words = words.reshape((WARPS, 8, 4, 4, 2)).permute((0, 4, 1, 3, 2))
    codes = words.reshape((WARPS, TILE, 16, 1)) >> 8 * tl.arange(0, 4)
    return codes.to(tl.int8).reshape((WARPS, TILE, 4 * BLOCK))


@triton.jit(do_not_specialize=["M", "T", "role"])
def packed_gemm_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    qdata: tl.tuple,
    block_scale: tl.tuple,
    codebook: tl.tuple,
    w_scale: tl.tuple,
    out: tl.tuple,
    bias: tl.tuple,
    hidden_ptr: tl.tensor,
    up: tl.tuple,
    residual: tl.tuple,
    gate: tl.tuple,
    M: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    count: tl.tensor,
    role: tl.tensor,
    PLANES: tl.constexpr,
    BITS: tl.constexpr,
    SHARING: tl.constexpr,
    ALIGNED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """The operands are those of `gemm_kernel`, with rows of `count` blocks."""
    TOKENS: tl.constexpr = TILE // PLANES
    top, left = tl.program_id(0) // tl.cdiv(N, TILE) * TOKENS, tl.program_id(0) % tl.cdiv(N, TILE) * TILE
    cols, x_rows = left + tl.arange(0, TILE), top * PLANES + tl.arange(0, TILE)
    if role is not None:
        begin(role)

    levels, acc = load_levels(codebook, BITS), tl.zeros((WARPS, TILE, TILE), tl.int32)
    loaded = _load_weights((qdata, block_scale, left, N, count), 0, BITS, SHARING, ALIGNED)
    for first in tl.range(0, count, 4 * RUNS * WARPS, num_stages=1):
        # Loads return in order, so the input's come before those of the next step's weights.
        x = _load_inputs(x_ptr, top * PLANES, M * PLANES, first, count)
        ahead = first + 4 * RUNS * WARPS
        following = _load_weights((qdata, block_scale, left, N, count), ahead, BITS, SHARING, ALIGNED)
        for i in tl.static_range(0, 2 * RUNS, 2):
            a, b = decode(loaded[i], levels, BITS, PTX), decode(loaded[i + 1], levels, BITS, PTX)
            w = _operand(a, b, PTX).permute((0, 2, 1))
            acc = tl.dot(_operand(x[i], x[i + 1], PTX), w, acc, out_dtype=tl.int32)
        loaded = following

    by_row = tl.load(x_scale_ptr + tl.minimum(x_rows, M * PLANES - 1))[:, None]
    y = tl.sum(acc, 0).to(tl.float32) * load_columns(w_scale, cols, N) * by_row
    if PLANES == 2:
        y = tl.sum(tl.reshape(y, (TOKENS, 2, TILE)), 1)
    tokens = top + tl.arange(0, TOKENS)
    store_tile(y, out, bias, hidden_ptr, up, residual, gate, tokens, cols, M, T, N, R)
    if role is not None:
        end()


def works(plan: Plan, codes: Codes, products: list[PackedProduct], epilogue: Epilogue) -> list[Launch]:
    card = plan.card
    return [_launch(card, codes, each, epilogue, role_of(card, not i)) for i, each in enumerate(products)]


def _launch(card: Card, codes: Codes, product: PackedProduct, epilogue: Epilogue, role: int) -> Launch:
    (M, planes, _), N = codes.qdata.shape, len(product.scale)
    options = {"num_warps": WARPS.value, "enable_fp_fusion": False}
    return Launch.named(
        packed_gemm_kernel,
        triton.cdiv(M * planes, TILE.value) * triton.cdiv(N, TILE.value),
        options if role == SERIAL else options | {"launch_pdl": True},
        x_ptr=codes.qdata, x_scale_ptr=codes.scale, **decoding.arguments(card, product.qdata),
        **ending_arguments(product, epilogue, M),
        role=None if role == SERIAL else role, PLANES=planes,
    )  # fmt: skip
