"""Repeat an op's kernel launches without its checks, views and tile choice.

Those depend only on the arguments' shapes, strides, dtypes and alignment, and cost the host several times
what the launches do. So the first call with a signature is recorded, and later ones allocate and launch.
A call is recorded only if every address it gave a kernel is the start of an argument or of an `empty`.
That leaves out calls that copied an operand or ran in chunks, and backends that report no launches.
"""

import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

Step = Callable[[list[int]], None]  # launches one kernel, given the addresses of a call's tensors
Op = Callable[..., list[Tensor]]

_MAX_TAPES = 8192
_tapes: dict[tuple[Any, ...], "_Tape"] = {}


class _Recording(threading.local):
    tape: "_Tape | None" = None


_recording = _Recording()


class _Tape:
    def __init__(self, addresses: list[int]) -> None:
        self.addresses = addresses
        self.buffers: list[Tensor] = []
        self.steps: list[Step] = []

    def finish(self, results: list[Tensor]) -> None:
        """Keep the buffers' descriptions, and let go of their memory."""
        slots = {buffer.data_ptr(): i for i, buffer in enumerate(self.buffers)}
        self.results = [slots[result.data_ptr()] for result in results]
        self.allocations = [(b.shape, b.stride(), b.dtype, b.device) for b in self.buffers]
        self.buffers.clear()

    def play(self, addresses: list[int]) -> list[Tensor]:
        buffers = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in self.allocations
        ]
        addresses += [buffer.data_ptr() for buffer in buffers]
        for step in self.steps:
            step(addresses)
        return [buffers[i] for i in self.results]


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, for memory that a replay has to allocate too."""
    buffer = torch.empty(shape, dtype=dtype, device=device)
    if tape := _recording.tape:
        tape.buffers.append(buffer)
        tape.addresses.append(buffer.data_ptr())
    return buffer


def record(tensors: list[Tensor], make_step: Callable[[list[int]], Step]) -> None:
    """Note a launch on `tensors`. `make_step` is told where a replay will find each one's address."""
    if tape := _recording.tape:
        if all(tensor.data_ptr() in tape.addresses for tensor in tensors):
            tape.steps.append(make_step([tape.addresses.index(tensor.data_ptr()) for tensor in tensors]))
        else:
            abandon()


def abandon() -> None:
    """Never replay the current call. Its buffers are released as they would be without a recording."""
    _recording.tape = None


def forget() -> None:
    """Drop every recording, because a setting that shaped them has changed."""
    _tapes.clear()


def replayed(op: Op) -> Op:
    """Wrap an op whose arguments are tensors, lists of optional tensors and hashable values."""

    @wraps(op)
    def run(*args: Any) -> list[Tensor]:
        key: list[Any] = [op]
        tensors = []
        for arg in args:
            if type(arg) is list:
                tensors += arg
                key.append(len(arg))
            elif arg is None or isinstance(arg, Tensor):
                tensors.append(arg)
            else:
                key.append(arg)
        addresses = []
        for tensor in tensors:
            if tensor is None:
                key.append(None)
            else:
                address = tensor.data_ptr()
                addresses.append(address)
                # The last item says which arguments share an address: a tape cannot tell those apart.
                key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15
                key.append(addresses.index(address))
        signature = tuple(key)
        if tape := _tapes.get(signature):
            return tape.play(addresses)
        return _record(op, args, signature, addresses)

    return run


def _record(op: Op, args: tuple[Any, ...], signature: tuple[Any, ...], addresses: list[int]) -> list[Tensor]:
    _recording.tape = _Tape(addresses)
    try:
        results = op(*args)
        if (tape := _recording.tape) and tape.steps:
            tape.finish(results)
            if len(_tapes) >= _MAX_TAPES:
                forget()
            _tapes[signature] = tape
        return results
    finally:
        abandon()
