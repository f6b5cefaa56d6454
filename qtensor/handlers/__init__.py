"""The operations that a `QuantizedTensor` does on its codes. Importing these fills the dispatch tables."""

from qtensor.handlers import copies, matmul, memory, views, writes

__all__ = ["copies", "matmul", "memory", "views", "writes"]
