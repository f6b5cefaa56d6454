"""Launching a compiled kernel through Triton's C function.

`kernel[grid](...)` spends 22 µs on its arguments, and 55 µs with TMA descriptors. A model's layers see the
same addresses step after step, so the arguments that reach the C function are kept and used again.
"""

import copy
import inspect
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import wrap_handle_tensordesc


class DirectLaunch:
    """A step of a plan. `arguments(addresses)` are the kernel's, and depend only on those at `owners`."""

    def __init__(
        self, compiled: Any, programs: int, arguments: Callable[[Any], Any], owners: list[int], device: int
    ) -> None:
        self.compiled, self.programs, self.arguments, self.device = compiled, programs, arguments, device
        self.owners, self.pick = [*owners, owners[0]], itemgetter(*owners, owners[0])  # always a tuple
        self.stream = triton.runtime.driver.active.get_current_stream
        self.launch = compiled.run.launch
        self.descriptors = getattr(compiled.metadata, "tensordesc_meta", None)
        if self.descriptors:  # the C function is then behind a wrapper that encodes them
            self.launch = inspect.getclosurevars(self.launch).nonlocals["launcher"]

    def __call__(self, tensors: Any, addresses: list[int]) -> None:
        self.launch(*_c_arguments(self, self.stream(self.device), self.pick(addresses)))


@lru_cache(maxsize=2**14)
def _c_arguments(step: DirectLaunch, stream: int, addresses: tuple[int, ...]) -> list[Any]:
    """What Triton's launcher would pass to its C function, from a copy of it that launches nothing."""
    compiled, caught = step.compiled, list[Any]()
    launcher = copy.copy(compiled.run)
    launcher.launch = lambda *arguments: caught.extend(arguments)
    if step.descriptors:
        torch.cuda.set_device(step.device)  # encoding a descriptor needs a context, which a new thread lacks
        launcher.launch = wrap_handle_tensordesc(launcher.launch, compiled.src.signature, step.descriptors)
    arguments = step.arguments(dict(zip(step.owners, addresses, strict=True)))
    launcher(
        step.programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments
    )
    return caught
