"""From any checkpoint to an INT8 one, a layer at a time and without the model's code."""

import re
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from qtensor.checkpoint.catalog import Catalog, is_layer, layer_name, layer_report, read_catalog
from qtensor.checkpoint.errors import CheckpointError, blame
from qtensor.checkpoint.formats.native import with_activations
from qtensor.checkpoint.formats.parts import FLOATS
from qtensor.checkpoint.source import PathLike, index_path, open_source
from qtensor.checkpoint.stored import CPU, Stored, as_dtype, derive, group_ties
from qtensor.checkpoint.writer import destination, write
from qtensor.layers import MIN_SIDE, Patterns, checked_patterns
from qtensor.layouts import BlockWiseINT8, ConvRot, Layout
from qtensor.report import LayerReport, Report
from qtensor.tensor import QuantizedTensor

_BLOCK_LIST = re.compile(r"(blocks?|layers?|(^|\.)h)\.\d+\.", re.IGNORECASE)
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
# Anywhere in a name: embedders, heads and autoencoders. In its last part: tables, norms and routers.
_SPARED = re.compile(
    r"embed|(^|[._])(head|heads|vae|first_stage_model)\.|lora"
    r"|(emb|norm|bias|table|router|head)[^.]*$|(^|\.)(wte|wpe|ln_?\w*)$|(moe|mlp|feed_forward)\.gate$",
    re.IGNORECASE,
)


def convert(
    source: PathLike,
    target: PathLike,
    layout: Layout | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    activations: str | None = None,
    device: torch.device | str | None = None,
    max_shard_size: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    verify: bool = True,
) -> Report:
    """Write `source`, a file, a sharded index or a folder, to `target` with its linear layers in INT8.

    Float layers take `layout`, by default `ConvRot()`. Quantized ones keep their codes unless a `layout` is
    given or ComfyUI could not read them. `include` replaces the default choice of layers.
    """
    path = destination(target)
    if not overwrite and not dry_run and (path.exists() or index_path(path).exists()):
        raise FileExistsError(f"{path} exists already; --force (overwrite=True) replaces it")
    catalog = read_catalog(open_source(source, verify)).whole()
    work = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    tensors, rows = dict(catalog.tensors), []
    for stored, (keys, reason) in _choose(catalog, include, exclude).items():
        with blame(catalog.name, keys[0]):
            new = _converted(stored, None if reason else _target_layout(stored, layout), catalog.dtype)
        new = new if activations is None else with_activations(new, activations)
        tensors |= dict.fromkeys(keys, _on(work, new))
        rows.append(_row(keys[0], stored, new, reason))
    if not any(row.layout for row in rows):
        raise CheckpointError(
            f"{catalog.name}: no layer would be INT8; layers outside repeated blocks need --include, and "
            f"are named like {[row.name for row in rows[:3]]}"
        )
    if not dry_run:
        write(tensors, path, catalog.metadata, max_shard_size)
    return Report(tuple(rows))


def _choose(catalog: Catalog, include: Patterns, exclude: Patterns) -> dict[Stored, tuple[list[str], str]]:
    """For each layer, its keys and the reason, if any, to leave it as it is."""
    layers = {
        stored: keys for stored, keys in group_ties(catalog.tensors).items() if is_layer(keys[0], stored)
    }
    every = [layer_name(key) for keys in layers.values() for key in keys]
    included = None if include is None else checked_patterns(include, every, "include")
    excluded = checked_patterns(exclude, every, "exclude")
    repeats = Counter(_INDEX.sub("*", name) for name in every)

    def reason(stored: Stored, names: list[str]) -> str:
        if len(stored.shape) != 2 or 0 in stored.shape or not stored.dtype.is_floating_point:
            return "no float matrix"
        if any(fnmatchcase(name, pattern) for name in names for pattern in excluded):
            return "excluded"
        if included is not None:
            return "" if any(fnmatchcase(name, p) for name in names for p in included) else "not included"
        if stored.format:
            return ""
        if min(stored.shape) < MIN_SIDE:
            return f"a side is under {MIN_SIDE}"
        if any(_SPARED.search(name) for name in names):
            return "an embedding, a norm, a head or the like"
        repeated = all(repeats[_INDEX.sub("*", name)] > 1 or _BLOCK_LIST.search(name) for name in names)
        return "" if repeated else "outside the repeated blocks"

    return {stored: (keys, reason(stored, [*map(layer_name, keys)])) for stored, keys in layers.items()}


def _target_layout(stored: Stored, layout: Layout | None) -> Layout | None:
    """The layout to quantize to, or `None` to keep the codes."""
    w = stored.template
    if not isinstance(w, QuantizedTensor):
        return (layout or ConvRot()).resolve(w.shape[1])
    if w.transposed or (layout is None and not isinstance(w.qlayout, BlockWiseINT8)):
        return None
    wanted = replace(layout or ConvRot(), activations=w.qlayout.activations).resolve(w.shape[1])
    return None if wanted == w.qlayout else wanted


def _converted(stored: Stored, layout: Layout | None, dtype: torch.dtype) -> Stored:
    dtype = stored.dtype if stored.dtype in FLOATS and not stored.format else dtype
    if layout is None:
        return derive(lambda w: as_dtype(w, dtype), stored) if stored.format else stored

    def quantize(w: Tensor) -> Tensor:
        return as_dtype(QuantizedTensor.from_float(w, layout), dtype)

    return replace(derive(quantize, stored), requantized=True)


def _row(key: str, old: Stored, new: Stored, reason: str) -> LayerReport:
    before = replace(old, requantized=new.requantized)
    return layer_report(key, before, new.template, "" if old.format else reason)


def _on(device: torch.device, stored: Stored) -> Stored:
    """Read on `device` where there is arithmetic to do, and return the result on the CPU."""
    return replace(stored, read=lambda _: stored.read(device).to(CPU)) if stored.requantized else stored
