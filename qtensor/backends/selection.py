"""Which backend runs on which device. Chosen when an op runs, so no graph holds the choice."""

import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from qtensor.backends import probe, replay
from qtensor.backends.operands import Backend, BackendError
from qtensor.backends.reference import Reference


def _triton(device: torch.device) -> Backend | str:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs a CUDA or ROCm device"
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "it has no INT8 matrix product before sm_80"
    from qtensor.backends.triton import Triton

    return Triton.for_device(device)


# In order of preference. Each gives a backend, or says why the device is not one of its own.
_FACTORIES: dict[str, Callable[[torch.device], Backend | str]] = {"triton": _triton, "reference": Reference}
_loaded: dict[tuple[str, torch.device], Backend | str] = {}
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
        replay.forget()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        use_backend(self.previous)


def _checked(name: str | None, source: str) -> str | None:
    if name is not None and name not in _FACTORIES:
        raise ValueError(f"{source}: unknown backend {name!r}; choose from {list(_FACTORIES)}")
    return name


def _load(name: str, device: torch.device) -> Backend | str:
    with _lock:
        if (name, device) not in _loaded:
            replay.abandon()
            try:
                backend = _FACTORIES[name](device)
                if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    return backend  # the check reads results, so it waits for a call outside the capture
                if not isinstance(backend, str):
                    probe.check(backend, device)
                _loaded[name, device] = backend
            except (BackendError, ImportError) as error:
                _drop(name, device, error)
        return _loaded[name, device]


def _drop(name: str, device: torch.device, error: Exception) -> None:
    _loaded[name, device] = str(error)
    replay.abandon()
    replay.forget()
    warnings.warn(f"qtensor will not use its {name} backend on {device}: {error}", stacklevel=2)


def select(device: torch.device) -> Backend:
    """The backend for `device`."""
    forced = _override or _checked(os.environ.get("QTENSOR_BACKEND") or None, "QTENSOR_BACKEND")
    names = [forced] if forced else list(_FACTORIES)
    for name in names:
        if not isinstance(backend := _load(name, device), str):
            return backend
    reasons = "; ".join(f"{name}: {_load(name, device)}" for name in names)
    raise BackendError(f"no permitted backend runs on {device} ({reasons})")


def run(device: torch.device, work: Callable[[Backend], None]) -> None:
    """Do `work` on the device's backend. One that fails is dropped, and the next takes over."""
    while True:
        backend = select(device)
        try:
            return work(backend)
        except BackendError as error:
            _drop(backend.name, device, error)


@dataclass(frozen=True)
class DeviceStatus:
    """The backend in use on a device (`None` if none may run), and why each other one cannot run."""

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
    """Probe the CPU and every accelerator, and say what runs where and why."""
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices += [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())]
    result = Status()
    for device in devices:
        unavailable = {name: why for name in _FACTORIES if isinstance(why := _load(name, device), str)}
        try:
            backend = select(device)
            result[str(device)] = DeviceStatus(backend.name, backend.detail, unavailable)
        except BackendError as error:
            result[str(device)] = DeviceStatus(None, str(error), unavailable)
    return result
