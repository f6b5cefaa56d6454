"""8-bit attention. Queries and keys are rotated and rounded to INT8, and the rest is as `Rounding` says."""

from math import e, inf, log2
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtensor.backends.operands import KnownAnswers
from qtensor.backends.plan import Call, Card, Plan
from qtensor.backends.scratch import scratch_limit

SAMPLES = 128  # keys whose mean is subtracted from all. Softmax ignores any shift, so it need not be exact.
MASKED = 5000.0  # a key whose bias is this far below the largest is padding. Hosts use -10000 and less.
MIN_PEAK = 2.0**-48  # keeps the product of two scales, and its inverse, finite
SIGNS = 1021  # scrambles the rotation's signs, or an offset common to all channels would gather in one
TOP_CODE = 126  # the e4m3 byte of a tile's largest weight, 448


class Attention(NamedTuple):
    """q is (B, H, L, D), k and v are (B, H / group, S, D), and the mask is (B, H / group, S).

    For `fused_attention`, q and v may be `Heads`.
    """

    q: Any
    k: Tensor
    v: Any
    mask: Tensor | None
    scale: float
    mode: str


class Rounding(NamedTuple):
    """How a kernel rounds softmax's weights and the values. Both have scales for each tile of keys."""

    dtype: torch.dtype
    keys: int  # in a tile
    limit: float  # the largest code of a value. In fp16, a tile's sum must not overflow.
    by_channel: bool  # whether values are centred, and scaled channel by channel


HOPPER = {
    "fast": Rounding(torch.float8_e4m3fn, 256, 448, False),
    "accurate": Rounding(torch.float16, 256, 448, False),
}
PORTABLE = {"fast": Rounding(torch.int8, 128, 127, True), "accurate": Rounding(torch.float16, 64, 448, True)}


def portable_rounding(card: Card, mode: str) -> Rounding:
    """On ROCm, longer tiles spill registers."""
    return PORTABLE[mode]._replace(keys=64) if isinstance(card.arch, str) else PORTABLE[mode]


def padded_width(D: int) -> int:
    return 64 if D <= 64 else 128


def works(plan: Plan, call: Attention, out: Tensor) -> list[Call]:
    """It rounds as the card's own kernel does."""
    rounding = HOPPER[call.mode] if plan.card.arch == 90 else portable_rounding(plan.card, call.mode)
    return [Call(attention, (call, rounding, out))]


def attention(call: Attention, rounding: Rounding, out: Tensor) -> None:
    """Write into `out`, which is (B, L, H, D)."""
    B, heads, S, _ = call.k.shape
    group, rows = call.q.shape[1] // heads, max(scratch_limit() // (32 * max(S, rounding.keys)), 1)
    for b, h in ((b, h) for b in range(B) for h in range(call.q.shape[1])):
        mask = call.k.new_zeros(S) if call.mask is None else call.mask[b, h // group]
        bias = mask.float() if mask.is_floating_point() else mask.float().log()
        bias = bias - bias.max().nan_to_num(neginf=0)
        kept = ~(bias <= -MASKED)
        k, v = (x[b, h // group, kept].float() for x in (call.k, call.v))
        for q, result in zip(call.q[b, h].split(rows), out[b, :, h].split(rows), strict=True):
            result[:] = _head(q.float(), k, v, bias[kept], call.scale, rounding) if len(k) else 0


def _head(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, rounding: Rounding) -> Tensor:
    rotation, keys = _rotation(q.shape[1], q.device), rounding.keys
    q = _round(q @ rotation, 1) * (scale * log2(e) / rotation.shape[1])
    k = _round(_tiles((k - _mean(k)) @ rotation, keys), (1, 2))
    mean = _mean(v) if rounding.by_channel else 0
    v = _round(_tiles(v - mean, keys), 1 if rounding.by_channel else (1, 2), rounding.dtype, rounding.limit)
    logits = q @ k.mT + _tiles(bias[:, None] * log2(e), keys, -inf).mT  # (tiles, queries, keys), in octaves
    top = logits.amax(2, keepdim=True)
    weights, counted = _weights(logits - top, rounding.dtype)
    share = (top - top.amax(0)).exp2()
    return (weights @ v * share).sum(0) / (counted * share).sum((0, 2))[:, None] + mean


def _rotation(D: int, device: torch.device) -> Tensor:
    """D rows of a Hadamard matrix."""
    rows, cols = torch.arange(D, device=device)[:, None], torch.arange(padded_width(D), device=device)
    flips = sum((rows & cols) >> bit for bit in range(7)) + (rows**3 * SIGNS >> 13)
    return 1 - 2 * (flips & 1).float()


def _mean(x: Tensor) -> Tensor:
    """Of SAMPLES rows, spaced unevenly so that they do not all fall in one column of an image."""
    i = torch.arange(SAMPLES, device=x.device)
    return x[(i * SAMPLES + i * 79 % SAMPLES) * len(x) // SAMPLES**2].mean(0)


def _tiles(x: Tensor, keys: int, fill: float = 0) -> Tensor:
    return F.pad(x, (0, 0, 0, -len(x) % keys), value=fill).unflatten(0, (-1, keys))


def _round(
    x: Tensor, dim: int | tuple[int, ...], dtype: torch.dtype = torch.int8, limit: float = 127
) -> Tensor:
    scale = x.abs().amax(dim, keepdim=True).clamp(min=MIN_PEAK) / limit
    return ((x / scale).round() if dtype == torch.int8 else (x / scale).to(dtype).float()) * scale


def _weights(below: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """2^below as it multiplies the values, and as it counts in the sum that divides the result."""
    if dtype == torch.float8_e4m3fn:  # a byte is nearly linear in the logarithm of its value, 8 to an octave
        weights = (8 * below + TOP_CODE).round().clamp(min=0).to(torch.uint8).view(dtype).float()
        return weights, weights
    exact = below.exp2()
    return (255 * exact).round() / 255 if dtype == torch.int8 else exact.to(dtype).float(), exact


def known_answers(device: torch.device) -> KnownAnswers:
    """Each query matches one key and gets its value, except the first, which gets the mean of all."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16  # Triton's interpreter lacks bf16
    signs = torch.randint(2, (2, 1, 1, 300, 128), generator=torch.Generator().manual_seed(0), device="cpu")
    k, v = (2 * signs - 1).to(dtype)
    q, expected = 3 * k[:, :, ::5], v[0, 0, ::5].float()
    q[:, :, 0], expected[0] = 0, v[0, 0].float().mean(0)
    for mode in PORTABLE:
        out = q.new_zeros((1, 60, 1, 128), device=device)
        call = Attention(q.to(device), k.to(device), v.to(device), None, 128**-0.5, mode)
        yield (call, out), out.squeeze, expected
