"""The GEMM in plain Triton, for every card, mode, shape and stride. A program computes one output tile."""

from functools import partial
from math import gcd

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from qtensor.backends import operands
from qtensor.backends.operands import EXACT_SPAN, Codes, Epilogue, Product
from qtensor.backends.plan import Card
from qtensor.backends.triton import schedule
from qtensor.backends.triton.cast import SHRINK, widen
from qtensor.backends.triton.epilogue import (
    GROUP_M,
    SERIAL,
    add_adapter,
    begin,
    end,
    ending_arguments,
    finish,
    load_columns,
    load_tokens,
    locate,
)
from qtensor.backends.triton.launch import Launch, scales
from qtensor.backends.triton.tiles import PORTABLE, ROCM, Tile

BLOCK = tl.constexpr(operands.BLOCK)
_PREFETCH_BYTES = 10 * 2**20  # a weight of 9 MiB gains 0.6 µs, and one of 16 MiB loses more


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    """`acc + x · wᵀ`, transposed if `x` is float: `w` must be on the left to be cast in registers."""
    if x.dtype == tl.int8:
        return tl.dot(x, w.T, acc, out_dtype=tl.int32)
    else:
        floats = widen(w, x.dtype, 4) if WIDEN else w.to(x.dtype)
        return tl.dot(floats, tl.trans(x), acc, input_precision="ieee")


