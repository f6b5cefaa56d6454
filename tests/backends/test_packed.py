"""The kernels for packed weights: on the GPU if there is one, else in Triton's interpreter."""

import random
import re

import numpy
import pytest
import torch
import torch.nn.functional as F

import qtensor
from qtensor import ConvRot, QuantizedTensor, ops
from qtensor.backends import packing
from qtensor.backends.operands import Codes, Epilogue, PackedProduct
from qtensor.backends.plan import Card, Plan
from qtensor.backends.reference.unpack import sample
from tests.backends.test_targets import TARGETS, assembly, empty
from tests.backends.test_triton import (
    DEVICE,
    DTYPES,
    GPU,
    INTERPRETED,
    in_the_interpreter,
    kernels,
    on_both,
    randn,
    scattered,
)
from tests.layouts.test_packed import widened
from tests.support import with_adapter

from qtensor.backends.triton import packed_gemm, unpacker  # isort: skip

if not (GPU or INTERPRETED):

    def test_this_file_in_the_interpreter():
        in_the_interpreter(__file__)


@kernels
@pytest.mark.parametrize("bits", packing.PLANES)
def test_every_level_under_every_scale(bits):
    _, scales, codebook = sample(bits, torch.device(DEVICE))[0]
    scales = scales.flatten()[:256].view(16, 16)
    indices = (torch.arange(max(2**bits, 16), device=DEVICE) % 2**bits).byte().repeat(16, 16)
    got, expected = on_both(
        lambda: ops.unpack(ops.Packed(packing.join_bits(indices, bits), scales, codebook))
    )
    assert torch.equal(got, expected)


def prmt(a, b, selector):
    """As the PTX manual defines it: the top bit of a nibble fills the byte with that byte's sign."""
    pool = numpy.stack([a, b], -1).view(numpy.int8)
    nibbles = (selector[..., None] >> 4 * numpy.arange(4)) & 15
    chosen = numpy.take_along_axis(pool, nibbles & 7, -1)
    return numpy.where(nibbles & 8, chosen >> 7, chosen).view(numpy.uint32)[..., 0]


