"""Putting LoRAs on a model's layers, and taking them off.

Each adapted module keeps its factors by name in `_qtensor_loras`, and what runs is rebuilt from those. An
INT8 weight carries it as its adapter, inside the fused op. Any other layer gets a forward hook, because
merging into a bf16 weight rounds a small LoRA away.
"""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtensor import ops
from qtensor.checkpoint.errors import blame, listing
from qtensor.checkpoint.models import plain_key
from qtensor.checkpoint.names import KeyMapping
from qtensor.layers import Layer, find_layers, layer_input
from qtensor.lora import reader, targets
from qtensor.tensor import QuantizedTensor

_RANK_STEP = 16  # ranks are padded to a multiple, which aligns the factors' rows
_BUFFERS = ("_qtensor_down", "_qtensor_up")


def load_lora_(
    model: nn.Module,
    path: str | PathLike[str],
    strength: float = 1.0,
    name: str | None = None,
    *,
    key_mapping: KeyMapping = None,
) -> str:
    """Add `strength` times the LoRA in a safetensors file or a PEFT folder, and return its name.

    The name defaults to the file's path, and a LoRA of the same name is replaced. `key_mapping` renames the
    file's keys, or drops them, as in `load_`.
    """
    _check_strength(strength)
    file = reader.find_file(Path(path))
    name = str(file.resolve()) if name is None else name
    layers = _linear_layers(model)
    shapes = {key: _shape(layer) for key, (_, layer) in layers.items()}
    with blame(file):
        assigned = targets.assign(reader.read(file, key_mapping), shapes)
    changes = {module: _without(module, name) for module in _holders(model, name)}
    for key, factors in assigned.items():
        module = layers[key][0]
        changes[module] = _loras(module) | {name: (factors, strength)}
    _commit(model, changes)
    return name


def set_lora_strength_(model: nn.Module, strength: float, name: str | None = None) -> None:
    """Set the strength of one loaded LoRA, or of all. Compiled graphs stay valid."""
    _check_strength(strength)
    changes = {}
    for module in _loaded(model, name):
        loras = _loras(module).items()
        changes[module] = {
            key: (factors, strength if name in (None, key) else old) for key, (factors, old) in loras
        }
    _commit(model, changes)


def unload_lora_(model: nn.Module, name: str | None = None) -> None:
    """Remove one LoRA, or all. The model then computes exactly what it did without."""
    modules = _holders(model, None) if name is None else _loaded(model, name)
    _commit(model, {module: {} if name is None else _without(module, name) for module in modules})


Loras = dict[str, tuple[list[reader.Factors], float]]


def _loras(module: nn.Module) -> Loras:
    return vars(module).get("_qtensor_loras", {})


def _without(module: nn.Module, name: str) -> Loras:
    return {key: value for key, value in _loras(module).items() if key != name}


def _holders(model: nn.Module, name: str | None) -> list[nn.Module]:
    return [
        module for module in model.modules() if (_loras(module) if name is None else name in _loras(module))
    ]


def _loaded(model: nn.Module, name: str | None) -> list[nn.Module]:
    if modules := _holders(model, name):
        return modules
    loaded = sorted({key for module in model.modules() for key in _loras(module)})
    raise ValueError(
        f"no LoRA is named {name!r}; the model has {listing(loaded)}" if loaded else "no LoRA is loaded"
    )


def _check_strength(strength: float) -> None:
    if not math.isfinite(strength):
        raise ValueError(f"strength must be finite, got {strength}")


def _linear_layers(model: nn.Module) -> dict[str, tuple[nn.Module, Layer]]:
    owners = ((owner, layer) for layer in find_layers(model) for owner in layer.owners)
    # MultiheadAttention reads the weight of its `out_proj` itself, so a hook there would never run.
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        plain_key(owner.name): (owner.module, layer)
        for owner, layer in owners
        if owner.kind in ("linear", "conv1d") and (owner.module not in bypassed or _carries_adapter(layer))
    }


def _shape(layer: Layer) -> tuple[int, int]:
    rows, columns = layer.weight.shape
    return (columns, rows) if layer.transposed else (rows, columns)


def _carries_adapter(layer: Layer) -> bool:
    """A weight that modules share cannot, since the LoRA is for one of them."""
    return isinstance(layer.weight, QuantizedTensor) and len({owner.module for owner in layer.owners}) == 1


def _check_reachable(model: nn.Module, modules: list[Any]) -> None:
    """Some offloading restores weights from copies of its own, which would undo a change to the LoRAs."""
    hooks = [
        hook
        for module in model.modules()
        for hook in getattr(getattr(module, "_diffusers_hook", None), "hooks", {}).values()
    ]
    copied = any(getattr(getattr(hook, "group", None), "cpu_param_dict", None) for hook in hooks)
    if modules and (copied or any(module.weight.is_meta for module in modules)):
        raise RuntimeError(
            "the weights are on the meta device or held by sequential or streamed offloading; "
            "change LoRAs after loading the weights and before enabling that"
        )


@torch.inference_mode(False)
@torch.no_grad()
def _commit(model: nn.Module, changes: dict[Any, Loras]) -> None:
    """Build everything first, so that running out of memory changes nothing."""
    _check_reachable(model, list(changes))
    fused = {module for module, layer in _linear_layers(model).values() if _carries_adapter(layer)}
    built = {m: _build(m.weight, loras, m in fused) if loras else () for m, loras in changes.items()}
    hooks_changed = False
    for module, tensors in built.items():
        module._qtensor_loras = changes[module]
        if isinstance(weight := module.weight, QuantizedTensor) and module in fused:
            weight.down, weight.down_scale, weight.up = tensors or (None, None, None)
        hooks_changed |= _set_hook(module, () if module in fused else tensors)
    if hooks_changed:
        torch.compiler.reset()  # compiled graphs do not notice a module's first hook


def _build(weight: Any, loras: Loras, fused: bool) -> tuple[Tensor, ...]:
    """All of a layer's LoRAs as one pair of factors. Rows of `down` get length 1, for fp16's sake."""
    scaled = [(f.down, f.up, f.factor * strength) for factors, strength in loras.values() for f in factors]
    down = torch.cat([down.to(weight.device, torch.float32) for down, _, _ in scaled])
    up = torch.cat([up.to(weight.device, torch.float32) * factor for _, up, factor in scaled], 1)
    length = down.norm(dim=1).clamp(min=1e-30)
    padding = -len(down) % _RANK_STEP
    down, up = F.pad(down / length[:, None], (0, 0, 0, padding)), F.pad(up * length, (0, padding))
    if fused:
        return *ops.quantize(down, weight.qlayout.rotation), up.to(weight.dtype)
    return down.to(weight.dtype), up.to(weight.dtype)


def _set_hook(module: Any, factors: tuple[Tensor, ...]) -> bool:
    """Give the module these factors, or none. Returns whether its hook came or went."""
    had_hook = "_qtensor_hook" in vars(module)
    if factors:
        for name, factor in zip(_BUFFERS, factors, strict=True):
            module.register_buffer(name, factor, persistent=False)
        if not had_hook:
            module._qtensor_hook = module.register_forward_hook(_add_lora, prepend=True, with_kwargs=True)
    elif had_hook:
        module._qtensor_hook.remove()
        for name in (*_BUFFERS, "_qtensor_hook"):
            delattr(module, name)
    return had_hook != bool(factors)


def _add_lora(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
    x = layer_input(args, kwargs)
    # Offloading may have moved the factors away again by now.
    x, down, up = (t.to(output) for t in (x, module._qtensor_down, module._qtensor_up))
    return output + F.linear(F.linear(x, down), up)
