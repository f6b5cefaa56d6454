"""`qtensor doctor`."""

import platform
import time
from collections.abc import Callable
from importlib import metadata

import torch
import torch.nn.functional as F

from qtensor import backends
from qtensor.tensor import QuantizedTensor

_PACKAGES = ("qtensor-int8", "torch", "triton", "triton-windows", "triton-rocm", "safetensors")
_TOLERANCE = 0.02  # ConvRot on Gaussian data is within about 1.3%, with rounding to bf16


def doctor() -> int:
    """Print what a bug report needs. The status is 1 if a device gives a wrong answer, or none."""
    versions = {d.name: d.version for name in _PACKAGES for d in metadata.distributions(name=name)}
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(
        ", ".join(f"{name} {version}" for name, version in (versions | {"torch": torch.__version__}).items())
    )
    healthy = True
    for name, status in backends.status().items():
        device = torch.device(name)
        print(f"\n{name}: {_describe(device)}\n  backend: {status}", flush=True)
        try:
            error = _known_answer_error(device)
            healthy &= error < _TOLERANCE
            print(f"  known answer: {'ok' if error < _TOLERANCE else 'WRONG'}, {error:.2%} from float")
            print(f"  timing: {_timing(device)}")
        except Exception as failure:  # whatever it is, the report should hold it and go on
            healthy = False
            print(f"  FAILED: {type(failure).__name__}: {failure}")
    return 0 if healthy else 1


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if device.type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()}, {capability}, {torch.get_num_threads()} threads"
    return device.type


def _known_answer_error(device: torch.device) -> float:
    """A whole layer on `device`, from quantizing to the bias, against float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    x, w, bias = (torch.randn(shape, generator=generator) for shape in ((77, 512), (320, 512), (320,)))
    expected = F.linear(x.double(), w.double(), bias.double())
    got = F.linear(x.to(device), QuantizedTensor.from_float(w.to(device)), bias.to(device))
    return ((got.cpu() - expected).norm() / expected.norm()).item()


def _timing(device: torch.device) -> str:
    M, K, N = (4096, 3072, 12288) if device.type == "cuda" else (256, 1024, 1024)
    x, w = (torch.randn(rows, K, dtype=torch.bfloat16, device=device) for rows in (M, N))
    qw = QuantizedTensor.from_float(w)
    bf16, int8 = _seconds(lambda: F.linear(x, w), device), _seconds(lambda: F.linear(x, qw), device)
    return f"M={M} K={K} N={N}: bf16 {bf16 * 1e3:.2f} ms, INT8 {int8 * 1e3:.2f} ms, {bf16 / int8:.2f}x"


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """The best of a few batches. The first also compiles."""
    calls, times = 10 if device.type == "cuda" else 1, []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return min(times)
