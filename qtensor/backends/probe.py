"""The known-answer check that a backend passes before it is trusted on a device."""

import torch

from qtensor.backends import formulas
from qtensor.backends.operands import Backend, BackendError, Codes, Epilogue, Part, Product, Prologue

_K, _GROUP = 512, 256


def check(backend: Backend, device: torch.device) -> None:
    """Quantize and multiply saturated codes, with few rows and with many. Raises `BackendError`."""
    # Input and weight share signs that never repeat, so a kernel that pairs the wrong columns sums less.
    signs = torch.arange(_K, device="cpu") ** 2 % 1021 % 2 * 2 - 1
    unrotated = formulas.rotate(signs.float()[None], _GROUP)  # exact in bf16
    for M, N in [(3, 32), (2048, 2048)] if device.type == "cuda" else [(3, 32)]:
        x = torch.arange(M, device="cpu")[:, None] % 5 - 2
        w = (torch.tensor([[127], [-128], [1], [-37]], device="cpu") * signs).clamp(max=127).repeat(N // 4, 1)
        expected = (x * (w * signs).sum(1) + 1).float()

        rows, qdata = (x * unrotated).to(device, torch.bfloat16)[None], w.to(device, torch.int8)
        scale = rows.new_ones(N, 1, dtype=torch.float32)
        codes = Codes(qdata.new_zeros(M, 1, _K), scale.new_zeros(M, 1, 1))
        out = rows.new_zeros(M, N)
        backend.quantize(Prologue((Part("none", rows),)), _GROUP, codes)
        backend.gemm(codes, [Product(qdata, scale, out, rows.new_ones(N))], Epilogue())

        got = out.float().cpu()
        wrong = ~torch.isclose(got, expected, rtol=0.02)
        if wrong.any():
            raise BackendError(
                f"it gave {got[wrong][0]:g} for {expected[wrong][0]:g} in the known-answer check"
            )
