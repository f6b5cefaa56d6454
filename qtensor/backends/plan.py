"""Plans: an op's buffers and kernel launches for one signature, as a value that is cached and run.

An op's checks, views and tile choice cost the host several times what its launches do, and depend only on the
signature: the arguments' shapes, strides, dtypes, device and alignment. So they run once, on placeholders,
which are meta tensors. Every view of a placeholder is known by its owner and an offset, and running the plan
puts a call's real tensors in the owners' places. Building a plan touches no data.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cache
from math import gcd
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from qtensor.compat.devices import allocator, switch_device

Step = Callable[[list[Tensor], list[int]], None]  # takes a call's tensors and their addresses, by owner
Outputs = list[tuple[Sequence[int], torch.dtype]]

_SCRATCH = -1  # owners are numbered in order: the arguments, the results, and last the scratch memory
_ALIGNMENT = 512
_VALUES = frozenset({type(None), bool, int, float, str, torch.dtype})
_MAX_PLANS = 8192
_plans: dict[tuple[Any, ...], "Plan"] = {}


class Card(NamedTuple):
    """`arch` is a compute capability (89), an AMD name ("gfx1100"), or None for a device that is no GPU."""

    device: torch.device
    arch: int | str | None = None
    processors: int = 4  # SMs

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch (PDL): a kernel may start before the previous one has ended."""
        return isinstance(self.arch, int) and self.arch >= 90


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName if torch.version.hip else 10 * gpu.major + gpu.minor
    return Card(device, arch, gpu.multi_processor_count)


class Slot(NamedTuple):
    """Where a view of a placeholder lies: `offset` bytes after the address of a call's tensor `owner`."""

    owner: int
    offset: int
    placeholder: Tensor

    def tensor(self, tensors: list[Tensor]) -> Tensor:
        base, like = tensors[self.owner], self.placeholder
        base = base if base.dtype == like.dtype else base.view(like.dtype)
        return base.as_strided(
            like.shape, like.stride(), base.storage_offset() + self.offset // like.itemsize
        )


class Work(Protocol):
    """Something to do on placeholders: a `Call`, or a Triton `Launch`."""

    def bind(self, plan: "Plan") -> Step: ...


class Call(NamedTuple):
    """`function(*args)`, with real tensors for the placeholders in `args`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def bind(self, plan: "Plan") -> Step:
        function, slots = self.function, substitute(self.args, Tensor, plan.locate)

        def step(tensors: list[Tensor], addresses: list[int]) -> None:
            with torch.autocast(tensors[0].device.type, enabled=False):
                function(*substitute(slots, Slot, lambda slot: slot.tensor(tensors)))

        return step


def compile_all(works: Iterable[Any], card: Card) -> None:
    """Compile, side by side, the works that are GPU kernels."""
    if card.device.type == "cuda":
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda work: isinstance(work, Call) or work.compile(card.device), works))


def substitute(nest: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A nest of tuples and lists, with `change(item)` for each item of that `kind`."""
    if isinstance(nest, kind):
        return change(nest)
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))([substitute(item, kind, change) for item in nest])
    return nest


