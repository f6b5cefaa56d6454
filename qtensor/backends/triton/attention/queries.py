"""The quantizer of q, which can also normalize and turn it on the way, as the rotary kernel would.

Each query has its own scale, so a program may take any rows. With a rotary embedding it takes the same few
tokens of several heads, which share their tables. The rotary kernel is faster for keys, whose scale spans a
tile of one head, and for a norm across heads, which would need a pass of its own.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qtensor.backends.plan import Card
from qtensor.backends.reference.rotary import Heads, Segment
from qtensor.backends.triton import rotary
from qtensor.backends.triton.attention.loading import load_head, runs
from qtensor.backends.triton.attention.quantizer import MIN_PEAK, rotated_peak, rotation_for, to_int8
from qtensor.backends.triton.epilogue import FOLLOWER, begin, end
from qtensor.backends.triton.launch import Launch
from qtensor.backends.triton.rotary import make_heads

ROWS = tl.constexpr(64)  # that a program takes at a time
SHARING = 4  # the heads among them, if there are tables


@triton.jit
def _rows(item: tl.tensor, first: tl.tensor, teams: tl.tensor, H: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """An item's batch entry, and the token and head of each row. A team is HEADS heads of one entry."""
    TOKENS: tl.constexpr = ROWS // HEADS
    team, rows = first + item % teams, tl.arange(0, ROWS)[:, None]
    tokens, heads = item // teams * TOKENS + rows % TOKENS, team % tl.cdiv(H, HEADS) * HEADS + rows // TOKENS
    return team // tl.cdiv(H, HEADS), tokens, heads


@triton.jit
def _clamped(rows: tl.tuple, T: tl.tensor, H: tl.tensor) -> tl.tuple:
    b, tokens, heads = rows
    return b.to(tl.int64), tl.minimum(tokens, T - 1).to(tl.int64), tl.minimum(heads, H - 1).to(tl.int64)


@triton.jit(do_not_specialize=["first", "count", "first_team", "teams", "H", "T", "start", "stop", "queries"])
def query_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    q_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    eps: tl.tensor,
    factor: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    first_team: tl.tensor,
    teams: tl.tensor,
    H: tl.tensor,
    T: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    queries: tl.tensor,
    D: tl.constexpr,
    HEADS: tl.constexpr,
    NORM: tl.constexpr,
    ROTATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """T tokens become a head's `queries` from `start` to `stop`. Zeros fill any that are left.

    It is persistent, so that the rotation is made once, and it loads an item ahead.
    """
    if PDL:
        begin(FOLLOWER)
    rotation, items = rotation_for(x, D), teams * tl.cdiv(stop - start, ROWS // HEADS)
    rows = _rows(tl.program_id(0), first_team, teams, H, HEADS)
    ahead = load_head(x, _clamped(rows, T, H), rows[1] < T, D)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        y, following = ahead, _rows(item + tl.num_programs(0), first_team, teams, H, HEADS)
        ahead = load_head(x, _clamped(following, T, H), following[1] < T, D)
        b, tokens, heads = _rows(item, first_team, teams, H, HEADS)
        at = _clamped((b, tokens, heads), T, H)
        y = make_heads(y.to(tl.float32), (x, weight, cos, sin), at, 0.0, eps, NORM, ROTATION)
        y = tl.dot(y.to(rotation.dtype), rotation)
        scale = (rotated_peak(y, 1) / 127)[:, None]
        slots = b * H + heads - first
        places = slots * queries + start + tokens
        wanted = (heads < H) & (slots >= 0) & (slots < count) & (tokens < stop - start)
        codes = to_int8(y * (tl.where(factor < 0, -1.0, 1.0) / scale))
        tl.store(q_ptr + places.to(tl.int64) * y.shape[1] + tl.arange(0, y.shape[1])[None, :], codes, wanted)
        scale = tl.maximum(scale * tl.abs(factor), MIN_PEAK / 127, tl.PropagateNan.ALL)
        tl.store(q_scale_ptr + places, scale, wanted)
    if PDL:
        end()


def launches(
    card: Card, launch: Callable[..., Launch], q: Tensor | Heads, first: int, **args: Any
) -> list[Launch]:
    """One for each segment. `launch(kernel, programs, warps, stages, **args)` adds the card's options."""
    heads = q if isinstance(q, Heads) else Heads((Segment(q.transpose(1, 2)),))
    (count, queries, _), (_, H, L, _), result = args["q_ptr"].shape, heads.shape, []
    args |= {"first": first, "count": count, "queries": queries, "H": H, "eps": float(heads.eps)}
    args |= {"NORM": heads.norm, "ROTATION": heads.rotation}
    for segment, tokens in heads.places():
        size, stop = 1 if segment.cos is None else SHARING, queries if tokens.stop == L else tokens.stop
        low, high = (h // H * triton.cdiv(H, size) + h % H // size for h in (first, first + count - 1))
        own = dict(zip(Segment._fields, rotary.operands(segment), strict=True), x=runs([segment.x]))
        own |= {"T": segment.x.shape[1], "start": tokens.start, "stop": stop}
        own |= {"first_team": low, "teams": high - low + 1, "HEADS": size}
        items = own["teams"] * triton.cdiv(stop - tokens.start, ROWS.value // size)
        result.append(launch(query_kernel, min(items, 3 * card.processors), 4, 1, **args | own))
    return result
