"""`QTensorConfig` for transformers' `from_pretrained`. Importing this registers it."""

from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qtensor.checkpoint.formats.markers import MARKER
from qtensor.checkpoint.models import refuse_adapters
from qtensor.checkpoint.stored import as_dtype
from qtensor.integrations.huggingface import Choice, Method, Settings, flatten, refuse_disk, unflatten
from qtensor.quantize import dequantize_
from qtensor.tensor import QuantizedTensor


@register_quantization_config(Method.QTENSOR.value)
class QTensorConfig(Settings, QuantizationConfigMixin):
    """Quantize while loading. The arguments are those of `qtensor.quantize_`."""


class _Quantize(ConversionOps):
    def __init__(self, choice: Choice) -> None:
        self.choice = choice

    def convert(self, tensors: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        values = {key: value[0] if isinstance(value, list) else value for key, value in tensors.items()}
        return {key: self.choice.parameter(key, w) if key in self.choice else w for key, w in values.items()}


class _Assemble(ConversionOps):
    """A saved layer from its marker, scale and codes."""

    hf_quantizer = True  # tells transformers not to cast the scale

    def convert(
        self, tensors: dict[str, Any], full_layer_name: str, model: Any, **kwargs: Any
    ) -> dict[str, Tensor]:
        key, layer = full_layer_name, full_layer_name.rpartition(".")[0]
        parts = {f"{layer}.{name.rpartition('.')[2]}": values[0] for name, values in tensors.items()}
        dtype, device = model.get_parameter(key).dtype, next(iter(parts.values())).device
        if dtype == torch.float16 and any(
            f".{name}." in f".{key}" for name in model._keep_in_fp32_modules or ()
        ):
            dtype = torch.float32
        return {key: Choice().parameter(key, as_dtype(unflatten(parts, {})[key], dtype), device)}


@register_quantizer(Method.QTENSOR.value)
class QTensorQuantizer(HfQuantizer):
    """A float checkpoint is quantized one weight at a time; a quantized one is taken as it is."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Settings, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.choice = Choice()

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        refuse_disk(device_map)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            self.choice = Choice.of(model, self.quantization_config)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.choice

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self.choice)

    def get_weight_conversions(self) -> list[WeightConverter]:
        # The codes need no pattern, which would catch float weights too: their key is the target, so they
        # join the converter that the marker, sorted before them, has started.
        return [WeightConverter([MARKER, "weight_scale"], "weight", [_Assemble()])]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        model._weight_conversions = []  # save under the model's own keys: codes cannot be converted back
        return model

    def is_serializable(self, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any, **kwargs: Any
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        refuse_adapters(model)
        state, first = model.state_dict(), dict(model.named_parameters())
        state = {k: v for k, v in state.items() if k in first or not isinstance(v, QuantizedTensor)}  # ties
        # transformers only warns about a method that it does not know. It does fail on the shape of
        # qtensor's own form, where it would take ComfyUI's codes for weights.
        return flatten(state, portable=False), {}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dequantize_(model)
        return model