class Plan:
    """Declare the arguments, then the results, then add work. A plan that is not `kept` runs only once."""

    def __init__(self, card: Card, kept: bool = True) -> None:
        self.card, self.kept = card, kept
        self.steps: list[Step] = []
        self._empty, self._gpu = allocator(card.device), card.device.index if card.arch else None
        self._results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self._origins: dict[torch.UntypedStorage, tuple[int, int]] = {}
        self._owners = self._scratch_kept = self._scratch_used = self.scratch_size = 0

    def argument(self, tensor: Tensor) -> Tensor:
        """A placeholder with the tensor's shape, strides and alignment."""
        start = tensor.data_ptr() % 16 // tensor.itemsize
        span = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        memory = self._memory((start + span + 1,), tensor.dtype, self._owners, -start * tensor.itemsize)
        self._owners += 1
        return memory.as_strided(tensor.shape, tensor.stride(), start)

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        result = self._memory(shape, dtype, self._owners, 0)
        self._owners += 1
        self._results.append((tuple(shape), result.stride(), dtype))
        return result

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = self._memory(shape, dtype, _SCRATCH, self._scratch_used)
        self._scratch_used += -(-max(buffer.nbytes, 1) // _ALIGNMENT) * _ALIGNMENT
        self.scratch_size = max(self.scratch_size, self._scratch_used)
        return buffer

    def reuse_scratch(self) -> None:
        """Later buffers take the memory of the earlier ones."""
        self._scratch_used = self._scratch_kept

    def keep_scratch(self) -> None:
        """The buffers so far are never reused."""
        self._scratch_kept = self._scratch_used

    def rehearsal(self) -> "Plan":
        """A plan on the same placeholders that never runs. Adding work to it compiles the kernels."""
        other = copy(self)
        other.steps = []
        return other

    def contiguous(self, tensor: Tensor) -> Tensor:
        """`tensor.contiguous()`. Of a placeholder itself only views may be taken."""
        if tensor.is_contiguous():
            return tensor
        copy = self.scratch(tensor.shape, tensor.dtype)
        self.add([Call(Tensor.copy_, (copy, tensor))])
        return copy

    def add(self, works: Iterable[Work]) -> None:
        """Append the works. If a kernel fails to build, none is added."""
        self.steps += [work.bind(self) for work in works]

    def locate(self, view: Tensor) -> Slot:
        owner, offset = self._origins[view.untyped_storage()]
        return Slot(owner, offset + int(view.storage_offset()) * view.itemsize, view)

    def _memory(self, shape: Sequence[int], dtype: torch.dtype, owner: int, offset: int) -> Tensor:
        memory = torch.empty(shape, dtype=dtype, device="meta")
        self._origins[memory.untyped_storage()] = owner, offset
        return memory

    def run(self, tensors: list[Tensor], addresses: list[int]) -> list[Tensor]:
        """Allocate and launch, and return the results. Both lists are extended."""
        previous = switch_device(self._gpu)
        try:
            tensors += (results := [self._empty(*result) for result in self._results])
            if self.scratch_size:
                tensors.append(self._empty((self.scratch_size,), (1,), torch.uint8))
            addresses += map(Tensor.data_ptr, tensors[len(addresses) :])
            for step in self.steps:
                step(tensors, addresses)
            return results
        finally:
            switch_device(previous)


def forget() -> None:
    """Drop every plan, those being built included, because a setting that shaped them has changed."""
    global _plans
    _plans = {}


class Planned:
    """Runs an op. Its arguments are tensors, lists of optional tensors and plain values.

    Once for each signature, `outputs(*args)` checks the arguments and describes the results, and
    `build(plan, results, *args)` adds the work, on placeholders.
    """

    def __init__(self, outputs: Callable[..., Outputs], build: Callable[..., None]) -> None:
        self.outputs, self.build = outputs, build

    def __call__(self, *args: Any) -> list[Tensor]:
        key: list[Any] = []
        tensors = []
        for arg in args:
            if type(arg) in _VALUES:
                key.append(arg)
                continue
            for tensor in arg if type(arg) is list else (arg,):
                if tensor is None:
                    key.append(None)
                else:
                    tensors.append(tensor)
                    key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()
            key.append(...)  # ends a list
        return self._run(tuple(key), tensors, args)

    def known(self, digest: str, *args: Any) -> list[Tensor]:
        """For compiled code, which has a `digest` of all of the signature but the alignment."""
        tensors = []
        for arg in args:
            if type(arg) is list:
                tensors += [tensor for tensor in arg if tensor is not None]
            elif type(arg) not in _VALUES:
                tensors.append(arg)
        return self._run(digest, tensors, args)

    def _run(self, key: Any, tensors: list[Tensor], args: tuple[Any, ...]) -> list[Tensor]:
        if any(map(Tensor.is_neg, tensors)):  # the dispatcher leaves that bit on in lists of optional tensors
            return self(*substitute(args, Tensor, Tensor.resolve_neg))
        addresses = [*map(Tensor.data_ptr, tensors)]
        alignment = gcd(16, *addresses) == 16 or tuple(address & 15 for address in addresses)
        plans, signature = _plans, (self, key, alignment)
        if (plan := plans.get(signature)) is None:
            described, plan = self.outputs(*args), Plan(card_of(tensors[0].device))
            placeholders = substitute(args, Tensor, plan.argument)
            self.build(plan, [plan.result(*output) for output in described], *placeholders)
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plans[signature] = plan
        return plan.run(tensors, addresses)
