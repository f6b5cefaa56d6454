"""Launching a compiled kernel again, on other addresses. The only module that uses Triton's launcher itself.

`kernel[grid](...)` spends 22 µs on its arguments, and 55 µs with tensor descriptors. A model's layers see the
same addresses step after step, so the arguments that reach Triton's C function are kept and used again.
"""

import copy
import inspect
import threading
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
from torch import Tensor
from triton.backends.nvidia.driver import wrap_handle_tensordesc
from triton.experimental.gluon.nvidia import hopper
from triton.tools import tensor_descriptor

TensorDescriptor: TypeAlias = hopper.TensorDescriptor | tensor_descriptor.TensorDescriptor
_caught = threading.local()


class _Slot(NamedTuple):
    """Stands for a tensor, by its place among a call's addresses, so that the tensor can be freed."""

    place: int
    descriptor: TensorDescriptor | None


class _Address(int):
    def data_ptr(self) -> int:
        return int(self)


def tensors_in(arg: Any) -> Iterator[Tensor]:
    if isinstance(arg, Tensor):
        yield arg
    elif isinstance(arg, TensorDescriptor):
        yield arg.base
    elif isinstance(arg, tuple):
        for item in arg:
            yield from tensors_in(item)


def _template(arg: Any, places: Iterator[int]) -> Any:
    if isinstance(arg, Tensor):
        return _Slot(next(places), None)
    if isinstance(arg, TensorDescriptor):
        return _Slot(next(places), _based(arg, 0))
    return tuple(_template(item, places) for item in arg) if isinstance(arg, tuple) else arg


def _filled(arg: Any, addresses: tuple[int, ...]) -> Any:
    if type(arg) is _Slot:
        return _based(arg.descriptor, addresses[arg.place]) if arg.descriptor else addresses[arg.place]
    return tuple([_filled(item, addresses) for item in arg]) if type(arg) is tuple else arg


def _based(descriptor: TensorDescriptor, address: int) -> TensorDescriptor:
    moved: Any = object.__new__(type(descriptor))
    vars(moved).update(vars(descriptor), base=_Address(address))
    return moved


def _catch(*arguments: Any) -> None:
    _caught.arguments = arguments


class Relaunch:
    """A `replay.Step`. `slots` say where a call's addresses hold those of `tensors_in(args)`."""

    def __init__(
        self, compiled: Any, programs: int, args: tuple[Any, ...], device: int, slots: list[int]
    ) -> None:
        self.compiled, self.programs, self.device = compiled, programs, device
        self.template = _template(args, iter(range(len(slots))))
        self.pick = itemgetter(*slots)
        self.stream = triton.runtime.driver.active.get_current_stream
        # A copy of the launcher that hands over its final arguments instead of launching.
        self.launch, self.rehearse = compiled.run.launch, copy.copy(compiled.run)
        self.rehearse.launch = _catch
        if descriptors := getattr(compiled.metadata, "tensordesc_meta", None):
            self.launch = inspect.getclosurevars(self.launch).nonlocals["launcher"]
            self.rehearse.launch = wrap_handle_tensordesc(_catch, compiled.src.signature, descriptors)

    def __call__(self, addresses: list[int]) -> None:
        previous = torch.cuda._exchange_device(self.device)
        try:
            self.launch(*_arguments(self, self.stream(self.device), self.pick(addresses)))
        finally:
            if previous != self.device:
                torch.cuda._maybe_exchange_device(previous)


@lru_cache(maxsize=2**14)
def _arguments(step: Relaunch, stream: int, addresses: tuple[int, ...]) -> tuple[Any, ...]:
    handles = step.compiled.function, step.compiled.packed_metadata, None, None, None
    step.rehearse(step.programs, 1, 1, stream, *handles, *_filled(step.template, addresses))
    return _caught.arguments
