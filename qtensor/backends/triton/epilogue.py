"""What the GEMM kernels share: the order of tiles, and the arithmetic after the integer product.

Sharing it keeps a token's result the same, bit for bit, whichever kernel and tile its batch selects.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qtensor.backends.operands import Epilogue, PackedProduct, Product
from qtensor.backends.triton.launch import strided

# A launch's role under programmatic dependent launch (PDL), which lets a kernel start before the previous one
# has ended. A call's first GEMM is the leader: it waits for the previous kernel before it reads anything.
# Later ones, such as k and v after q, are followers. They read only what the leader does, so they start on
# SMs as those fall idle, and wait at their end, which keeps the stream in order. SERIAL is for other cards.
SERIAL, LEADER, FOLLOWER = (tl.constexpr(role) for role in range(3))
BLOCK_R = tl.constexpr(32)  # of an adapter's rank, at a time
GROUP_M = tl.constexpr(16)  # 1295 µs at 8192 × 21504 × 5376 on an H100, against 1430 with 8


@triton.jit
def begin(role: tl.tensor) -> None:
    """Call before the first read of anything that the previous kernel wrote."""
    if role == LEADER:
        gdc_wait()
    else:
        # Drops what L1 may hold from an earlier use of the same addresses.
        tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    gdc_launch_dependents()


@triton.jit
def end() -> None:
    """The last program waits for the previous kernel, so that this one cannot be the first to end."""
    if tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait()


@triton.jit
def locate(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, group: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. A `group` of tile rows advances together, to share the weight in L2."""
    first = tile // (group * tiles_n) * group
    height = min(tiles_m - first, group)
    rest = tile % (group * tiles_n)
    return first + rest % height, rest // height


@triton.jit
def _load(ptrs: tl.tensor, cols: tl.tensor, N: tl.tensor) -> tl.tensor:
    """A load masked to the first N columns. N is None if it is a whole number of tiles."""
    if N is None:
        return tl.load(ptrs).to(tl.float32)
    else:
        return tl.load(ptrs, mask=cols < N).to(tl.float32)


@triton.jit
def load_columns(operand: tl.tuple, cols: tl.tensor, N: tl.tensor) -> tl.tensor:
    """A value for each column, as fp32 (1, columns)."""
    return _load(operand[0] + cols.to(tl.int64) * operand[1], cols, N)[None, :]


@triton.jit
def load_tokens(operand: tl.tuple, rows: tl.tensor, cols: tl.tensor, T: tl.tensor, N: tl.tensor) -> tl.tensor:
    """A tile of a (B, T, N) operand, as fp32. `rows` are not masked, so clamp them first."""
    starts = operand[0] + (rows // T).to(tl.int64) * operand[1] + (rows % T).to(tl.int64) * operand[2]
    offsets = cols.to(tl.int64) * operand[3]
    return _load(starts[:, None] + offsets[None, :], cols[None, :], N)


@triton.jit
def finish(
    y: tl.tensor,
    bias: tl.tensor,
    gate: tl.tuple,
    residual: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
) -> tl.tensor:
    """`residual + gate · (y + bias)`, in fp32."""
    if bias is not None:
        y += bias
    if gate is not None:
        if len(gate) == 2:
            y = tl.fma(y, load_columns(gate, cols, N), residual)
        else:
            y = tl.fma(y, load_tokens(gate, rows, cols, T, N), residual)
    elif residual is not None:
        y += residual
    return y


@triton.jit
def add_adapter(
    y: tl.tensor, hidden_ptr: tl.tensor, up: tl.tuple, rows: tl.tensor, cols: tl.tensor, R: tl.tensor
) -> tl.tensor:
    for r in tl.range(0, R, BLOCK_R, num_stages=1):
        ranks = r + tl.arange(0, BLOCK_R)
        mask = (ranks < R)[None, :]
        hidden = tl.load(hidden_ptr + rows.to(tl.int64)[:, None] * R + ranks[None, :], mask=mask, other=0)
        factor = tl.load(up[0] + cols[:, None] * up[1] + ranks[None, :] * up[2], mask=mask, other=0)
        y = tl.dot(hidden, factor.T, y, input_precision="ieee")
    return y


@triton.jit
def store_tile(
    y: tl.tensor,
    out: tl.tuple,
    bias: tl.tuple,
    hidden_ptr: tl.tensor,
    up: tl.tuple,
    residual: tl.tuple,
    gate: tl.tuple,
    tokens: tl.tensor,
    cols: tl.tensor,
    M: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
) -> None:
    """`out = residual + gate · (y + hidden · upᵀ + bias)`, for a scaled product `y`."""
    rows = tl.minimum(tokens, M - 1)
    if up is not None:
        y = add_adapter(y, hidden_ptr, up, rows, tl.minimum(cols, N - 1).to(tl.int64), R)
    if residual is not None:
        residual = load_tokens(residual, rows, cols, T, N)
    y = finish(y, None if bias is None else load_columns(bias, cols, N), gate, residual, rows, cols, T, N)
    out_ptrs = out[0] + tokens.to(tl.int64)[:, None] * out[1] + cols.to(tl.int64)[None, :] * out[2]
    tl.store(out_ptrs, y.to(out[0].dtype.element_ty), mask=(tokens < M)[:, None] & (cols < N)[None, :])


def ending_arguments(product: Product | PackedProduct, epilogue: Epilogue, M: int) -> dict[str, Any]:
    """The weight's scales and what `store_tile` takes, by name."""
    return {
        "w_scale": strided(product.scale), "out": (product.out, *product.out.stride()),
        "bias": strided(product.bias), "hidden_ptr": product.hidden, "up": strided(product.up),
        "residual": strided(epilogue.residual), "gate": gate_operand(epilogue),
        "M": M, "T": batch_length(epilogue, M), "N": len(product.scale),
        "R": 0 if product.up is None else product.up.shape[1],
    }  # fmt: skip


def gate_operand(epilogue: Epilogue) -> tuple[Any, ...] | None:
    """The residual's scale for `finish`: a vector, if every token shares it."""
    gate = strided(epilogue.scale)
    return (gate[0], gate[3]) if gate and gate[1:3] == (0, 0) else gate


def batch_length(epilogue: Epilogue, M: int) -> int:
    """T for `finish`: how many of the M rows each entry of the batch has."""
    return M if epilogue.residual is None else epilogue.residual.shape[1]
