"""Codes back to floats: scale, rotate back and cast. A program takes up to 1024 columns of a row."""

import triton
import triton.language as tl
from torch import Tensor

from qtensor.backends.plan import Plan
from qtensor.backends.triton.launch import Launch, strided
from qtensor.backends.triton.quantizer import load_piece, rotate, store_piece


@triton.jit(do_not_specialize=["N"])
def dequantize_kernel(
    qdata: tl.tuple,
    scale: tl.tuple,
    indices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    PIECE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    pieces = tl.cdiv(K, PIECE)
    row, start = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * PIECE
    source = row
    if indices_ptr is not None:
        source = tl.load(indices_ptr + row).to(tl.int64)
        tl.device_assert((source >= 0) & (source < N), "an index is out of the embedding's range")
    x = load_piece(qdata, 0, source, start, K - start, PIECE, False)
    x *= load_piece(scale, 0, source, start, K - start, PIECE, False)
    store_piece(out_ptr + row * K + start, rotate(x, GROUP), K - start, GROUP)


def works(
    plan: Plan, qdata: Tensor, scale: Tensor, group_size: int, out: Tensor, indices: Tensor | None = None
) -> list[Launch]:
    N, K = qdata.shape
    piece = max(min(triton.next_power_of_2(K), 1024), group_size, 128)
    args = (strided(qdata[None]), strided(scale.expand(1, N, K)), indices, out, N, K, piece, group_size)
    options = {"num_warps": min(max(piece // 512, 1), 8), "enable_fp_fusion": True}
    options |= {} if indices is None else {"debug": True, "sanitize_overflow": False}  # keeps the assertion
    return [Launch(dequantize_kernel, len(out) * triton.cdiv(K, piece), args, options)]
