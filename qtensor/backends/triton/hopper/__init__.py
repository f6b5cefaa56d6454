"""The GEMMs for sm_90, in Gluon. 4608 × 12288 × 3072 takes 264 µs here, and 325 in the pointer kernel."""

from qtensor.backends.triton.hopper.host import few_rows, gemm, swaps, takes

__all__ = ["few_rows", "gemm", "swaps", "takes"]
