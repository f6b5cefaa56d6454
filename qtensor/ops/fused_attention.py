"""8-bit attention that also makes q, k and v from their projections. Only the compiler pass calls this op."""

from typing import Any

import torch
from torch import Tensor

from qtensor.backends.plan import Call, Outputs, Plan, Planned
from qtensor.backends.reference.attention import Attention
from qtensor.backends.reference.rotary import Heads, Segment
from qtensor.backends.selection import schedule
from qtensor.ops import attention
from qtensor.ops.attention_choice import no_gain, no_kernel, report
from qtensor.ops.library import define
from qtensor.ops.rotary import as_heads, check_heads, expanded, heads_schema, rotary


def _split(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """q, k and v as `Heads`, then the mask, scale and mode. Values are only joined."""
    return as_heads(*args[:4]), as_heads(*args[4:8]), Heads(tuple(map(Segment, args[8]))), *args[9:]


def _outputs(*args: Any) -> Outputs:
    call = _split(args)
    for heads in call[:3]:
        check_heads(heads)
    return attention.outputs(*call)


def _input(heads: Heads) -> Tensor | Heads:
    """As attention takes it: a view, if there is nothing to do."""
    heads = expanded(heads)
    return heads.segments[0].x.transpose(1, 2) if heads.is_plain() else heads


def _in_steps(*args: Any) -> Tensor:
    """The same result, with q, k and v in memory."""
    made = [
        (heads[0][0] if as_heads(*heads).is_plain() else rotary.direct(*heads, False)[0]).transpose(1, 2)
        for heads in (args[:4], args[4:8])
    ]
    v = torch.cat(args[8], 1) if len(args[8]) > 1 else args[8][0]
    return attention.op.direct(*made, v.transpose(1, 2), *args[9:])


def _build(plan: Plan, outs: list[Tensor], *args: Any) -> None:
    if no_kernel("fused_attention", plan.card):
        plan.add([Call(lambda out, *rest: out.copy_(_in_steps(*rest)), (outs[0], *args))])
    else:
        q, k, v, *rest = _split(args)
        schedule(plan, "fused_attention", Attention(_input(q), _input(k), _input(v), *rest), outs[0])


_quantized = Planned(_outputs, _build)


def _shape(tensors: list[Any]) -> tuple[int, ...]:
    """`Heads.shape`, without building the `Heads` for every call."""
    B, _, H, D = tensors[0].shape
    return B, H, sum(x.shape[1] for x in tensors[::4]), D


def _run(*args: Any) -> Tensor:
    q, k, masked, mode, device = (
        _shape(args[0]),
        _shape(args[4]),
        args[9] is not None,
        args[11],
        args[8][0].device,
    )
    if no_gain(q, k, masked, mode, device):
        return _in_steps(*args)
    out = _quantized(*args)[0]
    report(mode, None, q, k, masked, device)
    return out


op = define(
    f"fused_attention({heads_schema('q')}, {heads_schema('k')}, Tensor[] v, Tensor? mask, float scale, "
    "str mode) -> Tensor",
    _run,
    lambda *args: args[0][0].new_empty(_outputs(*args)[0][0]),
)
