"""The `torch.compile` pass that folds a layer's neighbours into it. Results are right without it."""

from qtensor.fusion.hook import set_enabled

__all__ = ["set_enabled"]
