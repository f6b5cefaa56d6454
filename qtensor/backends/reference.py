"""The backend in plain PyTorch: the specification of the kernels, and the path for devices without Triton."""

import warnings
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from qtensor.backends import formulas, replay
from qtensor.backends.operands import BLOCK, EXACT_SPAN, Codes, Epilogue, Heads, Part, Product, Prologue
from qtensor.backends.scratch import row_chunks, scratch_limit, take

# Sums of codes overflow fp16 unless the input is first scaled by this. K then may reach EXACT_SPAN / 2.
_FP16_SHIFT = 2.0**-14


class Reference:
    """Multiplies with `torch._int_mm` where that is right and fast, else in the output's float dtype."""

    name = "reference"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.int_mm_problem = _int_mm_problem(device)

    @property
    def detail(self) -> str:
        return f"float GEMM: {self.int_mm_problem}" if self.int_mm_problem else "torch._int_mm"

    def chunk_rows(self, M: int, row_bytes: int) -> int:
        return scratch_limit() // 2 // row_bytes  # the other half is for tiles

    def _tile_elements(self) -> int:
        """The size of a temporary. A CPU is up to ten times faster while they stay in its cache."""
        bound = scratch_limit() // 64
        return min(bound, 2**19) if self.device.type == "cpu" else bound

    def quantize(self, prologue: Prologue, group_size: int, codes: Codes) -> None:
        replay.abandon()
        batch, tokens, _ = prologue.parts[0].x.shape
        K = codes.qdata.shape[-1]
        with torch.autocast(self.device.type, enabled=False):
            for grid, rows in row_chunks(batch, tokens, self._tile_elements() // K):
                x = formulas.activate(take(prologue, grid)).reshape(-1, K)
                _round(formulas.rotate(x, group_size), take(codes, rows))

    def dequantize(self, qdata: Tensor, scale: Tensor, group_size: int, out: Tensor) -> None:
        N, K = qdata.shape
        with torch.autocast(self.device.type, enabled=False):
            for _, rows in row_chunks(1, N, self._tile_elements() // K):
                out[rows] = formulas.rotate(qdata[rows].float().mul_(scale[rows]), group_size)

    def rotary(self, heads: Heads, start: int, out: Tensor) -> None:
        replay.abandon()
        tokens = slice(start, start + heads.x.shape[1])
        x = formulas.activate(Prologue((Part("rms_norm", heads.x),), heads.eps, heads.weight))
        out[:, tokens] = formulas.turn_pairs(x, heads.cos[:, tokens], heads.sin[:, tokens])

    def gemm(self, codes: Codes, products: list[Product], epilogue: Epilogue) -> None:
        replay.abandon()
        M, planes, K = codes.qdata.shape
        batch, tokens = (1, M) if epilogue.residual is None else epilogue.residual.shape[:2]
        height = min(M, 1024)
        width = self._tile_elements() // (height * planes)
        if self.int_mm_problem or codes.qdata.is_floating_point() or self.device.type != "cpu":
            width = min(width, 4 * self._tile_elements() // K)  # the weight's slice may be copied
        width = max(width // 16 * 16, 16)
        with torch.autocast(self.device.type, enabled=False):
            for product in products:
                for grid, rows in row_chunks(batch, tokens, height):
                    for n in range(0, len(product.qdata), width):
                        self._tile(
                            take(codes, rows), product, take(epilogue, grid), rows, slice(n, n + width)
                        )

    def _tile(self, codes: Codes, product: Product, epilogue: Epilogue, rows: slice, cols: slice) -> None:
        y = self._scaled_product(codes, product.qdata[cols], product.scale[cols], product.out.dtype)
        if product.hidden is not None and product.up is not None:
            y.addmm_(product.hidden[rows].float(), product.up[cols].float().t())
        if product.bias is not None:
            y += product.bias[cols].float()
        if epilogue.scale is not None:
            y *= epilogue.scale[..., cols].flatten(0, 1).float()
        if epilogue.residual is not None:
            y += epilogue.residual[..., cols].flatten(0, 1).float()
        product.out[rows, cols] = y

    def _scaled_product(self, codes: Codes, qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """Sum, in fp32, over the spans of K in which both scales are constant."""
        M, planes, K = codes.qdata.shape
        x, x_scale = codes.qdata.flatten(0, 1), codes.scale.flatten(0, 1)
        x_block, w_block = BLOCK if x_scale.shape[1] > 1 else K, K // scale.shape[1]
        edges = sorted({K, *range(0, K, x_block), *range(0, K, w_block), *range(0, K, EXACT_SPAN // 2)})
        total = None
        for start, end in pairwise(edges):
            y = self._dot(x[:, start:end], qdata[:, start:end], dtype)
            y.mul_(scale[:, start // w_block])
            if x_scale.shape[1]:
                y.mul_(x_scale[:, start // x_block, None])
            total = y if total is None else total.add_(y)
        assert total is not None
        return total if planes == 1 else total.view(M, planes, -1).sum(1)

    def _dot(self, x: Tensor, w: Tensor, dtype: torch.dtype) -> Tensor:
        """`x · wᵀ` of codes, as fp32. Float sums of whole codes are exact, so slicing changes no bit."""
        if x.is_floating_point():
            dtype = x.dtype
        elif not self.int_mm_problem:
            try:
                return _int_mm(x, w).float()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.int_mm_problem = f"torch._int_mm raised {error!r}"
                warnings.warn(f"qtensor on {self.device} now uses a {self.detail}", stacklevel=2)
        if dtype == torch.float16:
            return F.linear(x.to(dtype) * _FP16_SHIFT, w.to(dtype)).float().div_(_FP16_SHIFT)
        return F.linear(x.to(dtype), w.to(dtype)).float()


def _round(x: Tensor, codes: Codes) -> None:
    """Quantize fp32 rows into `codes`, whose shape and dtype tell the mode."""
    M, planes, K = codes.qdata.shape
    blocks = codes.scale.shape[-1]
    if not blocks:
        codes.qdata[:, 0] = x
        return
    x = F.pad(x, (0, -K % BLOCK)).view(M, blocks, BLOCK) if blocks > 1 else x[:, None]
    scale = formulas.absmax_scale(x)
    x = (x / scale).view(M, -1)[:, :K]
    codes.scale[:, 0] = scale[..., 0]
    if planes == 2:
        codes.qdata[:, 1] = ((x - x.round()) * 254).round_()
        codes.scale[:, 1] = scale[..., 0] / 254
    codes.qdata[:, 0] = x if codes.qdata.is_floating_point() else x.round_()


def _int_mm(x: Tensor, w: Tensor) -> Tensor:
    """`x · wᵀ` in int32. cuBLAS takes only dense, aligned operands of more than 16 rows."""
    M, N, K = len(x), len(w), x.shape[1]
    if x.device.type != "cpu":
        x = F.pad(x, (0, -K % 16, 0, -M % 32))
        w = F.pad(w, (0, -K % 16, 0, -N % 16)) if K % 16 or N % 16 or w.storage_offset() % 16 else w
    elif min(M, N, K) == 1:
        # oneDNN reads the stride of an axis of length 1, which PyTorch leaves arbitrary.
        x, w = (t.contiguous().view(-1).view(t.shape) for t in (x, w))
        if K == 1:
            return x.int() * w.int().t()
    return torch._int_mm(x.contiguous(), w.contiguous().t())[:M, :N]


def _int_mm_problem(device: torch.device) -> str | None:
    """Why `torch._int_mm` is not to be used on this device, if there is a reason."""
    if device.type == "cpu" and not torch.cpu.get_capabilities().get("avx512_vnni"):
        return "torch._int_mm is slow on a CPU without AVX-512 VNNI"
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    saturated = torch.tensor([127, -128] * 16, dtype=torch.int8, device=device)[:, None].repeat(1, 64)
    try:
        got = _int_mm(saturated, saturated)[0, :2].tolist()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"torch._int_mm raised {error!r}"
    expected = [127 * 127 * 64, -127 * 128 * 64]
    return None if got == expected else f"torch._int_mm gave {got} for {expected}"
