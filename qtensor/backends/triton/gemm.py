"""The GEMM on pointer loads: every device, mode, shape and stride."""

from math import gcd

import triton
import triton.language as tl

from qtensor.backends import operands
from qtensor.backends.operands import EXACT_SPAN, Codes, Epilogue, Product
from qtensor.backends.triton.epilogue import (
    SERIAL,
    begin,
    end,
    finish,
    gate_operand,
    load_columns,
    load_tokens,
    locate,
)
from qtensor.backends.triton.launch import Launch, strided
from qtensor.backends.triton.tiles import Tile

BLOCK = tl.constexpr(operands.BLOCK)
BLOCK_R = tl.constexpr(32)


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + x · wᵀ`, or its transpose for a float `x`: only a left operand is cast in registers."""
    if x.dtype == tl.int8:
        return tl.dot(x, w.T, acc, out_dtype=tl.int32)
    else:
        return tl.dot(w.to(x.dtype), x.T, acc, input_precision="ieee")


@triton.jit
def _zeros(x_ptr: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    if x_ptr.dtype.element_ty == tl.int8:
        return tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    else:
        return tl.zeros((BLOCK_N, BLOCK_M), tl.float32)


@triton.jit
def _upright(acc: tl.tensor) -> tl.tensor:
    if acc.dtype == tl.int32:
        return acc.to(tl.float32)
    else:
        return acc.T


@triton.jit
def _add_adapter(
    y: tl.tensor, hidden_ptr: tl.tensor, up: tl.tuple, rows: tl.tensor, cols: tl.tensor, R: tl.tensor
) -> tl.tensor:
    for r in tl.range(0, R, BLOCK_R, num_stages=1):
        ranks = r + tl.arange(0, BLOCK_R)
        mask = (ranks < R)[None, :]
        hidden = tl.load(hidden_ptr + rows.to(tl.int64)[:, None] * R + ranks[None, :], mask=mask, other=0)
        factor = tl.load(up[0] + cols[:, None] * up[1] + ranks[None, :] * up[2], mask=mask, other=0)
        y = tl.dot(hidden, factor.T, y, input_precision="ieee")
    return y


@triton.jit(do_not_specialize=["M", "T", "role"])
def gemm_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    w: tl.tuple,
    w_scale: tl.tuple,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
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
    STEP: tl.constexpr,
    EVEN_K: tl.constexpr,
    STEPWISE: tl.constexpr,
    X_BLOCKS: tl.constexpr,
    W_BLOCK: tl.constexpr,
    PLANES: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """K advances by STEP. If STEPWISE, each step's product is scaled and summed in fp32.

    K and the weight's row stride come in UNITs, since Triton itself only notices multiples of 16.
    """
    TOKENS: tl.constexpr = BLOCK_M // PLANES
    K, w_stride = K * UNIT, w[1] * UNIT
    tile_m, tile_n = locate(tl.program_id(0), tl.cdiv(M, TOKENS), tl.cdiv(N, BLOCK_N))
    x_rows = tl.minimum(tile_m * BLOCK_M + tl.arange(0, BLOCK_M), M * PLANES - 1).to(tl.int64)
    present = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M) < M * PLANES)[:, None]
    cols = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = tl.minimum(cols, N - 1).to(tl.int64)
    ks = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + x_rows[:, None] * K + ks[None, :]
    w_ptrs = w[0] + w_rows[:, None] * w_stride + ks.to(tl.int64)[None, :] * w[2]
    if role is not None:
        if BLOCK_M == 16:
            # The weight starts on its way to L2 while the quantizer runs: 0.4 µs of 5 at 2048 × 2048.
            ahead = (
                w[0] + w_rows[:, None] * w_stride + tl.minimum(tl.arange(0, 8) * 128, K - 1)[None, :] * w[2]
            )
            tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [ahead], tl.int32, False, 1)
        begin(role)

    acc = _zeros(x_ptr, BLOCK_M, BLOCK_N)
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, STEP):
        if EVEN_K:
            x_tile, w_tile = tl.load(x_ptrs, mask=present, other=0), tl.load(w_ptrs)
        else:
            mask = ((ks < STEP) & (ks < K - k))[None, :]
            x_tile, w_tile = (
                tl.load(x_ptrs, mask=present & mask, other=0),
                tl.load(w_ptrs, mask=mask, other=0),
            )
        if STEPWISE:
            term = _upright(_dot(x_tile, w_tile, _zeros(x_ptr, BLOCK_M, BLOCK_N)))
            if W_BLOCK:
                factor = tl.load(w_scale[0] + w_rows * w_scale[1] + k // W_BLOCK * w_scale[2])[None, :]
            else:
                factor = 1.0
            if X_BLOCKS:
                factor *= tl.load(x_scale_ptr + x_rows * tl.cdiv(K, BLOCK) + k // BLOCK)[:, None]
            y = tl.fma(term, factor, y)
        else:
            acc = _dot(x_tile, w_tile, acc)
        x_ptrs += STEP
        w_ptrs += STEP * w[2]

    if not STEPWISE:
        y = _upright(acc)
    if not W_BLOCK:
        y *= load_columns(w_scale, cols, N)
    if not X_BLOCKS:
        y *= tl.load(x_scale_ptr + x_rows)[:, None]
    if PLANES == 2:
        y = tl.sum(tl.reshape(y, (TOKENS, 2, BLOCK_N)), 1)
    tokens = tile_m * TOKENS + tl.arange(0, TOKENS)
    rows = tl.minimum(tokens, M - 1)
    if up is not None:
        y = _add_adapter(y, hidden_ptr, up, rows, w_rows, R)
    if residual is not None:
        residual = load_tokens(residual, rows, cols, T, N)
    y = finish(y, bias, gate, residual, rows, cols, T, N)
    out_ptrs = out_ptr + tokens.to(tl.int64)[:, None] * out_stride + cols[None, :]
    tl.store(out_ptrs, y.to(out_ptr.dtype.element_ty), mask=(tokens < M)[:, None] & (cols < N)[None, :])
    if role is not None:
        end()


def scale_span(codes: Codes, product: Product) -> int | None:
    """How many columns to sum as integers before scaling, if not all of them."""
    K, blocks = product.qdata.shape[1], product.scale.shape[1]
    most = 32 if codes.qdata.itemsize == 4 else operands.BLOCK  # more fp32 would not fit shared memory
    if blocks > 1:
        return gcd(K // blocks, most)
    return most if codes.scale.shape[-1] > 1 or K > EXACT_SPAN else None


def gemm(codes: Codes, product: Product, epilogue: Epilogue, tile: Tile, role: int) -> Launch:
    M, planes, K = codes.qdata.shape
    N, blocks = product.scale.shape
    span = scale_span(codes, product)
    step = span or tile.k // codes.qdata.itemsize
    block_k = max(step, 32)
    T = M if epilogue.residual is None else epilogue.residual.shape[1]
    R = 0 if product.up is None else product.up.shape[1]
    pitch, spacing = product.qdata.stride()
    unit = gcd(K, pitch, 16) % 16 or 1
    tensors = (
        *codes,
        (product.qdata, pitch // unit, spacing),
        strided(product.scale),
        product.out,
        product.out.stride(0),
    )
    addends = (
        strided(product.bias),
        product.hidden,
        strided(product.up),
        strided(epilogue.residual),
        gate_operand(epilogue),
    )
    sizes = (M, T, N, K // unit, R, None if role == SERIAL else role)
    steps = (tile.m, tile.n, block_k, step, step == block_k and K % step == 0, span is not None)
    modes = (codes.scale.shape[-1] > 1, K // blocks if blocks > 1 else 0, planes, unit)
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    if role != SERIAL:
        options["launch_pdl"] = True
    programs = triton.cdiv(M * planes, tile.m) * triton.cdiv(N, tile.n)
    return Launch(gemm_kernel, programs, (*tensors, *addends, *sizes, *steps, *modes), options)
