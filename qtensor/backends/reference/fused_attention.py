"""8-bit attention on q and v that may be `Heads`: those are made, and rounded to 16 bits, first."""

import torch
from torch import Tensor

from qtensor.backends.formulas import turn_pairs
from qtensor.backends.operands import KnownAnswers
from qtensor.backends.plan import Call, Plan
from qtensor.backends.reference import attention, rotary
from qtensor.backends.reference.attention import Attention, Rounding
from qtensor.backends.reference.rotary import Heads, Segment


def works(plan: Plan, call: Attention, out: Tensor) -> list[Call]:
    return [Call(_attention, work.args) for work in attention.works(plan, call, out)]


def _attention(call: Attention, rounding: Rounding, out: Tensor) -> None:
    attention.attention(call._replace(q=_made(call.q), v=_made(call.v)), rounding, out)


def _made(heads: Tensor | Heads) -> Tensor:
    if isinstance(heads, Tensor):
        return heads
    out = torch.empty(heads.shape, dtype=heads.dtype, device=heads.device)
    rotary.rotary(heads, out.transpose(1, 2))
    return out


def known_answers(device: torch.device) -> KnownAnswers:
    """Attention's own, with q from an input of another size that a quarter turn brings into place.

    Its direction differs by token and channel, so that a table which is read at the wrong place shows.
    """
    (call, out), read, expected = next(attention.known_answers(device))
    q, v = call.q.transpose(1, 2), call.v.transpose(1, 2)
    cos, sin = torch.zeros_like(q[:, :37]), v[:, :37]
    back = -turn_pairs(q[:, :37] * sin, cos, cos + 1)
    weight = torch.full_like(q[0, 0], 3)
    segments = Segment(back / 64, weight, cos, sin), Segment(q[:, 37:] / 64, weight)
    values = Heads((Segment(v[:, :200]), Segment(v[:, 200:])))
    yield (call._replace(q=Heads(segments, "per_head", 1e-9), v=values), out), read, expected
