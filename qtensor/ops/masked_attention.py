"""8-bit attention under a mask that has a row for each query, where most rows are the same.

HunyuanVideo 1.5 and Chroma mask padding as `keep & keep.mT`, so only padded queries have another row. The
kernels run with the common row as their mask of keys, and SDPA then redoes the other queries.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qtensor.backends.plan import card_of
from qtensor.backends.scratch import scratch_limit
from qtensor.backends.selection import forced_backend
from qtensor.ops import attention_choice as choice
from qtensor.ops.library import define

MAX_REDONE = 0.25  # the share of queries that may be computed twice
MIN_SCORES = 2**30  # on sm_90. With half as many, as in Chroma at 1024 pixels, an H200 gains nothing.


def _common_row(mask: Tensor) -> Tensor:
    """The middle query's, which is an image token whether the text comes first or last."""
    return mask[:, :, mask.shape[2] // 2, None]


def _other_queries(mask: Tensor) -> Tensor:
    """The queries whose row differs in any sample. The host waits for the device, to learn how many."""
    (B, _, _, S), common = mask.shape, _common_row(mask)
    chunks = mask.split(max(scratch_limit() // (B * S), 1), 2)
    return torch.cat([(chunk != common).any((0, 1, 3)) for chunk in chunks]).nonzero()[:, 0]


def exact(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """SDPA, as (B, L, H, D)."""
    grouped = q.shape[1] > k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped).transpose(1, 2)


def attempt(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, mode: str) -> Tensor | None:
    """Attention as (B, L, H, D) with a mask of (B or 1, 1, L, S), or `None` if it is better left exact."""
    reason = choice.no_gain(q.shape, k.shape, True, mode, q.device)
    short = card_of(q.device).arch == 90 and q.shape[:3].numel() * k.shape[2] < MIN_SCORES
    if not reason and short and not forced_backend():
        reason = "the call is too short to repay comparing the mask's rows"
    if not reason and q.is_cuda and torch.cuda.is_current_stream_capturing():
        reason = "a CUDA graph cannot wait to compare the mask's rows"
    if not reason and len(others := _other_queries(mask)) > MAX_REDONE * q.shape[2]:
        reason = "the mask differs between many queries"
    if reason:
        choice.report(mode, reason, q.shape, k.shape, True, q.device)
        return None
    out = torch.ops.qtensor.attention(q, k, v, _common_row(mask)[:, :, 0].expand(k.shape[:3]), scale, mode)
    if len(others):
        out[:, others] = exact(q[:, :, others], k, v, mask[:, :, others], scale)
    return out


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, mode: str) -> Tensor:
    """For compiled graphs, which cannot branch on the mask's values."""
    out = attempt(q, k, v, mask, scale, mode)
    return exact(q, k, v, mask, scale).contiguous() if out is None else out


op = define(
    "masked_attention(Tensor q, Tensor k, Tensor v, Tensor mask, float scale, str mode) -> Tensor",
    _run,
    lambda q, *args: q.new_empty(q.transpose(1, 2).shape),
    torch.Tag.cudagraph_unsafe,
)
