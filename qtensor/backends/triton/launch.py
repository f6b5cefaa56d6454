"""A Triton kernel as a step of a plan."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtensor.backends.operands import BackendError, Codes
from qtensor.backends.plan import Plan, Slot, Step, compile_all, substitute

_precompiled: set[Any] = set()


class Launch(NamedTuple):
    """A kernel on a 1-D grid. `args` may nest tensors in tuples; `options` are Triton's own."""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def named(cls, kernel: Any, programs: int, options: dict[str, Any], **args: Any) -> "Launch":
        return cls(kernel, programs, tuple(args[name] for name in kernel.arg_names), options)

    def compile(self, device: torch.device) -> Any:
        """Compile and load the kernel, without running it."""
        with BackendError.wrapping(), torch.cuda.device(device):
            compiled = self.kernel.warmup(*self.args, grid=(1,), **self.options)
            compiled[1, 1, 1]  # indexing loads it
            return compiled

    def bind(self, plan: Plan) -> Step:
        device, slots = plan.card.device, _substitute(self.args, Tensor, plan.locate)
        if device.type == "cuda":
            compiled, owners = self.compile(device), set[int]()
            _substitute(slots, Slot, lambda slot: owners.add(slot.owner))

            def arguments(addresses: Any) -> Any:
                return _substitute(slots, Slot, lambda slot: _Address(addresses[slot.owner] + slot.offset))

            # A Triton whose launcher has changed costs the host time, and no kernel.
            with suppress(ImportError, AttributeError, KeyError):
                from qtensor.compat.launcher import DirectLaunch

                return DirectLaunch(compiled, self.programs, arguments, list(owners), device.index)

        def step(tensors: list[Tensor], addresses: list[int]) -> None:
            args = _substitute(slots, Slot, lambda slot: slot.tensor(tensors))
            self.kernel[(self.programs,)](*args, **self.options)

        return step


class _Address(int):
    def data_ptr(self) -> int:
        return int(self)


def _substitute(args: tuple[Any, ...], kind: type, change: Callable[[Any], Any]) -> tuple[Any, ...]:
    """`substitute`, which also reaches the base of each tensor descriptor."""

    def rebased(descriptor: Any) -> Any:
        descriptor = copy.copy(descriptor)
        descriptor.base = change(descriptor.base)
        return descriptor

    return tuple(rebased(a) if hasattr(a, "block_shape") else substitute(a, kind, change) for a in args)


def precompile(plan: Plan, operands: tuple[Any, ...], launches: Callable[[], list[Launch]]) -> None:
    """Compile, side by side, the kernels for every number of rows, so that no later token count has to wait.

    `operands` tell layers apart: anything hashable, and tensors, whose number of rows does not count.
    """
    device = plan.card.device
    key = plan.card, substitute(operands, Tensor, _specialization)
    if plan.kept and device.type == "cuda" and key not in _precompiled:
        compile_all(launches(), plan.card)
        _precompiled.add(key)


def _specialization(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape[-1], tuple(min(stride, 2) for stride in tensor.stride())


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """(pointer, *strides). An axis of length 1 gets stride 0, or Triton would specialize on a stray value."""
    if tensor is None:
        return None
    return (
        tensor,
        *(0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)),
    )


def scales(codes: Codes) -> Tensor | None:
    """The codes' scales as a kernel's argument: None in a mode that has none."""
    return codes.scale if codes.scale.shape[-1] else None
