"""`weight` with `weight_scale` and no marker: compressed-tensors, and early ComfyUI converters."""

import re
from functools import partial
from typing import Any

from qtensor.checkpoint.formats.affine import Extras, weight
from qtensor.checkpoint.formats.markers import HEADER_KEY, MARKER
from qtensor.checkpoint.formats.parts import (
    CODES,
    Found,
    Parts,
    matrix_shape,
    per_block,
    per_row,
    stems_of_codes,
    stems_with,
)
from qtensor.checkpoint.jsontext import field
from qtensor.checkpoint.source import Source
from qtensor.checkpoint.stored import Stored


def find(source: Source, pool: dict[str, Stored]) -> Found:
    marked = HEADER_KEY in source.metadata or bool(stems_with(source.tensors, MARKER))
    for stem in stems_of_codes(pool, "weight_scale"):
        yield stem + "weight", partial(_decode, source, marked)


def _decode(source: Source, marked: bool, layer: Parts) -> Stored:
    if marked:
        raise ValueError("its marker is missing while other layers have one, so its rotation is unknown")
    config = source.quantization_config
    format, scheme = "unmarked", {"input_activations": True}
    if config:
        if (method := config.get("quant_method")) != "compressed-tensors":
            raise ValueError(f"unknown format: its side file has the quant_method {method!r:.80}")
        if config.get("transform_config"):
            raise ValueError("its transform_config names a rotation that qtensor cannot undo")
        format, scheme = "compressed-tensors", _scheme(config, layer.stem[:-1])
    codes, settings = layer.take("weight", CODES), field(scheme, "weights", dict, {})
    N, K = matrix_shape(codes)

    def grid(part: Stored) -> Stored:
        if settings.get("strategy") == "group":
            return per_block(part, N, K, 1, field(settings, "group_size", int))
        if settings.get("strategy") == "block":
            return per_block(part, N, K, *field(settings, "block_structure", list))
        return per_row(part, N, "weight_scale")

    scale, zero_point = grid(layer.floats("weight_scale")), layer.optional("weight_zero_point")
    if zero_point is None and not field(settings, "symmetric", bool, True):
        raise ValueError("its zero point is missing")
    layer.drop("input_scale", "input_zero_point", "output_scale", "output_zero_point")
    extras = Extras(zero_point=zero_point and grid(zero_point))
    return weight(format, codes, scale, weight_only=not scheme.get("input_activations"), extras=extras)


def _scheme(config: dict[str, Any], name: str) -> dict[str, Any]:
    """The group that targets the layer: by name, else by pattern, else by class."""
    groups = field(config, "config_groups", dict)
    if len(groups) == 1:
        return field(groups, next(iter(groups)), dict)
    targets = {str(target): group for group in groups.values() for target in field(group, "targets", list)}
    try:
        patterns = [target for target in targets if target.startswith("re:") and re.match(target[3:], name)]
    except re.error as error:
        raise ValueError(f"a target in config_groups is no valid pattern: {error}") from error
    for target in (name, *patterns, "Linear"):
        if target in targets:
            return targets[target]
    raise ValueError("none of the config_groups targets it")
