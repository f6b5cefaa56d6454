"""qtensor as the first backend of comfy-kitchen's `int8_linear`, through which ComfyUI runs INT8 layers."""

import sys
from collections.abc import Mapping
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen.constraints import FunctionConstraints, ValidationResult
from torch import Tensor

from qtensor import ops
from qtensor.backends import selection
from qtensor.backends.operands import GATED, BackendError

NAME = "qtensor"
_ACTIVATIONS = (None, "none", "gelu_tanh", "swiglu", "situ", "rms_norm")
_OPTIONAL = ("bias", "input_act_weight", "residual", "residual_scale")


def register() -> None:
    """Put qtensor ahead of comfy-kitchen's own backends. They still get the calls that it declines."""
    constraints = FunctionConstraints(call_rules=(_accepts,))
    comfy_kitchen.registry.register(NAME, sys.modules[__name__], {"int8_linear": constraints})
    others = [name for name in comfy_kitchen.registry.selection_state()[0] if name != NAME]
    comfy_kitchen.set_backend_priority([NAME, *others])


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    """comfy-kitchen's function, with its arguments and their meanings."""
    xs = list(x.chunk(2, -1)) if input_act in GATED else [x]
    norm_weight = input_act_weight if input_act == "rms_norm" else None
    group_size = convrot_groupsize if convrot else 1
    source = ops.Input(
        xs, input_act or "none", norm_weight, input_act_eps, None, None, group_size, "row", out_dtype
    )
    scale = weight_scale if weight_scale.dtype == torch.float32 else weight_scale.float()
    operands = ops.Weight(weight, scale if scale.shape[1:] == (1,) else scale.reshape(-1, 1), bias)
    epilogue = (None, None) if residual is None else (residual.to(out_dtype), residual_scale)
    return ops.linear(*source, None, list(operands), *epilogue)[0]


def _accepts(call: Mapping[str, Any]) -> ValidationResult:
    """Decline what qtensor would not speed up, and what comfy-kitchen would reject or first have to move."""
    x, weight, scale = call["x"], call["weight"], call["weight_scale"]
    bias, norm_weight, residual, residual_scale = optional = [call.get(name) for name in _OPTIONAL]
    floats = [tensor for tensor in (x, *optional) if tensor is not None]
    if any(tensor.device != x.device for tensor in (weight, scale, *floats)):
        return ValidationResult.fail("x", "the operands are on several devices")
    if any(tensor.dtype not in ops.DTYPES for tensor in floats) or call["out_dtype"] not in ops.DTYPES:
        return ValidationResult.fail("x", "qtensor computes in float32, bfloat16 and float16")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in floats):
        return ValidationResult.fail("x", "a gradient is needed")
    if (
        weight.dim() != 2
        or weight.shape[1] % 16
        or weight.stride(1) != 1
        or scale.numel() not in (1, len(weight))
    ):
        return ValidationResult.fail("weight", "the fast kernels take dense rows of a multiple of 16 codes")
    act = call.get("input_act")
    incomplete = (act == "rms_norm" and norm_weight is None) or (
        residual is not None and residual_scale is None
    )
    if act not in _ACTIVATIONS or incomplete or (bias is not None and bias.dim() != 1):
        return ValidationResult.fail("input_act", "the arguments are not a combination that qtensor knows")
    if not _has_integer_gemm(x.device):
        return ValidationResult.fail("x", f"qtensor has no fast INT8 path on {x.device}")
    return ValidationResult.ok()


def _has_integer_gemm(device: torch.device) -> bool:
    try:
        backend: Any = selection.select(device) if device.type in ("cpu", "cuda") else None
    except BackendError:
        return False
    return backend is not None and (
        backend.name == "triton" or (device.type == "cpu" and not backend.int_mm_problem)
    )
