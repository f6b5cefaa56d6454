"""Every kernel, compiled for each supported GPU without running it."""

import inspect
import re
from functools import partial

import pytest
import torch

from qtensor.backends.operands import Codes, Epilogue, Part, Product, Prologue
from qtensor.backends.plan import Card, Plan
from qtensor.backends.reference.rotary import Heads, Segment
from qtensor.ops.rotary import expanded

triton = pytest.importorskip("triton")

from qtensor.backends.triton import dequantizer, gemm, quantizer, rotary, schedule, split_gemm  # noqa: E402
from qtensor.backends.triton.hopper import gemm as hopper  # noqa: E402
from qtensor.backends.triton.hopper.strips import strips_kernel  # noqa: E402
from qtensor.backends.triton.tiles import ROW_CLASSES  # noqa: E402
from tests.backends.aot import compile_for  # noqa: E402

# Shared memory that one program may use, in KiB, and the instructions that multiply INT8 on tensor cores.
TARGETS = {
    80: (163, ["mma.sync.aligned.m16n8k32"]),
    86: (99, ["mma.sync.aligned.m16n8k32"]),
    89: (99, ["mma.sync.aligned.m16n8k32"]),
    90: (227, ["mma.sync.aligned.m16n8k32", "k32.s32.s8.s8"]),
    100: (227, ["mma.sync.aligned.m16n8k32", "tcgen05.mma"]),
    120: (99, ["mma.sync.aligned.m16n8k32"]),
    "gfx1100": (64, ["v_wmma_i32"]),
    "gfx1201": (64, ["v_wmma_i32"]),
    "gfx942": (64, ["v_mfma_i32"]),
}
M, N, K = 256, 512, 3072
CPU = torch.device("cpu")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")  # as the placeholders of a plan are


