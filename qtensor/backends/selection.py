"""Which kernel runs each op on each device. It is chosen when the op runs, so no graph holds the choice."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from qtensor.backends.operands import BackendError
from qtensor.backends.plan import Card, Plan, card_of, compile_all, forget, substitute

# For each op, the modules of its kernels, in order of preference. A module has `works(plan, *operands)`,
# which returns its launches, or None for operands that it does not take. Its package may list the only
# `ARCHS` that it is for. The last is the reference, which takes everything and has `known_answers(device)`.
KERNELS = {
    "quantize": ("triton.quantizer", "reference.quantize"),
    "dequantize": ("triton.dequantizer", "reference.dequantize"),
    "unpack": ("triton.unpacker", "reference.unpack"),
    "packed_gemm": ("triton.packed_gemm", "reference.packed_gemm"),
    "gemm": ("triton.hopper.gemm", "triton.gemm", "reference.gemm"),
    "rotary": ("triton.rotary", "reference.rotary"),
    "attention": ("triton.hopper.attention", "triton.attention.portable", "reference.attention"),
    "fused_attention": ("triton.attention.fused", "reference.fused_attention"),
}
BACKENDS = ("triton", "reference")

_passed: set[tuple[str, Card]] = set()
_dropped: dict[tuple[str, Card], str] = {}  # with the reason
_lock = threading.RLock()
_override: str | None = None


class use_backend:
    """Run every op on "triton" or "reference", or raise; `None` restores the choice by device.

    It takes effect at once, for the whole process, and a `with` block undoes it on leaving.
    """

    def __init__(self, name: str | None) -> None:
        global _override
        self.previous = _override
        _override = _checked(name, "use_backend")
        forget()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        use_backend(self.previous)


def _checked(name: str | None, source: str) -> str | None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"{source}: unknown backend {name!r}; choose from {list(BACKENDS)}")
    return name


@cache
def _module(name: str) -> Any:
    return import_module(f"qtensor.backends.{name}")


def schedule(plan: Plan, op: str, *operands: Any) -> None:
    """Add `op` to the plan, on the first kernel that takes the operands and builds."""

    def add(kernel: str) -> bool:
        if (works := _module(kernel).works(plan, *operands)) is not None:
            plan.add(works)
        return works is not None

    _first(op, plan.card, add)


def backend_of(op: str, card: Card) -> str:
    """The backend of the op's preferred kernel."""
    return _first(op, card, lambda kernel: True).partition(".")[0]


def _first(op: str, card: Card, attempt: Callable[[str], bool]) -> str:
    """The first kernel for which `attempt` is true. One that raises `BackendError` is dropped for good."""
    for kernel in _candidates(op, card):
        try:
            if _passes_check(op, kernel, card) and attempt(kernel):
                return kernel
        except BackendError as error:
            _dropped[kernel, card] = str(error)
            forget()
            warnings.warn(f"qtensor will not use its kernel {kernel} on {card.device}: {error}", stacklevel=2)
    reasons = "; ".join(f"{name}: {reason}" for name, reason in _unavailable(card).items())
    raise BackendError(f"no permitted backend runs {op} on {card.device} ({reasons})")


def forced_backend() -> str | None:
    return _override or _checked(os.environ.get("QTENSOR_BACKEND") or None, "QTENSOR_BACKEND")


def _candidates(op: str, card: Card) -> Iterator[str]:
    forced = forced_backend()
    for kernel in KERNELS[op]:
        backend = kernel.partition(".")[0]
        if forced in (None, backend) and (kernel, card) not in _dropped:
            package = _module(kernel.rpartition(".")[0])
            if not _module(backend).obstacle(card) and card.arch in getattr(package, "ARCHS", [card.arch]):
                yield kernel


def _passes_check(op: str, kernel: str, card: Card) -> bool:
    """Before its first use on a device, a kernel has to give the op's known answers."""
    with _lock:
        if (kernel, card) in _passed or (kernel, card) in _dropped:
            return (kernel, card) in _passed
        if card.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            forget()  # the check reads results, so it waits for a call outside the CUDA graph
            return True
        with BackendError.wrapping():
            answers = list(_module(KERNELS[op][-1]).known_answers(card.device))
            trials = [_Trial(kernel, card, operands) for operands, _, _ in answers]
            compile_all((work for trial in trials for work in trial.works), card)
            for trial, (_, read, expected) in zip(trials, answers, strict=True):
                trial.run()
                got = read().float().cpu()
                wrong = ~torch.isclose(got, expected, rtol=0.02, atol=0.01 * expected.std().item())
                if wrong.any():
                    pair = f"{got[wrong][0]:g} for {expected[wrong][0]:g}"
                    raise BackendError(f"it gave {pair} in the known-answer check")
        _passed.add((kernel, card))
        return True


class _Trial:
    """A kernel's work on some real operands."""

    def __init__(self, kernel: str, card: Card, operands: tuple[Any, ...]) -> None:
        self.plan, self.tensors = Plan(card, kept=False), list[Tensor]()
        substitute(operands, Tensor, self.tensors.append)
        self.works = _module(kernel).works(self.plan, *substitute(operands, Tensor, self.plan.argument))

    def run(self) -> None:
        self.plan.add(self.works)
        self.plan.run(self.tensors, [tensor.data_ptr() for tensor in self.tensors])


def _unavailable(card: Card) -> dict[str, str]:
    reasons = {backend: why for backend in BACKENDS if (why := _module(backend).obstacle(card))}
    return reasons | {kernel: why for (kernel, where), why in _dropped.items() if where == card}


@dataclass(frozen=True)
class DeviceStatus:
    """The backend of a device's products (`None` if none may run), and why any backend or kernel cannot."""

    backend: str | None
    detail: str
    unavailable: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        others = [f"no {name}: {reason}" for name, reason in self.unavailable.items()]
        return "; ".join([f"{self.backend} ({self.detail})", *others])


class Status(dict[str, DeviceStatus]):
    """By device name; prints a line for each."""

    def __repr__(self) -> str:
        return "\n".join(f"{device}: {entry}" for device, entry in self.items())


def status() -> Status:
    """Check the kernels of a linear layer on the CPU and every accelerator, and say what runs where."""
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices += [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())]
    result = Status()
    for card in map(card_of, devices):
        try:
            _, backend = (backend_of(op, card) for op in ("quantize", "gemm"))
            entry = DeviceStatus(backend, _module(backend).detail(card), _unavailable(card))
        except BackendError as error:
            entry = DeviceStatus(None, str(error), _unavailable(card))
        result[str(card.device)] = entry
    return result
