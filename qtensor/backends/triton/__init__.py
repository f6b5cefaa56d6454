"""The backend on Triton kernels."""
