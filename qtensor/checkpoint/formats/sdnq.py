"""SDNQ's INT8 files. Their rotation shows only in the side file."""

from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtensor.checkpoint.formats.affine import Extras, weight
from qtensor.checkpoint.formats.parts import (
    CODES,
    Found,
    Parts,
    matrix_shape,
    per_row,
    shaped,
    stems_of_codes,
)
from qtensor.checkpoint.jsontext import field
from qtensor.checkpoint.source import Source
from qtensor.checkpoint.stored import Stored, derive


def find(source: Source, pool: dict[str, Stored]) -> Found:
    for stem in stems_of_codes(pool, "scale"):
        yield stem + "weight", partial(_decode, source)


def _decode(source: Source, layer: Parts) -> Stored:
    codes, scale = layer.take("weight", (*CODES, torch.uint8)), layer.floats("scale")
    if (method := source.quantization_config.get("quant_method")) != "sdnq":
        if source.quantization_config:
            raise ValueError(f"unknown format: its side file has the quant_method {method!r:.80}, not 'sdnq'")
        if not scale.shape and codes.dtype in CODES:  # OneTrainer's layers; SDNQ's scales keep their axes
            return weight("onetrainer", codes, per_row(scale, matrix_shape(codes)[0]))
        raise ValueError(
            "it is an SDNQ layer, whose rotation only the model's quantization_config.json (or config.json) "
            "records; put that file beside the checkpoint"
        )
    config = _settings(source.quantization_config, layer.stem + "weight")
    if field(config, "use_codebook", bool, False):
        raise ValueError("SDNQ's codebooks are not supported")
    # Narrower codes are packed into uint8 too, and the side file may give any layer such a type.
    plain_uint8 = config.get("weights_dtype") == "uint8" and not config.get("modules_dtype_dict")
    if codes.dtype == torch.uint8 and not (plain_uint8 and "zero_point" in layer):
        raise ValueError("SDNQ's packed codes, of fewer than 8 bits, are not supported")
    matmul = field(config, "use_quantized_matmul", bool, False)
    if len(codes.shape) == 2 and scale.shape == (1, 1) and matmul:
        raise ValueError("with a single scale, SDNQ's file does not show whether the codes are transposed")
    transposed = len(codes.shape) == 2 and scale.shape == (1, codes.shape[1]) != (1, 1)
    rows = partial(_as_rows, transposed)
    expected = [(1, codes.shape[1])] if transposed else [(*codes.shape[:-1], 1), (1,) * len(codes.shape)]
    scale, offset = derive(rows, shaped(scale, "scale", *expected)), layer.optional("zero_point")
    codes = derive(rows, codes)
    N, K = matrix_shape(codes)
    offset = offset and derive(rows, shaped(offset, "zero_point", *expected))
    extras = _low_rank(layer, N, K)._replace(offset=offset)
    return weight("sdnq", codes, scale, weight_only=not matmul, rotation=_rotation(config, K), extras=extras)


def _as_rows(transposed: bool, tensor: Tensor) -> Tensor:
    if tensor.dim() not in (2, 3):
        raise ValueError(f"of SDNQ's layers qtensor reads the linear ones, got shape {tuple(tensor.shape)}")
    return tensor.t() if transposed else tensor.flatten(1)


def _low_rank(layer: Parts, N: int, K: int) -> Extras:
    if "svd_up" not in layer and "svd_down" not in layer:
        return Extras()
    up, down = layer.floats("svd_up"), layer.floats("svd_down")
    if up.shape[:1] != (N,):  # stored transposed for the INT8 product
        up, down = derive(torch.t, up), derive(torch.t, down)
    elif up.shape == (N, N):
        raise ValueError("its low-rank term has full rank, so the file does not show if it is transposed")
    rank = matrix_shape(up)[1]
    return Extras(up=shaped(up, "svd_up", (N, rank)), down=shaped(down, "svd_down", (rank, K)))


def _matches(pattern: str, key: str) -> bool:
    if pattern.startswith("."):
        return key.startswith(pattern[1:])
    wildcard = "*" in pattern and fnmatchcase(key, pattern.replace(".*", "*") + "*")
    return wildcard or pattern == key or pattern in key.split(".")


def _settings(config: dict[str, Any], key: str) -> dict[str, Any]:
    overrides = field(config, "modules_quant_config", dict, {})
    settings = config | next((field(overrides, name, dict) for name in overrides if _matches(name, key)), {})
    if any(_matches(str(name), key) for name in field(config, "modules_to_not_use_matmul", list, [])):
        settings["use_quantized_matmul"] = False
    return settings


def _rotation(config: dict[str, Any], K: int) -> int:
    if not field(config, "use_hadamard", bool, False):
        return 1
    limit = 1 << (min(K, field(config, "hadamard_group_size", int, 256)) - 1).bit_length()
    size = min(limit, K & -K)
    return size if size >= 4 else 1
