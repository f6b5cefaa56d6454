"""`QTensorConfig` for diffusers' `from_pretrained` and `from_single_file`. Importing this registers it."""

import weakref
from collections import Counter
from importlib import import_module
from typing import Any

from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from diffusers.utils import is_transformers_available
from torch import Tensor

from qtensor.checkpoint.container import check_loaded
from qtensor.checkpoint.errors import blame
from qtensor.checkpoint.formats.markers import MARKER
from qtensor.checkpoint.models import refuse_adapters
from qtensor.integrations.huggingface import Choice, Method, Settings, flatten, refuse_disk, unflatten
from qtensor.quantize import dequantize_
from qtensor.tensor import QuantizedTensor

# The model of each quantizer, held apart from it: a cycle would keep a deleted model's memory.
_models: "weakref.WeakKeyDictionary[QTensorQuantizer, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


class QTensorConfig(Settings, QuantizationConfigMixin):
    """Quantize while loading. The arguments are those of `qtensor.quantize_`."""

    to_diff_dict = Settings.to_dict


class QTensorQuantizer(DiffusersQuantizer):
    """A float checkpoint is quantized one weight at a time; a quantized one is taken as it is."""

    pre_quantized: bool
    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False  # a layer's parts may lie in two shards

    def __init__(self, quantization_config: Settings, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.choice = Choice()
        self.awaited: Counter[str] = Counter()  # for each marked layer, the tensors still to come
        self.held: dict[str, Tensor] = {}

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        refuse_disk(device_map)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        marked = {_layer(key) for key in loaded_keys if key.endswith(MARKER)}
        self.awaited.update(_layer(key) for key in loaded_keys if _layer(key) in marked)
        self.pre_quantized = self.pre_quantized or bool(marked)
        parts = {f"{layer}.{name}" for layer in marked for name in (MARKER, "weight_scale")}
        return [key for key in loaded_keys if key not in parts]

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        metadata = getattr(state_dict, "metadata", {})
        with blame("the checkpoint"):
            check_loaded(state_dict, metadata)
        self.awaited.subtract(_layer(key) for key in state_dict)
        state = self.held | state_dict
        self.held = {key: state.pop(key) for key in [*state] if self.awaited[_layer(key)] > 0}
        return unflatten(state, metadata)

    def _process_model_before_weight_loading(self, model: Any, state_dict: Any = None, **kwargs: Any) -> None:
        if state_dict is not None:  # from_single_file, which cannot know beforehand
            self.pre_quantized = any(isinstance(value, QuantizedTensor) for value in state_dict.values())
        if not self.pre_quantized:
            self.choice = Choice.of(model, self.quantization_config)

    def check_if_quantized_param(
        self, model: Any, value: Tensor, key: str, *args: Any, **kwargs: Any
    ) -> bool:
        return isinstance(value, QuantizedTensor) or key in self.choice

    def check_quantized_param_shape(self, key: str, expected: Tensor, value: Tensor) -> None:
        raise ValueError(f"{key!r} has shape {tuple(value.shape)} in the file, not {tuple(expected.shape)}")

    def create_quantized_param(
        self, model: Any, value: Tensor, key: str, device: Any, *args: Any, **kwargs: Any
    ) -> None:
        module, _, attribute = key.rpartition(".")
        setattr(model.get_submodule(module), attribute, self.choice.parameter(key, value, device))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        # Without this, a model from a single file would be saved as if it were float.
        model.register_to_config(quantization_config=self.quantization_config)
        _models[self] = weakref.ref(model)
        return model

    def get_state_dict_and_metadata(self, state_dict: dict[str, Tensor], **kwargs: Any) -> tuple[Any, Any]:
        if self in _models and (model := _models[self]()) is not None:
            refuse_adapters(model)
        return flatten(state_dict, portable=True), {}

    def _dequantize(self, model: Any) -> Any:
        dequantize_(model)
        return model


def _layer(key: str) -> str:
    return key.rpartition(".")[0]


auto.AUTO_QUANTIZER_MAPPING[Method.QTENSOR.value] = QTensorQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.QTENSOR.value] = QTensorConfig
if is_transformers_available():  # a pipeline's text encoders
    import_module("qtensor.integrations.transformers")
