"""The kernels, on plain tensors, and the choice among them."""

from qtensor.backends.scratch import scratch_limit, set_scratch_limit
from qtensor.backends.selection import status, use_backend

__all__ = ["scratch_limit", "set_scratch_limit", "status", "use_backend"]
