"""What a tensor subclass needs of PyTorch's dispatcher and autograd, and has no public name for."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

any_autocast = torch._C._is_any_autocast_enabled  # cheaper than asking for a device type
_library = torch.library.Library("aten", "IMPL")


def forward_mode() -> bool:
    """Whether an operand may carry a tangent, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0


def transformed() -> bool:
    """Whether forward mode or a `torch.func` transform is on. Only PyTorch's own ops support those."""
    return forward_mode() or torch._C._are_functorch_transforms_active()


def run_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


def call_under_mode(func: Any, args: Any, kwargs: Any) -> Any:
    """How a `TorchFunctionMode` passes a call on. Torch 2.11 cannot compile `Tensor.unflatten` there."""
    return (torch.unflatten if func is Tensor.unflatten else func)(*args, **(kwargs or {}))


def call_unseen(function: Any, *args: Any) -> Any:
    """Hide a call from any `TorchFunctionMode`, which would make each read of a shape or address slow."""
    with torch._C.DisableTorchFunction():
        return function(*args)


def untraced() -> Any:
    """A context in which tensors are real, even while a compiler traces."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def tracked_views() -> Any:
    """A context in which views share their base's version counter, even inside `__torch_dispatch__`."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def as_frozen_parameter(subclass: Tensor) -> Tensor:
    """`nn.Parameter` of a tensor subclass, but without its `detach`, whose first call takes a second."""
    if subclass._is_view():
        return nn.Parameter(subclass, requires_grad=False)
    subclass._is_param = True
    return subclass


def restore_parameter(module: nn.Module, name: str, value: Any) -> None:
    """`setattr`, also for a subclass that has lost its mark as a parameter, as under group offloading."""
    module._parameters[name] = value


def refuse_as_data(kind: type) -> None:
    """Make `tensor.data = other` raise if only `other` is of this class."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default
    key = "PythonTLSSnapshot"  # only calls that involve a tensor subclass or a dispatch mode have this key
    original = torch.library.get_kernel(check, key)

    def compatible(keys: Any, tensor: Tensor, other: Tensor) -> bool:
        refused = isinstance(other, kind) and not isinstance(tensor, kind)
        return not refused and original.call_boxed(keys, tensor, other)

    _library.impl(check, compatible, key, with_keyset=True)
