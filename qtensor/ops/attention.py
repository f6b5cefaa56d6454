"""8-bit attention: the public function, and the op behind it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtensor.backends.plan import Call, Outputs, Plan, Planned
from qtensor.backends.reference.attention import Attention
from qtensor.backends.selection import schedule
from qtensor.ops import attention_choice as choice
from qtensor.ops import masked_attention
from qtensor.ops.arguments import DTYPES, check_device
from qtensor.ops.attention_choice import check_mode
from qtensor.ops.library import define


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    mode: str = "fast",
) -> Tensor:
    """`F.scaled_dot_product_attention` with INT8 queries and keys.

    "fast" also rounds softmax's weights and the values to 8 bits, and "accurate" keeps those in 16.
    A call that the kernels do not take, or would not speed up, runs on SDPA and is exact. The logger
    "qtensor.attention" says which, and why, at level INFO.
    """
    check_mode(mode)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    out = quantized_attention(query, key, value, attn_mask, is_causal=is_causal, mode=mode, **options)
    if out is None:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal, **options)
    return out


def quantized_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    *,
    scale: float | None,
    enable_gqa: bool,
    mode: str,
    is_causal: bool = False,
) -> Tensor | None:
    """`attention`, or `None` where it would run on SDPA, for a host that has exact kernels of its own."""
    tracing, masked = torch.compiler.is_compiling(), attn_mask is not None
    reason = "it is causal" if is_causal else choice.out_of_reach(q, k, v, attn_mask)
    if not reason and torch.is_autocast_enabled(q.device.type) and {q.dtype, k.dtype, v.dtype} <= set(DTYPES):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    reason = reason or choice.misfit(q, k, v, attn_mask, enable_gqa)
    if not reason and not tracing:  # in a graph the op weighs the lengths, so that none needs its own graph
        reason = choice.no_gain(q.shape, k.shape, masked, mode, q.device)
    if not reason:
        scale, mask = q.shape[3] ** -0.5 if scale is None else scale, None
        if attn_mask is None or (mask := choice.by_key(attn_mask, q, k)) is not None:
            return op(q, k, v, mask, scale, mode).transpose(1, 2)
        if (mask := choice.by_query(attn_mask, q, k)) is not None:
            out = (masked_attention.op if tracing else masked_attention.attempt)(q, k, v, mask, scale, mode)
            return None if out is None else out.transpose(1, 2)
        reason = "the mask differs between heads"
    if tracing:
        choice.report_traced(mode, reason)
    else:
        nested = q.is_nested or k.is_nested  # which have no shape
        choice.report(mode, reason, () if nested else q.shape, () if nested else k.shape, masked, q.device)
    return None


def outputs(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, mode: str) -> Outputs:
    check_mode(mode)
    check_device(q, k, v, mask)
    if choice.misfit(q, k, v, mask, True) or (mask is not None and mask.shape != k.shape[:3]):
        got = [(*x.shape, x.dtype) for x in (q, k, v, mask) if x is not None]
        raise ValueError(f"expected 16-bit (B, H, T, 64 to 128) and a mask for each key, got {got}")
    B, H, L, D = q.shape
    return [((B, L, H, D), q.dtype)]


def _exact(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    group = q.shape[1] // k.shape[1]
    if mask is not None:
        mask = (mask[:, :1] if mask.stride(1) == 0 else mask.repeat_interleave(group, 1))[:, :, None]
    return masked_attention.exact(q, k, v, mask, scale)


def _build(plan: Plan, outs: list[Tensor], *args: Any) -> None:
    if choice.no_kernel("attention", plan.card):
        plan.add([Call(lambda out, *rest: out.copy_(_exact(*rest)), (outs[0], *args[:5]))])
    else:
        schedule(plan, "attention", Attention(*args), outs[0])


_quantized = Planned(outputs, _build)


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, mode: str) -> Tensor:
    """Attention as (B, L, H, D), with a mask of (B, key heads, keys)."""
    call = q.shape, k.shape, mask is not None
    reason = choice.no_gain(*call, mode, q.device)
    out = _exact(q, k, v, mask, scale).contiguous() if reason else _quantized(q, k, v, mask, scale, mode)[0]
    choice.report(mode, reason, *call, q.device)
    return out


op = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, str mode) -> Tensor",
    _run,
    lambda q, *args: q.new_empty(outputs(q, *args)[0][0]),
)