@pytest.mark.skipif(not INTERPRETED, reason="a GPU runs the instruction itself")
@pytest.mark.parametrize("bits", packing.PLANES)
def test_the_assembly_decodes_as_the_reference_does(bits, monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def assemble(text, constraints, operands, dtype, *_):
        assert (text, constraints) == ("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r")
        assert all(operand.dtype == tl.uint32 for operand in operands)
        ran.append(word := prmt(*(operand.handle.data for operand in operands)))
        return tl.tensor(TensorHandle(word, dtype), operands[0].type)

    (packed, codes), ran = sample(bits, torch.device("cpu")), []
    out = torch.zeros_like(codes, dtype=torch.int8)
    (launch,) = unpacker.works(Plan(Card(out.device, 86)), packed, out)
    monkeypatch.setattr(tl, "inline_asm_elementwise", assemble)
    launch.kernel[(launch.programs,)](*launch.args)
    assert ran and torch.equal(out, codes.to(torch.int8))


def random_weight(rng, bits, N, K, dtype, mode):
    """With any strides, size of block and kind of block scale."""
    layout = ConvRot(64, bits=bits, activations=mode)
    qdata, scale, block_scale, *codebook = layout.quantize(randn(N, K))
    block_scale = block_scale[:, :: rng.choice([1, 1, 4])]
    block_scale = packing.scale_values(block_scale) * 1.01 if rng.random() < 0.3 else block_scale
    parts = (scattered(rng, part) for part in (qdata, scale, block_scale, *codebook))
    return QuantizedTensor.from_parts(tuple(parts), layout, dtype)


@kernels
@pytest.mark.parametrize("seed", range(4 if INTERPRETED else 48))
def test_a_token_gets_the_bits_that_the_decoded_codes_give(seed):
    rng = random.Random(seed)
    N, K = rng.choice([1, 16, 37, 3000]), rng.choice([64, 512, 1088])
    N, K = [(17, 64), (3, 576), (1, 128), (9, 64)][seed] if INTERPRETED else (N, K)  # it is slow
    dtype, mode = rng.choice(DTYPES), "row" if seed % 3 else "two_pass"
    w = random_weight(rng, 3 + seed % 4, N, K, dtype, mode)
    with qtensor.use_backend("reference"):
        plain = widened(w)
    x, residual, gate = (randn(*shape, dtype=dtype) for shape in [(2, 10, K), (2, 10, N), (2, 1, N)])
    bias = rng.choice([None, randn(N, dtype=dtype)])
    with qtensor.use_backend("triton"):
        whole = ConvRot.linear_residual(plain, x, bias, residual, gate)
        for T in rng.choice([1, 4]), 10:
            out = residual[:, :T].clone()
            assert torch.equal(ConvRot.linear_residual(w, x[:, :T], bias, out, gate, out=out), whole[:, :T])


@kernels
@pytest.mark.parametrize("M", [2, 20])
def test_layers_of_several_widths_and_an_adapter_share_an_input(M):
    weights = [QuantizedTensor.from_float(randn(8, 64), ConvRot(bits=bits)) for bits in (4, 8, 6)]
    weights[0], x = with_adapter(weights[0], 48), randn(M, 64)
    for got, expected in zip(*on_both(lambda: ConvRot.linear_multi(weights, x)), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-3 * expected.abs().max().item())


@pytest.mark.gpu
@pytest.mark.parametrize("M", [8, 64, 512, 9000])
def test_overlapping_launches_never_meet_in_the_scratch(M, small_scratch):
    """Each decoder writes where the GEMM before it reads, within a call and from one call to the next."""
    weights = [
        QuantizedTensor.from_float(randn(N, 3072).bfloat16(), ConvRot(bits=4)) for N in (1024, 3072, 9216)
    ]
    x = randn(M, 3072).bfloat16()
    expected = [F.linear(x, widened(w)) for w in weights] * 2
    results = [[*(F.linear(x, w) for w in weights), *ConvRot.linear_multi(weights, x)] for _ in range(10)]
    assert all(all(map(torch.equal, result, expected)) for result in results)


@pytest.mark.gpu
def test_quantizing_and_products_keep_to_the_scratch_limit():
    w, x = randn(21504, 8192).bfloat16(), randn(8192, 8192).bfloat16()

    def extra_mib(run):
        run()
        torch.cuda.reset_peak_memory_stats()
        result = run()
        return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20, result

    extra, packed = extra_mib(lambda: QuantizedTensor.from_float(w, ConvRot(bits=4)))
    assert extra <= 128 and extra_mib(lambda: F.linear(x, packed))[0] <= 128 + 2  # the allocator rounds up


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "K"), [(1, 1280), (4096, 1792)])
def test_a_new_token_count_compiles_nothing(first, K, monkeypatch):
    import triton

    w, compiled = QuantizedTensor.from_float(randn(2560, K).bfloat16(), ConvRot(bits=4)), []
    F.linear(randn(first, K).bfloat16(), w)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for M in 1, 2, 16, 17, 77, 512, 4100, 100_000:
        F.linear(randn(M, K).bfloat16(), w)
    assert compiled == []


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    ("arch", "bits"), [*((arch, 4) for arch in TARGETS), (86, 3), (120, 5), (90, 6), ("gfx1100", 6)]
)
def test_both_kernels_compile(arch, bits):
    M, N, K, plan = 4, 512, 3072, Plan(Card(torch.device("cpu"), arch, 128))
    packed, scale = ops.pack(empty(N, K), bits, 256)
    (decoder,) = unpacker.works(plan, packed, empty(N, K, dtype=torch.int8))
    code = assembly(decoder, arch)
    assert re.search(r"st\.global\.v4\.b32|store_(dwordx4|b128)", code)
    assert re.search(r"ld\.global\.b(64|32)|load_(dwordx2|b64)", code) and "bar.sync" not in code
    if plan.card.has_pdl:  # nothing is written, or read, before the previous kernel has ended
        assert re.search(r"griddepcontrol\.wait|[ \t](ld|st)\.global", code)[0] == "griddepcontrol.wait"
    codes = Codes(empty(M, 1, K, dtype=torch.int8), empty(M, 1, 1, dtype=torch.float32))
    product = PackedProduct(packed, scale, empty(M, N), empty(N), empty(M, 32), empty(N, 32))
    (launch,) = packed_gemm.works(plan, codes, [product], Epilogue(empty(1, M, N), empty(1, M, N)))
    code = assembly(launch, arch)
    assert any(instruction in code for instruction in TARGETS[arch][1])
    if isinstance(arch, int):  # no code changes its thread on the way to the tensor cores
        assert not re.search(r"bar\.sync|shfl", code[: code.rindex("s32.s8.s8")])
