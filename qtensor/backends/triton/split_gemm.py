"""Split-K, for a 16-bit input whose product has too few tiles to fill the card.

Several programs share a tile, each with a run of K, and a second kernel adds their sums in a fixed order.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from qtensor.backends.operands import Codes, Epilogue, Product
from qtensor.backends.plan import Card, Plan
from qtensor.backends.scratch import scratch_limit
from qtensor.backends.triton.cast import SHRINK, widen
from qtensor.backends.triton.epilogue import LEADER, begin, ending_arguments, load_columns, store_tile
from qtensor.backends.triton.launch import Launch, precompile, scales, strided
from qtensor.backends.triton.tiles import SPLIT, SPLIT_TRANSPOSED, Tile

MAX_SPLITS = tl.constexpr(8)
TOKENS, COLUMNS = tl.constexpr(16), tl.constexpr(64)  # of a tile of the second kernel
_MIN_STEPS = 2  # in a run


@triton.jit(do_not_specialize=["M", "steps"])
def partial_kernel(
    x_ptr: tl.tensor,
    w: tl.tuple,
    sums_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`sums` is (splits, M, N). The weight is on the left, where it can be cast in registers."""
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    rows = tl.program_id(0) % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(0) // tiles_m % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    split = tl.program_id(0) // (tiles_m * tiles_n)
    if PDL:
        begin(LEADER)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(split * steps, min(split * steps + steps, tl.cdiv(K, BLOCK_K))):
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + rows * K + ks, (rows < M) & (ks < K), other=0)
        codes = tl.load(
            w[0] + cols.to(tl.int64) * w[1] + ks.to(tl.int64) * w[2], (cols < N) & (ks < K), other=0
        )
        acc = tl.dot(widen(codes, x.dtype, 4), x.T, acc)
    tl.store(sums_ptr + (split * M + rows) * N + cols.T, acc.T, (rows < M) & (cols.T < N))


@triton.jit(do_not_specialize=["M", "T", "splits"])
def total_kernel(
    sums_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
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
    splits: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) // tl.cdiv(N, COLUMNS) * TOKENS + tl.arange(0, TOKENS)
    cols = tl.program_id(0) % tl.cdiv(N, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    rows, y = tl.minimum(tokens, M - 1)[:, None], tl.zeros((TOKENS, COLUMNS), tl.float32)
    if PDL:
        begin(LEADER)
    for i in tl.static_range(MAX_SPLITS):
        y += tl.load(
            sums_ptr + (i * M + rows) * N + cols[None, :], (cols[None, :] < N) & (i < splits), other=0
        )
    y *= load_columns(w_scale, cols, N) * SHRINK
    if x_scale_ptr is not None:
        y *= tl.load(x_scale_ptr + rows)
    store_tile(y, out, bias, hidden_ptr, up, residual, gate, tokens, cols, M, T, N, R)


def table(card: Card, codes: Codes, product: Product) -> tuple[Tile, ...]:
    """The tiles for such operands: none, if these kernels never take them."""
    qdata = product.qdata
    aligned = (qdata.shape[1] | max(qdata.stride()) | qdata.data_ptr()) % 16 == 0 and min(qdata.stride()) == 1
    if (
        not (isinstance(card.arch, int) and codes.qdata.itemsize == 2 and aligned)
        or product.scale.shape[1] > 1
    ):
        return ()
    return SPLIT_TRANSPOSED if qdata.stride(1) != 1 else SPLIT if card.arch == 90 else ()


def launches(plan: Plan, codes: Codes, product: Product, epilogue: Epilogue) -> list[Launch] | None:
    """`None` where a whole tile for each program is faster."""
    M, (N, K), tiles = len(codes.qdata), product.qdata.shape, table(plan.card, codes, product)
    if tiles:
        with_rehearsal = partial(with_tile, plan.rehearsal(), codes, product, epilogue)
        key = partial_kernel, codes, product, epilogue
        precompile(plan, key, lambda: [launch for tile in tiles for launch in with_rehearsal(tile, 1)])
    if not (tile := next((tile for tile in tiles if tile.m >= M), None)):
        return None
    transposed = tiles is SPLIT_TRANSPOSED  # which the other kernels would load a byte at a time
    room = (1 + transposed) * plan.card.processors // triton.cdiv(N, tile.n)
    splits = max(min(room, K // (_MIN_STEPS * tile.k), MAX_SPLITS.value), 1)
    # The other kernels have narrow tiles up to 32 rows, and do twice the work on each SM.
    pays = transposed or (M > 32 and splits > 2 and 24 * tile.m <= K)
    fits = plan.scratch_size + 4 * splits * M * N <= scratch_limit()
    return with_tile(plan, codes, product, epilogue, tile, splits) if pays and fits else None


def with_tile(
    plan: Plan, codes: Codes, product: Product, epilogue: Epilogue, tile: Tile, splits: int
) -> list[Launch]:
    M, (N, K), pdl = len(codes.qdata), product.qdata.shape, plan.card.has_pdl
    args = ending_arguments(product, epilogue, M) | {"sums_ptr": plan.scratch((splits, M, N), torch.float32)}
    args |= {
        "x_ptr": codes.qdata,
        "x_scale_ptr": scales(codes),
        "w": strided(product.qdata),
        "K": K,
        "PDL": pdl,
    }
    args |= {"splits": splits, "steps": triton.cdiv(K, splits * tile.k)}
    args |= {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k}
    options = {"enable_fp_fusion": False} | ({"launch_pdl": True} if pdl else {})
    first = splits * triton.cdiv(M, tile.m) * triton.cdiv(N, tile.n)
    second = triton.cdiv(M, TOKENS.value) * triton.cdiv(N, COLUMNS.value)
    return [
        Launch.named(
            partial_kernel, first, options | {"num_warps": tile.warps, "num_stages": tile.stages}, **args
        ),
        Launch.named(total_kernel, second, options, **args),
    ]
