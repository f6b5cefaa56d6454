"""Telling when accelerate's or diffusers' offloading stands between a model and its weights.

Neither library has a public way to ask, so this reads their hooks.
"""

from collections.abc import Container, Iterator
from typing import Any

from torch import Tensor, nn


def find_offloaded(model: nn.Module) -> set[nn.Module]:
    """The modules of whose tensors offloading keeps copies."""
    held = {id(tensor) for module in model.modules() for tensor in _offloaded_by(module)}
    return {m for m in model.modules() if held and any(id(tensor) in held for tensor in _tensors(m))}


def refuse_offloaded(model: nn.Module, modules: Container[nn.Module], action: str) -> None:
    """Raise if offloading keeps copies of these modules' tensors, and so would undo a change to them."""
    offloaded = find_offloaded(model)
    if names := [name for name, m in model.named_modules() if m in modules and m in offloaded]:
        raise RuntimeError(
            f"cannot {action}: offloading keeps its own copies of weights such as those of {names[0]!r}; "
            "do this before enabling the offloading"
        )


def refuse_emptied(model: nn.Module) -> None:
    """Raise under diffusers' offloading to disk, which leaves uninitialized memory in the parameters."""
    groups = (group for module in model.modules() for group in offload_groups(module))
    if any(getattr(group, "_is_offloaded_to_disk", False) for group in groups):
        raise RuntimeError("the weights are offloaded to disk; do this before enabling the offloading")


def offload_groups(module: nn.Module) -> list[Any]:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values()
    return [hook.group for hook in hooks if hasattr(hook, "group")]


def _offloaded_by(module: Any) -> Iterator[Tensor]:
    """The tensors that accelerate's or diffusers' hooks on this module restore, or track by identity."""
    accelerate = vars(module).get("_hf_hook")
    for hook in getattr(accelerate, "hooks", [accelerate]):
        if getattr(hook, "offload", None) is True:
            yield from _tensors(module, hook.place_submodules)
    for group in offload_groups(module):
        members = {tensor for member in group.modules for tensor in _tensors(member, True)}
        listed = {*group.parameters, *group.buffers}
        copied = group.cpu_param_dict or getattr(group, "offload_to_disk_path", None)
        yield from listed | members if copied else listed - members


def _tensors(module: nn.Module, recurse: bool = False) -> list[Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]
