"""LoRAs that run beside the INT8 codes and leave them untouched."""

from qtensor.lora.apply import load_lora_, set_lora_strength_, unload_lora_

__all__ = ["load_lora_", "set_lora_strength_", "unload_lora_"]
