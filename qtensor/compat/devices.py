"""What Inductor's generated code uses to allocate and to switch GPUs: the public ways take twice as long."""

from collections.abc import Callable

import torch
from torch import Tensor


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`torch.empty_strided`, for a device that must be the current one if it is a GPU."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def switch_device(index: int | None) -> int | None:
    """Make that GPU current, and return the one to switch back to. `None` stands for no switch."""
    if index is None or (previous := torch.cuda._maybe_exchange_device(index)) == index:
        return None
    return previous
