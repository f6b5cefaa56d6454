"""8-bit attention that also makes q from its projections, and joins v. Only the fusion pass calls it."""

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
    """`Attention`'s fields, with q and v as `Heads`."""
    return as_heads(*args[:4]), args[4], Heads(tuple(map(Segment, args[5]))), *args[6:]


def _outputs(*args: Any) -> Outputs:
    call = _split(args)
    for heads in call[0], call[2]:
        check_heads(heads)
    if call[0].norm == "across_heads":
        raise ValueError("a norm across heads is for the rotary op")
    return attention.outputs(*call)


def _input(heads: Heads) -> Tensor | Heads:
    """As attention takes it: a view, if there is nothing to do."""
    heads = expanded(heads)
    return heads.segments[0].x.transpose(1, 2) if heads.is_plain() else heads


def _in_steps(*args: Any) -> Tensor:
    """The same result, with q and v in memory."""
    q = args[0][0] if as_heads(*args[:4]).is_plain() else rotary.direct(*args[:4], False)[0]
    v = torch.cat(args[5], 1) if len(args[5]) > 1 else args[5][0]
    return attention.op.direct(q.transpose(1, 2), args[4], v.transpose(1, 2), *args[6:])


def _build(plan: Plan, outs: list[Tensor], *args: Any) -> None:
    if no_kernel("fused_attention", plan.card):
        plan.add([Call(lambda out, *rest: out.copy_(_in_steps(*rest)), (outs[0], *args))])
    else:
        q, k, v, *rest = _split(args)
        schedule(plan, "fused_attention", Attention(_input(q), k, _input(v), *rest), outs[0])


_quantized = Planned(_outputs, _build)


def _run(*args: Any) -> Tensor:
    tensors, _, _, _, k, _, mask, _, mode = args
    B, _, H, D = tensors[0].shape
    call = (B, H, sum(x.shape[1] for x in tensors[::4]), D), k.shape, mask is not None
    if no_gain(*call, mode, k.device):
        return _in_steps(*args)
    out = _quantized(*args)[0]
    report(mode, None, *call, k.device)
    return out


op = define(
    f"fused_attention({heads_schema('q')}, Tensor k, Tensor[] v, Tensor? mask, float scale, "
    "str mode) -> Tensor",
    _run,
    lambda *args: args[0][0].new_empty(_outputs(*args)[0][0]),
)
