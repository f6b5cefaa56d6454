"""The GEMM for sm_90, in Gluon. At 4608 × 12288 × 3072 it takes 264 µs, and the pointer kernel 325."""

from qtensor.backends.triton.hopper.host import gemm, swaps, takes

__all__ = ["gemm", "swaps", "takes"]
