"""What only a GPU can show."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import qtensor
from qtensor import BlockWiseINT8, ConvRot, QuantizedTensor, TensorWiseINT8
from qtensor.backends import plan, selection
from tests.backends.test_triton import on_both
from tests.support import ROOT, error, with_adapter

pytestmark = pytest.mark.gpu


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def test_every_op_runs_on_triton_through_its_launcher():
    from qtensor.compat.launcher import DirectLaunch

    card = plan.card_of(torch.device("cuda", 0))
    assert {selection.backend_of(op, card) for op in selection.KERNELS} == {"triton"}
    assert not qtensor.backends.status()["cuda:0"].unavailable
    plan.forget()
    F.linear(randn(2048, 256), QuantizedTensor.from_float(randn(2048, 256)))
    assert {type(step) for kept in plan._plans.values() for step in kept.steps} == {DirectLaunch}


def test_kernels_outlive_a_change_in_tritons_launcher(monkeypatch, unchecked):
    monkeypatch.setitem(sys.modules, "qtensor.compat.launcher", None)
    weight, x = QuantizedTensor.from_float(randn(2048, 256)), randn(2048, 256)
    assert error(*on_both(lambda: F.linear(x, weight))) < 5e-3


def test_without_gluon_the_plain_kernel_takes_over(monkeypatch, unchecked):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    weight, x = QuantizedTensor.from_float(randn(2048, 256)), randn(2048, 256)
    expected = F.linear(x, weight)
    monkeypatch.setattr("qtensor.backends.triton.hopper.gemm.hopper_kernel", None)
    with qtensor.use_backend("triton"), pytest.warns(match="triton.hopper.gemm"):
        assert torch.equal(F.linear(x, weight), expected)


@pytest.mark.parametrize("per_channel", [False, True])
def test_offsets_past_32_bits(per_channel):
    w = randn(65536, 16)
    weight = QuantizedTensor.from_float(w, TensorWiseINT8(per_channel))
    for M in 32769, 32770:  # the second time with rows that no descriptor can address
        N = 65536 - (M - 32769)
        x = randn(M, 16)
        assert error(F.linear(x, weight[:N])[-2:], F.linear(x[-2:].float(), w[:N].float())) < 0.02


LAYOUTS = [
    ConvRot(),
    ConvRot(activations="two_pass"),
    ConvRot(activations="block"),
    BlockWiseINT8(),
    BlockWiseINT8(activations="block"),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_tile_gives_a_token_the_same_bits(layout, dtype):
    N, K = 3064, 896
    weight = QuantizedTensor.from_float(randn(N, K, dtype=dtype), layout)
    x, bias, residual, gate = (randn(*s, dtype=dtype) for s in [(2, 2300, K), (N,), (2, 2300, N), (2, 1, N)])

    def run(tokens):
        rows = [t[:, :tokens].contiguous() for t in (x, residual)]
        return weight.linear_input_act(rows[0], bias, "layer_norm", None, 1e-6, rows[1], gate)

    whole, expected = on_both(lambda: run(2300))
    assert error(whole, expected) < 4e-3
    for tokens in 1, 7, 12, 20, 50, 100, 250, 500:
        assert torch.equal(run(tokens), whole[:, :tokens]), tokens


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rank", [0, 32])
def test_float_activations_on_every_tile(dtype, rank):
    N, K = 3064, 832
    weight = QuantizedTensor.from_float(randn(N, K, dtype=dtype), ConvRot(activations="float"))
    weight = with_adapter(weight, rank) if rank else weight
    for M in 3, 12, 25, 100, 500, 1000, 4700:
        x, bias, residual, gate = (randn(*shape, dtype=dtype) for shape in [(M, K), (N,), (M, N), (N,)])
        assert error(*on_both(partial(ConvRot.linear_residual, weight, x, bias, 30 * residual, gate))) < 5e-3


@pytest.mark.parametrize(("dtype", "rank"), [(torch.bfloat16, 0), (torch.float16, 32)])
def test_split_k(dtype, rank):
    from qtensor.backends.triton.split_gemm import partial_kernel

    weights = [
        QuantizedTensor.from_float(randn(N, 3088, dtype=dtype), ConvRot(16, activations="float"))
        for N in (1000, 48)
    ]
    weights[0] = with_adapter(weights[0], rank) if rank else weights[0]
    for M in 33, 64, 77:
        x, bias, residual, gate = (randn(*s, dtype=dtype) for s in [(M, 3088), (1000,), (M, 1000), (1000,)])
        run = partial(ConvRot.linear_residual, weights[0], x, bias, 30 * residual, gate)
        assert error(*on_both(run)) < 5e-3
        assert all(
            error(*pair) < 5e-3
            for pair in zip(*on_both(partial(ConvRot.linear_multi, weights, x)), strict=True)
        )
    assert partial_kernel.device_caches[0][0]


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1.0), (torch.float16, 1e-3)])
@pytest.mark.parametrize("layout", [ConvRot(), TensorWiseINT8(), ConvRot(bits=4)], ids=str)
def test_the_gradient_of_few_rows(dtype, size, layout):
    weight = QuantizedTensor.from_float(randn(2064, 1024, dtype=dtype) / 50, layout)
    for lead in (), (2, 9), (64,):
        x, grad = randn(*lead, 1024, dtype=dtype).requires_grad_(), randn(*lead, 2064, dtype=dtype) * size
        with torch.enable_grad():
            (got,) = torch.autograd.grad(F.linear(x, weight), x, grad)
        assert error(got, grad.float() @ weight.dequantize(torch.float32)) < torch.finfo(dtype).eps


def test_an_index_outside_an_embedding_is_an_error():
    """In a process of its own, since a failed assertion ends the CUDA context."""
    code = """import torch, qtensor
