"""What the attention kernels read, and the launches that quantize into it, a group of heads at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from math import e, log2
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from qtensor.backends.plan import Card, Plan
from qtensor.backends.reference.attention import Attention, Rounding, padded_width
from qtensor.backends.reference.rotary import Heads
from qtensor.backends.scratch import scratch_limit
from qtensor.backends.triton.attention import quantizer, queries, survey
from qtensor.backends.triton.attention.loading import runs
from qtensor.backends.triton.launch import Launch, precompile, strided


class Quantized(NamedTuple):
    """Buffers for a group of heads, named as the kernels' arguments. Tokens are padded to whole tiles."""

    q_ptr: Tensor  # (query heads, queries, width)
    q_scale_ptr: Tensor  # for each query. Times a key's scale, it turns a score into a logit in octaves.
    k_ptr: Tensor  # (heads, tiles, keys, width), keys interleaved so that weights need no shuffle
    k_scale_ptr: Tensor  # for each tile
    v_ptr: Tensor  # (heads, tiles, width, keys), channels interleaved for 16-byte stores of the output
    v_scale_ptr: Tensor  # for each tile, or (scale, offset) for each channel of each tile
    bias_ptr: Tensor  # for each key, in octaves, and -inf for those that pad a tile
    lengths_ptr: Tensor  # for each head: the keys that the mask keeps, and how many precede the first bias
    kept_ptr: Tensor | None  # (heads, 2, S): their indices, and the bits of their bias
    k_mean_ptr: Tensor
    v_mean_ptr: Tensor | None


def _allocate(
    new: Callable[..., Tensor], call: Attention, count: int, rounding: Rounding, rows: int
) -> Quantized:
    (_, H, L, D), (_, heads, S, _) = call.q.shape, call.k.shape
    rows_of_q, tiles = (count * H // heads, cdiv(L, rows) * rows), (count, cdiv(S, rounding.keys))
    width, floats = padded_width(D), partial(new, dtype=torch.float32)
    return Quantized(
        new((*rows_of_q, width), dtype=torch.int8),
        floats(rows_of_q),
        new((*tiles, rounding.keys, width), dtype=torch.int8),
        floats(tiles),
        new((*tiles, width, rounding.keys), dtype=rounding.dtype),
        floats((*tiles, width, 2) if rounding.by_channel else tiles),
        floats((*tiles, rounding.keys)),
        new((count, 2), dtype=torch.int32),
        None if call.mask is None else new((count, 2, S), dtype=torch.int32),
        floats((count, width)),
        floats((count, width)) if rounding.by_channel else None,
    )


def _groups(call: Attention, rounding: Rounding, rows: int) -> Iterator[range]:
    """Equal runs of key heads, numbered over the batch, that fit the scratch limit. One head always runs."""
    one = _allocate(partial(torch.empty, device="meta"), call, 1, rounding, rows)
    size = sum(buffer.nbytes for buffer in one if buffer is not None)
    room = min(scratch_limit(), 2**31) - 2**13  # offsets are 32-bit, and aligning takes a little
    total = call.k.shape[0] * call.k.shape[1]
    count = cdiv(total, cdiv(total, max(room // size, 1)))
    return (range(first, min(first + count, total)) for first in range(0, total, count))


def _runs(x: Tensor | Heads) -> tuple[Any, ...]:
    return runs([segment.x for segment in x.segments] if isinstance(x, Heads) else [x.transpose(1, 2)])


def _quantizers(card: Card, call: Attention, rounding: Rounding, heads: range, **shared: Any) -> list[Launch]:
    """In an order that lets the queries overlap the survey, and the values the last of the keys."""
    width, tiles = shared["q_ptr"].shape[2], shared["k_scale_ptr"].numel()
    mask, by_batch, by_head, by_key = strided(call.mask) or (None, 0, 0, 0)
    keys = shared | {"k": _runs(call.k), "v": _runs(call.v), "first": heads.start, "count": len(heads)}
    keys |= {"heads": call.k.shape[1], "S": call.k.shape[2]}
    keys |= {"mask": None if mask is None else (mask, by_key), "mask_batch": by_batch, "mask_head": by_head}
    keys |= {"RUN": 4 // rounding.dtype.itemsize, "LIMIT": rounding.limit}

    def launch(kernel: Any, programs: int, warps: int, stages: int, **args: Any) -> Launch:
        return Launch.named(kernel, programs, options(card, warps, stages), **args)

    warps, stages = max(rounding.keys // 32, 4), 2 if isinstance(card.arch, int) else 1
    return [
        launch(survey.survey_kernel, len(heads), 8, 1, **keys),
        *queries.launches(card, launch, call.q, factor=call.scale * log2(e) / width, **shared),
        launch(quantizer.key_kernel, min(tiles, 8 // warps * card.processors), warps, stages, **keys),
        launch(quantizer.value_kernel, tiles, warps, 1, **keys),
    ]


def options(card: Card, warps: int, stages: int) -> dict[str, Any]:
    pdl = {"launch_pdl": True} if card.has_pdl else {}
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True, **pdl}


def launches(
    plan: Plan, call: Attention, out: Tensor, rounding: Rounding, rows: int, attend: Callable[..., Launch]
) -> list[Launch]:
    """For each group of heads: the quantizers, then `attend(**arguments)`, whose items are `rows` queries."""
    (_, H, L, D), result = call.q.shape, []
    group, distinct = H // call.k.shape[1], 4 + (len(call.q.segments) if isinstance(call.q, Heads) else 1)
    for heads in _groups(call, rounding, rows):
        plan.reuse_scratch()
        buffers = _allocate(plan.scratch, call, len(heads), rounding, rows)
        shared = buffers._asdict() | {"first": heads.start * group, "L": L, "D": D, "KEYS": rounding.keys}
        shared |= {"PDL": plan.card.has_pdl}
        result += _quantizers(plan.card, call, rounding, heads, **shared)
        sizes = {"items": len(heads) * group * cdiv(L, rows), "tiles": buffers.k_ptr.shape[1], "group": group}
        result.append(attend(**shared, **sizes, H=H, out_ptr=out))
    precompile(plan, (rounding, *call[:3], call.mask is None), lambda: result[:distinct])  # side by side
    return result
