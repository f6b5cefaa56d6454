"""The factors in a LoRA file, in the conventions of PEFT, diffusers, ComfyUI and kohya."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtensor.checkpoint.container import open_file
from qtensor.checkpoint.errors import blame, listing
from qtensor.checkpoint.jsontext import field, parse_json, read_json
from qtensor.checkpoint.names import KeyMapping, rename

_KEY = re.compile(r"(.+?)\.(?:lora[._](A|B|down|up)(?:\.[^.]+)?\.weight|(alpha))")
_ROLES = {"A": "down", "B": "up", "down": "down", "up": "up", "alpha": "alpha"}
_FILE_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
# PEFT settings that change the arithmetic, or the base weights, without showing in the keys.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
)
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Factors(NamedTuple):
    """`ΔW = factor · up · down`, with `down` (r, K) and `up` (N, r)."""

    down: Tensor
    up: Tensor
    factor: float


def find_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _FILE_NAMES:
        if (path / name).is_file():
            return path / name
    raise FileNotFoundError(f"{path} holds none of {listing(_FILE_NAMES)}")


def read(path: Path, key_mapping: KeyMapping) -> dict[str, Factors]:
    """The factors of each layer, under the file's name for it."""
    tensors, metadata = open_file(path)
    with blame(path):
        layers: dict[str, dict[str, Tensor]] = {}
        keys = rename(tensors, key_mapping)
        if unknown := [key for key in keys if not _KEY.fullmatch(key)]:
            raise ValueError(
                f"only plain LoRA factors are applied, not DoRA, LoHa, LoKr or deltas: {listing(unknown)}"
            )
        for key, original in keys.items():
            layer, factor, alpha = _KEY.fullmatch(key).groups()  # type: ignore[union-attr]
            if (role := _ROLES[factor or alpha]) in layers.setdefault(layer, {}):
                raise ValueError(f"{layer!r} has several adapters; choose one with key_mapping")
            layers[layer][role] = tensors[original].read(torch.device("cpu"))
        if not layers:
            raise ValueError("the file holds no LoRA factors")
        config = _config(path, metadata, peft=any(layer.startswith("base_model.model.") for layer in layers))
        return {layer: _factors(layer, parts, config) for layer, parts in layers.items()}


def _config(path: Path, metadata: dict[str, str], peft: bool) -> dict[str, Any]:
    """PEFT's settings. diffusers keeps them in the header, each behind the name of its model."""
    if "lora_adapter_metadata" in metadata:
        return parse_json(metadata["lora_adapter_metadata"], "the header's lora_adapter_metadata")
    # A folder of LoRAs may hold a config that belongs to just one of them.
    names = [f"{path.stem}.adapter_config.json"] + ["adapter_config.json"] * (
        peft or path.name == _FILE_NAMES[0]
    )
    config = next((read_json(side) for side in map(path.with_name, names) if side.is_file()), None)
    if config is None and path.name == _FILE_NAMES[0]:
        raise ValueError("adapter_config.json, which holds this adapter's alpha, is not beside it")
    return config or {}


def _alpha_factor(layer: str, rank: int, config: dict[str, Any]) -> float:
    model = layer.partition(".")[0] + "."
    config = config | {
        key.removeprefix(model): value for key, value in config.items() if key.startswith(model)
    }
    start = str(config.get("init_lora_weights")).lower()
    if variants := [name for name in _VARIANTS if config.get(name)] + [start] * start.startswith(
        _BASE_CHANGING_STARTS
    ):
        raise ValueError(f"only plain LoRA is applied, and the adapter's config has {listing(variants)}")
    patterns = field(config, "alpha_pattern", dict, {})
    name = layer.removeprefix("base_model.model.") if layer.startswith("base_model.model.") else layer
    try:
        matches = [alpha for pattern, alpha in patterns.items() if _names(pattern, name, model)]
    except re.error as error:
        raise ValueError(f"alpha_pattern holds a bad pattern: {error}") from error
    alpha = matches[0] if matches else config.get("lora_alpha", rank)
    return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _names(pattern: str, layer: str, model: str) -> bool:
    """Whether a PEFT pattern, a regular expression for the end of a module's name, names the layer."""
    return any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in (layer, layer.removeprefix(model)))


def _factors(layer: str, parts: dict[str, Tensor], config: dict[str, Any]) -> Factors:
    if "down" not in parts or "up" not in parts:
        raise ValueError(f"{layer!r} has only {listing(parts)}, and needs both a down and an up factor")
    down, up = (t.flatten(1) if t.shape[2:] == (1, 1) else t for t in (parts["down"], parts["up"]))
    if down.dim() != 2 or up.dim() != 2 or up.shape[1] != len(down) or not len(down):
        raise ValueError(
            f"{layer!r} has factors {tuple(up.shape)} and {tuple(down.shape)}, which fit no linear layer"
        )
    factor = (
        parts["alpha"].item() / len(down) if "alpha" in parts else _alpha_factor(layer, len(down), config)
    )
    if not (
        math.isfinite(factor)
        and all(t.is_floating_point() and t.float().isfinite().all() for t in (down, up))
    ):
        raise ValueError(f"{layer!r} holds values that are not finite floats")
    return Factors(down, up, factor)
