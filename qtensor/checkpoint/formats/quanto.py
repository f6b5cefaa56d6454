"""optimum-quanto's files, and WanGP's, which keep the map in the header and may be rotated."""

import base64
from functools import partial
from typing import Any

import torch

from qtensor.checkpoint.formats.affine import weight
from qtensor.checkpoint.formats.parts import CODES, Found, Parts, matrix_shape, per_row, shaped, stems_with
from qtensor.checkpoint.jsontext import field, parse_json
from qtensor.checkpoint.source import Source
from qtensor.checkpoint.stored import CPU, Stored, derive

MAP_KEY, TIES_KEY = "quantization_map_base64", "tied_weights_map_base64"
HEADER_KEYS = (MAP_KEY, TIES_KEY, "quantization_format")


def header_json(source: Source, name: str) -> dict[str, Any]:
    texts = [header[name] for header in source.headers if name in header]
    return {key: value for text in texts for key, value in parse_json(base64.b64decode(text), name).items()}


def find(source: Source, pool: dict[str, Stored]) -> Found:
    if stems := stems_with(pool, "weight._data"):
        names = "{}_map.json", "quantization_map.json", "quanto_qmap.json"
        layers = header_json(source, MAP_KEY) or source.side_file(*names) or {}
        for stem in stems:
            yield stem + "weight", partial(_decode, layers)


def _decode(layers: dict[str, Any], layer: Parts) -> Stored:
    config = field(layers, layer.stem[:-1], dict, {})
    qtype = field(config, "weights", str, "qint8")
    if qtype not in ("qint8", "qint8_convrot") and not qtype.startswith("qfloat8"):
        raise ValueError(f"unknown format {qtype!r:.80}")
    codes, scale = layer.take("weight._data", CODES), layer.floats("weight._scale")
    layer.drop("input_scale", "output_scale")
    if len(codes.shape) > 2:  # a convolution
        shaped(scale, "the scale", (), (codes.shape[0],) + (1,) * (len(codes.shape) - 1))
        return derive(lambda q, s: q.float() * s, codes, scale)
    rotation, rotated = 1, qtype == "qint8_convrot" or "convrot_group_size" in layer
    if rotated:
        size = layer.take("convrot_group_size", (torch.int32, torch.int64))
        rotation = int(shaped(size, "convrot_group_size", (), (1,)).read(CPU)) or 1
    # WanGP's ConvRot layers quantize their input whatever the map says.
    weight_only = not rotated and field(config, "activations", str, "none") == "none"
    scale = per_row(scale, matrix_shape(codes)[0])
    return weight(f"quanto {qtype}", codes, scale, weight_only=weight_only, rotation=rotation)
