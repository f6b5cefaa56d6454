"""Reading the checkpoints of many tools, and writing one format."""

from qtensor.checkpoint.errors import CheckpointError
from qtensor.checkpoint.load import load_, load_state_dict
from qtensor.checkpoint.save import save

__all__ = ["CheckpointError", "load_", "load_state_dict", "save"]
