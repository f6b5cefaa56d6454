"""`out = rotate(qdata · scale)[indices]`, where `qdata` is (N, K), and `scale` is (N, 1) or (N, K)."""

from typing import Any

import torch
from torch import Tensor

from qtensor.backends import formulas
from qtensor.backends.operands import KnownAnswers
from qtensor.backends.plan import Call, Plan
from qtensor.backends.reference.tiling import signs, tile_elements
from qtensor.backends.scratch import row_chunks


def works(plan: Plan, *operands: Any) -> list[Call]:
    return [Call(dequantize, operands)]


def dequantize(
    qdata: Tensor, scale: Tensor, group_size: int, out: Tensor, indices: Tensor | None = None
) -> None:
    N, K = out.shape
    for _, rows in row_chunks([N], tile_elements(out.device, copies=3) // K):
        codes, scales = (
            t[rows] if indices is None else t.index_select(0, indices[rows]) for t in (qdata, scale)
        )
        out[rows] = formulas.rotate(codes.to(torch.float32, copy=True).mul_(scales), group_size)


def known_answers(device: torch.device) -> KnownAnswers:
    qdata, scale = (127 * signs()).repeat(2, 1), torch.tensor([[1], [-2]], device="cpu").float()
    out = qdata.new_zeros(qdata.shape, dtype=torch.bfloat16, device=device)
    operands = qdata.to(device, torch.int8), scale.to(device), 256, out
    yield operands, lambda: out, formulas.rotate(qdata * scale, 256)
