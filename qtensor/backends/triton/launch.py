"""Compiling and launching kernels. The only module that reaches below Triton's `kernel[grid]` interface."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qtensor.backends import replay
from qtensor.backends.operands import BackendError


class Launch(NamedTuple):
    """A kernel on a 1-D grid. `args` may nest tensors in tuples; `options` are Triton's, such as num_warps."""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """(pointer, *strides). An axis of length 1 gets stride 0, or Triton would specialize on a stray value."""
    if tensor is None:
        return None
    return (
        tensor,
        *(0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)),
    )


@contextmanager
def _failing_as_backend() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # a compile error is wrapped once for each function on the way to it
            cause = cause.__cause__
        raise BackendError(f"{type(cause).__name__}: {str(cause).strip()[-300:]}") from error


def build(launches: list[Launch], device: torch.device) -> None:
    """Compile and load the kernels, side by side, without running them."""

    def one(launch: Launch) -> None:
        with torch.cuda.device(device):
            launch.kernel.warmup(*launch.args, grid=(1,), **launch.options)._init_handles()

    if device.type == "cuda":
        with _failing_as_backend(), ThreadPoolExecutor() as pool:
            list(pool.map(one, launches))


def run(launches: list[Launch], device: torch.device) -> None:
    """Launch in order, on the device's current stream."""
    with _failing_as_backend(), torch.cuda.device(device if device.type == "cuda" else -1):
        for launch in launches:
            compiled = launch.kernel[(launch.programs,)](*launch.args, **launch.options)
            if device.type == "cuda":
                replay.record(list(_tensors(launch.args)), partial(_step, launch, compiled, device.index))


def _tensors(arg: Any) -> Iterator[Tensor]:
    if isinstance(arg, Tensor):
        yield arg
    elif isinstance(arg, TensorDescriptor):
        yield arg.base
    elif isinstance(arg, tuple):
        for item in arg:
            yield from _tensors(item)


def _step(launch: Launch, compiled: Any, device: int, slots: list[int]) -> replay.Step:
    """The launch as a function of addresses, which skips Triton's argument binding: 9 µs instead of 22."""
    arguments = _binder(launch.args, iter(slots))
    start = partial(compiled.run, launch.programs, 1, 1)
    handles = compiled.function, compiled.packed_metadata, None, None, None
    stream = triton.runtime.driver.active.get_current_stream

    def step(addresses: list[int]) -> None:
        previous = torch.cuda._exchange_device(device)
        try:
            start(stream(device), *handles, *arguments(addresses))
        finally:
            if previous != device:
                torch.cuda._maybe_exchange_device(previous)

    return step


class _Address(int):
    def data_ptr(self) -> int:
        return int(self)


def _binder(arg: Any, slots: Iterator[int]) -> Callable[[list[int]], Any]:
    """A function that rebuilds `arg` with addresses for its tensors. It keeps none of them alive."""
    if isinstance(arg, Tensor):
        return itemgetter(next(slots))
    if isinstance(arg, TensorDescriptor):
        slot, blank = next(slots), _based(arg, 0)
        descriptor = lru_cache(maxsize=64)(partial(_based, blank))
        return lambda addresses: descriptor(addresses[slot])
    binders = {i: _binder(item, slots) for i, item in enumerate(arg) if any(True for _ in _tensors(item))}
    constants = [None if i in binders else item for i, item in enumerate(arg)]

    def bind(addresses: list[int]) -> tuple[Any, ...]:
        items = constants.copy()
        for i, binder in binders.items():
            items[i] = binder(addresses)
        return tuple(items)

    return bind


def _based(descriptor: TensorDescriptor, address: int) -> TensorDescriptor:
    descriptor = copy.copy(descriptor)
    descriptor.base = _Address(address)
    return descriptor
