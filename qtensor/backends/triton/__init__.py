"""The backend on Triton kernels."""

from qtensor.backends.triton.backend import Triton

__all__ = ["Triton"]
