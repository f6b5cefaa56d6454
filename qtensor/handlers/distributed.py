"""What torch.distributed asks of a weight: collectives, and shards that stay INT8."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from qtensor.dispatch import StandIn, caller, implements
from qtensor.handlers import copies, views, writes
from qtensor.lazy import DequantizedView
from qtensor.sharding import FSDP
from qtensor.tensor import QuantizedTensor

aten = torch.ops.aten


@implements("collective")
def collective(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A `c10d` op. These write to their operands without declaring it, and must finish before rounding."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        for work in tree_leaves(result):
            if isinstance(work, torch.ScriptObject):
                work.wait()  # type: ignore[attr-defined]
        return result

    tensors = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)]
    first: Any = tensors[0]
    moves = op.overloadpacket.__name__ in ("broadcast_", "scatter_") and isinstance(first, QuantizedTensor)
    if not moves or not caller("torch.distributed.tensor._collective_utils"):  # another rank may hold floats
        return writes.edit(run, args, kwargs, update=False, outputs=tensors)
    # DTensor is distributing a weight that every rank holds as INT8. `first` is the output.
    staged = {id(tensor): _like(first).copy_(tensor) for tensor in tensors}

    def move(i: int) -> Any:
        return run(*tree_map_only(Tensor, lambda t: staged[id(t)].inner_tensors()[i], args), **kwargs)[1]

    works = [move(i) for i in range(len(first.inner_tensors()))]
    return [first.copy_(staged[id(first)])], works[-1]


def _like(w: QuantizedTensor) -> Any:
    return w.with_inner(lambda inner: inner.new_zeros(inner.shape))


@implements(aten.split.Tensor)
def split(w: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    """A DTensor shard that cut through a rotation group or a block would quietly become a float weight."""
    pieces = views.split(w, size, dim)
    lazy = isinstance(w, QuantizedTensor) and isinstance(pieces[0], DequantizedView)
    if lazy and caller("torch.distributed.tensor.placement_types"):
        raise ValueError(
            f"cannot shard {w!r} into runs of {size} columns; quantize it with a group_size or "
            f"block_size that divides {size}"
        )
    return pieces


@implements(aten.new_zeros.default)
def new_zeros(w: Tensor, size: list[int], **options: Any) -> Any:
    """FSDP2 keeps a shard in `new_zeros`. Anyone else wants floats from it."""
    if not isinstance(w, QuantizedTensor) or not caller(FSDP):
        return copies.factory(aten.new_zeros.default, w, size, **options)
    if w.transposed or w.dim() != 2 or size[1] != w.shape[1]:
        raise NotImplementedError(
            f"FSDP shards a QuantizedTensor by whole rows, got {w!r} in shards of {size}"
        )
    return copies.pad(copies.with_row_scales(w[:0]), [0, 0, 0, size[0]])


@implements(Tensor.requires_grad_)
def requires_grad_(w: StandIn, requires_grad: bool = True) -> Any:
    """FSDP2 makes every tensor subclass trainable when it moves one to its device."""
    if not torch.compiler.is_compiling() and caller("torch.distributed.fsdp._fully_shard._fsdp_init"):
        return w
    return NotImplemented
