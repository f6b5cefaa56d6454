"""Copy this folder into ComfyUI's `custom_nodes`, and its INT8 layers run on qtensor. It adds no nodes."""

from qtensor.integrations.comfy_kitchen import register

register()

NODE_CLASS_MAPPINGS: dict[str, type] = {}
