"""The operations that a `QuantizedTensor` does on its codes. Importing these fills the dispatch tables."""

from qtensor.handlers import assignment, copies, distributed, matmul, memory, views, writes

__all__ = ["assignment", "copies", "distributed", "matmul", "memory", "views", "writes"]