weight = qtensor.QuantizedTensor.from_float(torch.randn(8, 64, device="cuda"))
print(torch.nn.functional.embedding(torch.tensor([8], device="cuda"), weight))"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode and "out of the embedding's range" in run.stdout + run.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("M", [3, 12, 16, 25, 100, 4700])
def test_weight_only_layers_cast_every_code_exactly(dtype, M):
    qdata = (torch.arange(9216)[:, None] + torch.arange(256)).to("cuda", torch.int8)
    x = F.one_hot(torch.arange(M, device="cuda") % 256, 256).to(dtype)
    for rows in qdata[:256], qdata:
        weight = QuantizedTensor.from_qdata(rows, 1.0, TensorWiseINT8(activations="float"), dtype)
        assert torch.equal(F.linear(x, weight), F.linear(x, rows.to(dtype)))


@pytest.mark.parametrize(
    ("mode", "dtype", "rank"),
    [
        ("row", torch.bfloat16, 80),
        ("two_pass", torch.bfloat16, 0),
        ("float", torch.bfloat16, 0),
        ("float", torch.float16, 8),
    ],
)
@pytest.mark.parametrize(("share", "K"), [(1, 128), (5, 1152), (7, 384), (9, 1024)])
def test_few_rows_in_every_number_of_strips(share, K, mode, dtype, rank):
    N = 16 * share * torch.cuda.get_device_properties().multi_processor_count - 24
    weight = QuantizedTensor.from_float(randn(N, K, dtype=dtype), ConvRot(activations=mode))
    weight = with_adapter(weight, rank) if rank else weight
    for T in 1, 4, 7, 16:
        x, bias, residual, gate = (randn(*s, dtype=dtype) for s in [(2, T, K), (N,), (2, T, N), (2, 1, N)])

        def in_place(x=x, bias=bias, residual=residual, gate=gate):
            out = 30 * residual
            return ConvRot.linear_residual(weight, x, bias, out, gate, out=out)

        got, expected = on_both(in_place)
        assert (got - expected).abs().max() < 0.01 * expected.abs().max()
        assert error(got, expected) < 5e-3


@pytest.mark.parametrize("K", [8, 136, 384])
def test_weight_only_layers_on_some_columns_of_wider_codes(K):
    qdata = torch.randint(-128, 128, (200, 512), dtype=torch.int8, device="cuda")[:, :K]
    weight = QuantizedTensor.from_qdata(qdata, 0.01, TensorWiseINT8(activations="float"), torch.bfloat16)
    for M in 1, 16, 30, 300:
        x = randn(M, K)
        assert error(F.linear(x, weight), F.linear(x.float(), qdata * 0.01)) < 4e-3


@pytest.mark.parametrize("K", [3072, 12288])
@pytest.mark.parametrize("act", [None, "gelu_tanh", "situ"])
def test_few_rows_and_many_quantize_to_the_same_bits(K, act):
    from qtensor.backends.triton.tiles import ROW_CLASSES

    weight, x = (
        QuantizedTensor.from_float(randn(16, K)),
        randn(ROW_CLASSES[1] + 1, K * (2 if act == "situ" else 1)),
    )
    modulate = randn(K), randn(K)
    many, few = (ConvRot.prepare_input(weight, rows, act, modulate=modulate) for rows in (x, x[:500]))
    assert torch.equal(many.qdata[:500], few.qdata) and torch.equal(many.scale[:500], few.scale)


@pytest.mark.parametrize("M", [77, 200, 4500])
def test_a_ragged_last_tile_adds_to_a_residual_in_place_once(M):
    weight, x, residual = QuantizedTensor.from_float(randn(3072, 512)), randn(M, 512), randn(M, 3072)
    for _ in range(2):
        expected = ConvRot.linear_residual(weight, x, None, residual)
        assert torch.equal(ConvRot.linear_residual(weight, x, None, residual, out=residual), expected)