def codes(mode):
    planes, blocks = 1 + (mode == "two_pass"), {"block": K // 128, "float": 0}.get(mode, 1)
    qdata = empty(M, planes, K, dtype=torch.bfloat16 if mode == "float" else torch.int8)
    return Codes(qdata, empty(M, planes, blocks, dtype=torch.float32))


def every_tile(arch, *operands, processors=128):
    kernel = hopper if arch == 90 else gemm
    return schedule.every_tile(kernel.table, kernel.launch, Card(CPU, arch, processors), *operands)


def assembly(launch, arch):
    kernel = compile_for(launch, arch)
    assert kernel.metadata.shared <= TARGETS[arch][0] * 1024
    return kernel.asm["ptx" if isinstance(arch, int) else "amdgcn"]


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("mode", ["row", "block", "two_pass", "float", "blockwise"])
def test_every_tile_fits_and_uses_tensor_cores(arch, mode):
    scale = empty(N, K // 128 if mode == "blockwise" else 1, dtype=torch.float32)
    adapter = (empty(M, 32), empty(N, 32)) if mode == "row" else ()
    product = Product(empty(N, K, dtype=torch.int8), scale, empty(M, N), empty(N), *adapter)
    epilogue = Epilogue(empty(2, M // 2, N), empty(2, 1, N).expand(2, M // 2, N))
    launches = every_tile(arch, codes(mode), product, epilogue)
    assert any(launch.kernel.is_gluon() for launch in launches) == (arch == 90)
    for launch in launches:
        code = assembly(launch, arch)
        assert any(op in code for op in (["mma", "v_mfma"] if mode == "float" else TARGETS[arch][1]))
        assert isinstance(arch, str) or "cp.async" in code


@pytest.mark.parametrize("arch", [86, 90, 120])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_split_k_kernels_fit_and_use_tensor_cores(arch, transposed):
    qdata = empty(K, N, dtype=torch.int8).t() if transposed else empty(N, K, dtype=torch.int8)
    product, plan = Product(qdata, empty(N, 1, dtype=torch.float32), empty(M, N)), Plan(Card(CPU, arch, 128))
    tiles = split_gemm.table(plan.card, codes("float"), product)
    assert bool(tiles) == (transposed or arch == 90)
    for tile in tiles:
        launches = split_gemm.with_tile(plan, codes("float"), product, Epilogue(), tile, 4)
        first, _ = (assembly(launch, arch) for launch in launches)
        assert "mma" in first and "cp.async" in first


@pytest.mark.parametrize(("rows", "split"), [(32, False), (33, True), (77, True), (129, False)])
def test_which_rows_are_split_along_k(rows, split):
    x = Codes(empty(rows, 1, 3088), empty(rows, 1, 0, dtype=torch.float32))
    weight = empty(1000, 3088, dtype=torch.int8), empty(1000, 1, dtype=torch.float32)
    launches = hopper.works(Plan(Card(CPU, 90, 132)), x, [Product(*weight, empty(rows, 1000))], Epilogue())
    assert (launches[0].kernel is split_gemm.partial_kernel) == split


def strips_launches(mode, share):
    rows, processors = 16 * share * 4, 4
    product = Product(empty(rows, K, dtype=torch.int8), empty(rows, 1, dtype=torch.float32), empty(M, rows))
    launches = every_tile(90, codes(mode), product, Epilogue(), processors=processors)
    return [launch for launch in launches if launch.kernel is strips_kernel]


@pytest.mark.parametrize(("mode", "count"), [("row", 2), ("float", 3)])
@pytest.mark.parametrize("share", [2, 3, 5, 7])
def test_strips_fit_one_program_to_a_multiprocessor(mode, count, share):
    sizes = [compile_for(launch, 90).metadata.shared / 1024 for launch in strips_launches(mode, share)]
    assert len(sizes) == count and all(TARGETS[90][0] / 2 < size <= TARGETS[90][0] for size in sizes)


def test_the_copies_into_strips_fill_with_zeros_and_every_thread_arrives():
    code = assembly(strips_launches("row", 3)[0], 90)
    copies = re.findall(r".*cp\.async\.cg.*", code)
    assert copies and all(re.fullmatch(r"\s*cp\..*, 0x10, %r\d+;", copy) for copy in copies)
    assert re.search(r"^\s*cp\.async\.mbarrier\.arrive\.noinc", code, re.MULTILINE)


def test_the_widest_operands_fit_an_rtx_card():
    def wide(*shape):
        return empty(*shape, dtype=torch.float32)

    product = Product(empty(N, K, dtype=torch.int8), wide(N, K // 128), wide(M, N))
    for launch in every_tile(89, Codes(wide(M, 1, K), wide(M, 1, 1)), product, Epilogue()):
        assert compile_for(launch, 89).metadata.shared <= TARGETS[89][0] * 1024


@pytest.mark.parametrize("arch", TARGETS)
def test_the_other_kernels_load_several_values_at_a_time(arch):
    plan = Plan(Card(CPU, arch, 128))
    quantizers = partial(quantizer.launches, plan.card, row_counts=ROW_CLASSES)
    x, wide = empty(1, M, K), empty(1, M, 12288)
    joined = Prologue((Part("gelu", x), Part("situ", wide, wide)))
    wide_codes = Codes(empty(M, 1, K + 12288, dtype=torch.int8), codes("row").scale)
    q, angles = empty(1, M, 24, 128), empty(1, M, 1, 128, dtype=torch.float32)
    launches = [
        *rotary.works(plan, expanded(Heads((Segment(q, empty(128), angles, angles),), "per_head")), q),
        *quantizers(Prologue((Part("layer_norm", x),), 1e-6, x, x, x), 256, codes("block")),
        *quantizers(Prologue((Part("silu", x),)), 256, codes("float")),
        *quantizers(joined, 256, wide_codes),
        *dequantizer.works(
            plan, empty(N, K, dtype=torch.int8), empty(N, 1, dtype=torch.float32), 256, empty(N, K)
        ),
    ]
    for launch in launches:
        wide = (
            r"ld\.global\S*\.v[248]\."
            if isinstance(arch, int)
            else r"(global|buffer)_load_(dwordx[24]|b64|b128)"
        )
        assert re.search(wide, assembly(launch, arch)), launch.kernel


def test_the_parts_of_tritons_launcher_that_a_direct_launch_uses_are_in_place():
    from triton.backends.amd.driver import HIPLauncher
    from triton.backends.nvidia.driver import CudaLauncher, wrap_handle_tensordesc

    wrapped = wrap_handle_tensordesc(print, {"x": "tensordesc<i8[128, 128]>"}, [{}])
    assert inspect.getclosurevars(wrapped).nonlocals["launcher"] is print
    assert all(
        "self.launch(" in inspect.getsource(launcher.__call__) for launcher in (CudaLauncher, HIPLauncher)
    )
    assert torch.cuda._exchange_device(-1) == torch.cuda._maybe_exchange_device(-1) == -1
