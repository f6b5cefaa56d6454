"""Compiling and launching kernels."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtensor.backends import replay
from qtensor.backends.operands import BackendError, Codes
from qtensor.backends.triton.relaunch import Relaunch, tensors_in


class Launch(NamedTuple):
    """A kernel on a 1-D grid. `args` may nest tensors in tuples; `options` are Triton's own."""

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


def pointers(codes: Codes) -> tuple[Tensor, Tensor | None]:
    return codes.qdata, codes.scale if codes.scale.shape[-1] else None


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
            launch.kernel.warmup(*launch.args, grid=(1,), **launch.options)[1, 1, 1]  # indexing loads it

    if device.type == "cuda":
        with _failing_as_backend(), ThreadPoolExecutor() as pool:
            list(pool.map(one, launches))


def run(launches: list[Launch], device: torch.device) -> None:
    """Launch in order, on the device's current stream."""
    with _failing_as_backend(), torch.cuda.device(device if device.type == "cuda" else -1):
        for launch in launches:
            compiled = launch.kernel[(launch.programs,)](*launch.args, **launch.options)
            if device.type == "cuda":
                step = partial(Relaunch, compiled, launch.programs, launch.args, device.index)
                replay.record(list(tensors_in(launch.args)), step)