@pytest.mark.parametrize("rank", [16, 80])
@pytest.mark.parametrize("M", [3, 700, 4608])
def test_projections_that_overlap(M, rank):
    weights = [QuantizedTensor.from_float(randn(N, 512)) for N in (3072, 1000, 256, 2048)]
    weights[1:3] = [with_adapter(weight, rank) for weight in weights[1:3]]
    for _ in range(3):
        x = randn(M, 512)
        expected = [F.linear(x, weight) for weight in weights]
        for weight, got, alone in zip(weights, ConvRot.linear_multi(weights, x), expected, strict=True):
            assert error(got, alone) < 1e-3
            assert error(got, F.linear(x.float(), weight.dequantize().float())) < 0.02


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("M", [1, 4608])
def test_a_cuda_graph_captures_a_chain_of_layers(backend, M):
    weights = [QuantizedTensor.from_float(randn(3072, 3072) / 55) for _ in range(2)]
    x, gate = randn(M, 3072), randn(3072)

    def run():
        y = x
        for _ in range(3):
            a, b = ConvRot.linear_multi(weights, y, input_act="rms_norm")
            y = weights[0].linear_input_act(a, None, "gelu_tanh", residual=b, residual_scale=gate, out=b)
        return y

    with qtensor.use_backend(backend):
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = run()
        for _ in range(5):
            x.copy_(randn(M, 3072))
            graph.replay()
            assert torch.equal(captured, run())


def test_a_plan_follows_its_arguments():
    for M in 5, 2000:
        plan.forget()
        for same in True, False, False, True:
            weight, x, bias = QuantizedTensor.from_float(randn(1024, 1024)), randn(M, 1024), randn(1024)
            residual = x if same else randn(M, 1024)
            got = ConvRot.linear_residual(weight, x, bias, residual)
            assert (
                error(got, residual.float() + F.linear(x.float(), weight.dequantize().float(), bias.float()))
                < 0.02
            )
        assert sum(len(kept.steps) > 1 for kept in plan._plans.values()) == 1


@pytest.mark.parametrize("lead", [(9000,), (2, 4500), (90, 100)])
def test_a_call_in_chunks_is_one_plan(lead, small_scratch):
    weights = [QuantizedTensor.from_float(randn(1024, 4096)) for _ in range(3)]
    plan.forget()
    for weight in [with_adapter(weight, 16) for weight in weights]:
        x, residual, gate = randn(*lead, 4096), randn(*lead, 1024), randn(*lead[:-1], 1, 1024)
        got = ConvRot.linear_residual(weight, x, None, residual, gate)
        assert error(got, residual + gate * F.linear(x.float(), weight.dequantize().float())) < 0.02
    assert sum(len(kept.steps) >= 9 for kept in plan._plans.values()) == 1


def test_a_new_token_count_compiles_nothing(monkeypatch):
    import triton

    weight, bias, gate = QuantizedTensor.from_float(randn(3072, 1536)), randn(3072), randn(3072)

    def run(M):
        F.linear(randn(1, M, 1536), weight, bias)
        ConvRot.linear_residual(weight, randn(1, M, 1536), bias, randn(1, M, 3072), gate)

    run(4096)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for M in [*range(4100, 4600, 10), 1, 2, 16, 17, 77, 128, 215, 512, 1024, 100_000]:
        run(M)
    assert compiled == []


def test_threads_and_streams_share_a_weight():
    weight = QuantizedTensor.from_float(randn(2048, 2048))
    inputs = [randn(M, 2048) for M in (3, 1500, 1500, 300)]
    expected = [F.linear(x, weight) for x in inputs]
    torch.cuda.synchronize()

    def work(x, answer):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all([torch.equal(F.linear(x, weight), answer) for _ in range(50)])  # noqa: C419

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, inputs, expected))


def test_a_new_thread_whose_first_kernel_takes_descriptors():
    weight = QuantizedTensor.from_float(randn(2048, 2048))
    prepared, outs = ConvRot.prepare_input(weight, randn(1500, 2048)), randn(2, 1500, 2048)
    ConvRot.linear_prepared(weight, prepared, out=outs[0])
    with ThreadPoolExecutor(1) as pool:  # it allocates nothing, so no call of torch's gives it a context
        pool.submit(ConvRot.linear_prepared, weight, prepared, out=outs[1]).result()
    assert torch.equal(*outs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_device_of_their_tensors():
    x, weight = randn(600, 1024), QuantizedTensor.from_float(randn(1024, 1024))
    for _ in range(2):
        assert torch.equal(F.linear(x.to("cuda:1"), weight.to("cuda:1")).cpu(), F.linear(x, weight).cpu())
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_scratch_memory_stays_within_the_limit(backend, small_scratch):
    x, weight = randn(2, 9000, 4096), QuantizedTensor.from_float(randn(1024, 4096))
    with qtensor.use_backend(backend):
        last = F.linear(x[1, -40:], weight)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = F.linear(x, weight)
    assert torch.cuda.max_memory_allocated() - before - y.nbytes <= 17 * 2**20  # the allocator rounds up
    # The reference rounds the input of 40 rows, and not that of 18,000.
    assert error(y[1, -40:], last) < (1e-3 if backend == "triton" else 0.012)
