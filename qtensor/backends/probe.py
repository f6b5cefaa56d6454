"""The known-answer check that a backend passes before it is trusted on a device."""

import torch

from qtensor.backends.operands import Backend, BackendError, Codes, Epilogue, Part, Product, Prologue

_K, _GROUP = 512, 256


def check(backend: Backend, device: torch.device) -> None:
    """Quantize and multiply saturated codes, with few rows and with many. Raises `BackendError`."""
    for M, N in [(3, 32), (2048, 2048)] if device.type == "cuda" else [(3, 32)]:
        # The rotation leaves a constant row as it is, so each output is x · w · K + bias.
        x = torch.arange(M, device="cpu") % 5 - 2.0
        w = torch.tensor([127, -128, 1, -37], device="cpu").repeat(N // 4)
        expected = (x[:, None] * w * _K + 1).float()

        rows = x.to(device, torch.bfloat16)[None, :, None].repeat(1, 1, _K)
        qdata = w.to(device, torch.int8)[:, None].repeat(1, _K)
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
