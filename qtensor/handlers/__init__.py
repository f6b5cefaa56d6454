"""The operations that a `QuantizedTensor` does on its codes. Importing these fills the dispatch tables."""

from qtensor.handlers import matmul, views

__all__ = ["matmul", "views"]