@triton.jit
def _zeros(x_ptr: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    if x_ptr.dtype.element_ty == tl.int8:
        return tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    else:
        return tl.zeros((BLOCK_N, BLOCK_M), tl.float32)


@triton.jit
def _upright(acc: tl.tensor) -> tl.tensor:
    """The sums of `_dot` as fp32 (rows, columns), which undoes its transposition."""
    return acc.to(tl.float32) if acc.dtype == tl.int32 else tl.trans(acc)


@triton.jit
def _prefetch(ptr: tl.tensor, stride: tl.tensor, first: tl.tensor, stop: tl.tensor, K: tl.tensor) -> None:
    """Send some rows to L2. Unlike a load, that is safe before the previous kernel has ended."""
    rows = first + tl.arange(0, 128)  # one for each thread, so that none is asked for twice
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [ptr + rows.to(tl.int64) * stride, tl.where(rows < stop, K // 16 * 16, 0)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _vectors(
    w_scale: tl.tuple,
    x_scale_ptr: tl.tensor,
    bias: tl.tuple,
    x_rows: tl.tensor,
    cols: tl.tensor,
    N: tl.tensor,
    X_BLOCKS: tl.constexpr,
    W_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scales that hold for whole columns and whole rows, and the bias."""
    by_column = 1.0 if W_BLOCK else load_columns(w_scale, cols, N)
    by_row = 1.0 if X_BLOCKS or x_scale_ptr is None else tl.load(x_scale_ptr + x_rows)[:, None]
    return by_column, by_row, 0.0 if bias is None else load_columns(bias, cols, N)


@triton.jit(do_not_specialize=["M", "T", "role"])
def gemm_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    w: tl.tuple,
    w_scale: tl.tuple,
    out: tl.tuple,
    x_desc: tl.tensor,
    w_desc: tl.tensor,
    bias: tl.tuple,
    hidden_ptr: tl.tensor,
    up: tl.tuple,
    residual: tl.tuple,
    gate: tl.tuple,
    M: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    R: tl.tensor,
    role: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    STEP: tl.constexpr,
    EVEN_K: tl.constexpr,
    STEPWISE: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    W_BLOCK: tl.constexpr,
    PLANES: tl.constexpr,
    UNIT: tl.constexpr,
    WIDEN: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """`out = residual + gate · (x · wᵀ + hidden · upᵀ + bias)`. A tuple operand is (pointer, *strides).

    The loop over K advances by STEP columns. If STEPWISE, each step's product is scaled and summed in fp32,
    as block scales need: X_BLOCKS if the input has them, and W_BLOCK columns to a block of the weight.
    K and the weight's row stride come divided by UNIT, which tells Triton of an alignment under 16.
    The codes load by TMA if `x_desc` and `w_desc` are given. WIDEN and PREFETCH turn on NVIDIA's assembly.
    """
    TOKENS: tl.constexpr = BLOCK_M // PLANES
    K, w_stride = K * UNIT, w[1] * UNIT
    tile_m, tile_n = locate(tl.program_id(0), tl.cdiv(M, TOKENS), tl.cdiv(N, BLOCK_N), GROUP_M)
    # TMA loads past a tensor's edge are slow, so the last tile moves up and overlaps the one before.
    top = tile_m * TOKENS if x_desc is None else max(min(tile_m * TOKENS, M - TOKENS), 0)
    x_rows = tl.minimum(top * PLANES + tl.arange(0, BLOCK_M), M * PLANES - 1).to(tl.int64)
    present = (top * PLANES + tl.arange(0, BLOCK_M) < M * PLANES)[:, None]
    cols = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = tl.minimum(cols, N - 1).to(tl.int64)
    ks = tl.arange(0, BLOCK_K)[None, :]
    x_ptrs = x_ptr + x_rows[:, None] * K + ks
    w_ptrs = w[0] + w_rows[:, None] * w_stride + ks.to(tl.int64) * w[2]
    if PREFETCH and tile_m == 0:
        _prefetch(w[0], w_stride, tile_n * BLOCK_N, min((tile_n + 1) * BLOCK_N, N), K)
    if role is not None:
        begin(role)

    # Loading these first saves a small tile up to a tenth of its time. A large one has no registers to spare.
    EARLY: tl.constexpr = BLOCK_N <= 64
    if EARLY:
        by_column, by_row, offsets = _vectors(w_scale, x_scale_ptr, bias, x_rows, cols, N, X_BLOCKS, W_BLOCK)
    acc = _zeros(x_ptr, BLOCK_M, BLOCK_N)
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in tl.range(0, K, STEP, loop_unroll_factor=UNROLL):
        if x_desc is not None:
            w_tile, x_tile = w_desc.load([tile_n * BLOCK_N, k]), x_desc.load([top * PLANES, k])
        elif EVEN_K:
            x_tile, w_tile = tl.load(x_ptrs, mask=present, other=0), tl.load(w_ptrs)
        else:
            mask = (ks < STEP) & (ks < K - k)
            x_tile, w_tile = tl.load(x_ptrs, present & mask, other=0), tl.load(w_ptrs, mask, other=0)
        if STEPWISE:
            term = _upright(_dot(x_tile, w_tile, _zeros(x_ptr, BLOCK_M, BLOCK_N), WIDEN))
            if W_BLOCK:
                factor = tl.load(w_scale[0] + w_rows * w_scale[1] + k // W_BLOCK * w_scale[2])[None, :]
            else:
                factor = 1.0
            if X_BLOCKS:
                factor *= tl.load(x_scale_ptr + x_rows * tl.cdiv(K, BLOCK) + k // BLOCK)[:, None]
            y = tl.fma(term, factor, y)
        else:
            acc = _dot(x_tile, w_tile, acc, WIDEN)
        x_ptrs += STEP
        w_ptrs += STEP * w[2]

    if not EARLY:
        by_column, by_row, offsets = _vectors(w_scale, x_scale_ptr, bias, x_rows, cols, N, X_BLOCKS, W_BLOCK)
    if WIDEN:
        by_column *= SHRINK
    y = (y if STEPWISE else _upright(acc)) * by_column * by_row
    if PLANES == 2:
        y = tl.sum(tl.reshape(y, (TOKENS, 2, BLOCK_N)), 1)
    tokens = top + tl.arange(0, TOKENS)
    rows = tl.minimum(tokens, M - 1)
    if up is not None:
        y = add_adapter(y, hidden_ptr, up, rows, w_rows, R)
    if residual is not None:
        residual = load_tokens(residual, rows, cols, T, N)
    y = finish(y, None if bias is None else offsets, gate, residual, rows, cols, T, N)
    out_ptrs = out[0] + tokens.to(tl.int64)[:, None] * out[1] + cols.to(tl.int64)[None, :] * out[2]
    own = (tokens >= tile_m * TOKENS) & (tokens < M)
    tl.store(out_ptrs, y.to(out[0].dtype.element_ty), mask=own[:, None] & (cols < N)[None, :])
    if role is not None:
        end()


def _scale_span(codes: Codes, product: Product) -> int | None:
    """How many columns to sum as integers before scaling, or None for all of K."""
    K, blocks = product.qdata.shape[1], product.scale.shape[1]
    most = 32 if codes.qdata.itemsize == 4 else operands.BLOCK  # more fp32 would not fit shared memory
    if blocks > 1:
        return gcd(K // blocks, most)
    return most if codes.scale.shape[-1] > 1 or K > EXACT_SPAN else None


def _is_bytewise(qdata: Tensor) -> bool:
    """Whether the rows of a weight, or of its input, cannot be copied in words of 4 bytes."""
    return qdata.stride(1) != 1 or (qdata.shape[1] | qdata.stride(0) | qdata.data_ptr()) % 4 != 0


def _describe(matrix: Tensor, height: int, tile: Tile) -> TensorDescriptor | None:
    if tile.loads != "descriptors":
        return None
    return TensorDescriptor(matrix, [*matrix.shape], [*matrix.stride()], [height, tile.k])


def kind(codes: Codes, product: Product) -> str:
    """The key into the tile tables."""
    return "scaled" if _scale_span(codes, product) else "float" if codes.qdata.itemsize > 1 else "int8"


def table(card: Card, codes: Codes, product: Product) -> tuple[Tile, ...]:
    tables, key = ROCM if isinstance(card.arch, str) else PORTABLE, kind(codes, product)
    return tables["bytewise" if key != "scaled" and _is_bytewise(product.qdata) else key]


def launch(
    card: Card, codes: Codes, product: Product, epilogue: Epilogue, tile: Tile, role: int, rows: range
) -> Launch:
    """`rows` is always all of them: only the Gluon kernel shares a product among launches."""
    (M, planes, K), (N, blocks) = codes.qdata.shape, product.scale.shape
    span, nvidia = _scale_span(codes, product), isinstance(card.arch, int)
    step = span or tile.k // codes.qdata.itemsize
    pitch, spacing = product.qdata.stride()
    unit = gcd(K, pitch, 16) % 16 or 1
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    return Launch.named(
        gemm_kernel,
        triton.cdiv(M * planes, tile.m) * triton.cdiv(N, tile.n),
        options if role == SERIAL else options | {"launch_pdl": True},
        x_ptr=codes.qdata, x_scale_ptr=scales(codes), w=(product.qdata, pitch // unit, spacing),
        x_desc=_describe(codes.qdata.view(-1, K), tile.m, tile),
        w_desc=_describe(product.qdata, tile.n, tile),
        **ending_arguments(product, epilogue, M), K=K // unit, UNIT=unit,
        role=None if role == SERIAL else role,
        BLOCK_M=tile.m, BLOCK_N=tile.n, BLOCK_K=max(step, 32), UNROLL=tile.unroll,
        STEP=step, EVEN_K=step >= 32 and K % step == 0, STEPWISE=span is not None,
        X_BLOCKS=codes.scale.shape[-1] > 1, W_BLOCK=K // blocks if blocks > 1 else 0, PLANES=planes,
        WIDEN=nvidia and codes.qdata.itemsize == 2,
        PREFETCH=nvidia and tile.prefetch and N * K <= _PREFETCH_BYTES,
    )  # fmt: skip


works = partial(schedule.launches, table, launch)
