"""Which calls of `attention` are quantized, and that every other one is SDPA's, bit for bit."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel

import qtensor
from qtensor import ops
from qtensor.backends.plan import Card
from qtensor.ops import attention as module
from qtensor.ops import attention_choice as choice
from tests.support import Watch, error, run_examples


@pytest.fixture
def quantizing(device):
    """A forced backend takes short sequences too, on any device."""
    with qtensor.use_backend("triton" if device.type == "cuda" else "reference"):
        yield device


@pytest.fixture
def log(caplog):
    choice._log.cache_clear()
    caplog.set_level(logging.INFO, "qtensor.attention")
    caplog.handler.addFilter(only := logging.Filter("qtensor.attention"))
    yield caplog
    caplog.handler.removeFilter(only)


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(3, *shape or (2, 4, 40, 128), device=device, dtype=dtype).unbind()


def counted(*args, **options):
    with Watch() as watch:
        return qtensor.attention(*args, **options), watch.calls["qtensor.attention"]


def keep(*shape):
    return torch.rand(shape) < 0.7


LEFT_TO_SDPA = {
    "causal": lambda q, k, v: ((q, k, v), {"is_causal": True}),
    "a mask for each query": lambda q, k, v: ((q, k, v, keep(40, 40)), {}),
    "a mask for each query and head": lambda q, k, v: ((q, k, v, keep(4, 40, 40)), {}),
    "a mask for each head of a group": lambda q, k, v: (
        (q, k[:, :2], v[:, :2], keep(2, 4, 1, 40)),
        {"enable_gqa": True},
    ),
    "fp32": lambda q, k, v: ((q.float(), k.float(), v.float()), {}),
    "narrow heads": lambda q, k, v: ((q[..., :40], k[..., :40], v[..., :40]), {}),
    "wide heads": lambda *qkv: ([x.repeat(1, 1, 1, 2) for x in qkv], {}),
    "values of another width": lambda q, k, v: ((q, k, v[..., :64]), {}),
    "a broadcast batch": lambda q, k, v: ((q, k[:1], v[:1]), {}),
    "three dimensions": lambda q, k, v: ((q[0], k[0], v[0]), {}),
    "no queries": lambda q, k, v: ((q[:, :, :0], k, v), {}),
}


@pytest.mark.parametrize("case", LEFT_TO_SDPA)
def test_what_the_kernels_do_not_take_is_exact(case, log):
    args, options = LEFT_TO_SDPA[case](*randn())
    with qtensor.use_backend("reference"):
        got, calls = counted(*args, **options)
    assert calls == 0 and torch.equal(got, F.scaled_dot_product_attention(*args, **options))
    assert ["exact instead of 'fast', as " in message for message in log.messages] == [True]


@pytest.mark.parametrize("shape", [(1, 40), (2, 1, 1, 40), (4, 1, 40), (2, 4, 1, 40), (2, 1, 1, 1)])
@pytest.mark.parametrize("expanded", [False, True])
def test_every_form_of_a_mask_of_keys_is_quantized(shape, expanded, quantizing):
    (q, k, v), mask = randn(device=quantizing), keep(*shape).to(quantizing)
    mask[(0,) * len(shape)] = True
    got, calls = counted(q, k, v, mask.expand(2, 4, 40, 40) if expanded else mask, scale=0.05)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, scale=0.05)
    assert calls == 1 and error(got, expected) < 0.045


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: qtensor.attention(q, k[:, :2], v[:, :2]),  # without enable_gqa
        lambda q, k, v: qtensor.attention(q, k, v, keep(2, 1, 1, 41)),
        lambda q, k, v: qtensor.attention(q, k, v, keep(2, 1, 1, 40).int()),
        lambda q, k, v: qtensor.attention(q, k, v.half()),
    ],
)
def test_what_sdpa_refuses_is_refused(call):
    with qtensor.use_backend("reference"), pytest.raises(RuntimeError):
        call(*randn())


def test_an_unknown_mode_is_refused_even_where_sdpa_would_run():
    with pytest.raises(ValueError, match=r"'quick'.*'fast', 'accurate'"):
        qtensor.attention(*randn(), mode="quick")


@pytest.mark.parametrize("which", range(4))
@sdpa_kernel(SDPBackend.MATH)  # torch 2.11's fused kernel fails when only the mask needs a gradient
def test_gradients_are_exact(which, quantizing):
    args = [x.clone() for x in (*randn(device=quantizing), randn(2, 1, 1, 40, device=quantizing)[0])]
    leaf = args[which].requires_grad_()
    got, expected = (
        torch.autograd.grad(f(*args).square().sum(), leaf)[0]
        for f in (qtensor.attention, F.scaled_dot_product_attention)
    )
    assert error(got, expected) < 0.003
    with torch.no_grad():
        assert counted(*args)[1] == 1


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_is_exact():
    q, k, v = randn(2, 2, 4, 40, 64)
    with qtensor.use_backend("reference"):
        got = torch.vmap(qtensor.attention)(q, k, v)
    assert torch.equal(got, torch.vmap(F.scaled_dot_product_attention)(q, k, v))


def test_autocast_casts_as_it_does_for_sdpa(quantizing):
    q, k, v = randn(device=quantizing)
    with torch.autocast(quantizing.type, torch.bfloat16):
        got = qtensor.attention(q.float(), k.float(), v)
    assert torch.equal(got, qtensor.attention(q, k, v))


def test_a_cpu_and_short_sequences_use_sdpa(device):
    for mode in choice.MODES:
        assert counted(*randn(device=device), mode=mode)[1] == 0


@pytest.mark.parametrize(
    ("arch", "mode", "shape", "pays"),
    [
        (90, "fast", (24, 4608, 4608), True),
        (90, "fast", (24, 2048, 2048), False),
        (90, "fast", (1, 4608, 4608), False),
        (90, "fast", (40, 32760, 512), False),
        (90, "accurate", (24, 3072, 3072), False),
        (90, "accurate", (24, 9000, 9000), True),
        (90, "accurate", (24, 9000, 9000, 64), False),
        (86, "accurate", (24, 3072, 3072), True),
        (120, "fast", (24, 4608, 4608), True),
        ("gfx1201", "fast", (24, 4608, 4608), True),
        (75, "fast", (24, 4608, 4608), False),
        (100, "fast", (24, 4608, 4608), False),
        (None, "fast", (24, 4608, 4608), False),
    ],
)
def test_where_the_kernels_pay(arch, mode, shape, pays, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(choice, "card_of", lambda device: Card(device, arch))
    H, L, S, D = (*shape, 128)[:4]
    assert (not choice.no_gain((1, H, L, D), (1, H, S, D), False, mode, torch.device("meta"))) == pays


def test_without_a_working_kernel_the_op_runs_sdpa_and_not_the_reference(monkeypatch, log):
    monkeypatch.setattr(choice, "_no_gain", lambda *_: None)
    q, k, v = randn()
    got = module.op(q, k, v, None, 0.3, "fast").transpose(1, 2)
    assert torch.equal(got, F.scaled_dot_product_attention(q, k, v, scale=0.3))
    assert log.messages[0].endswith("as the kernels failed on this card")


@pytest.mark.parametrize("gain", [False, True])
def test_the_fused_op_makes_its_inputs_for_sdpa_if_the_call_is_short_or_no_kernel_works(gain, monkeypatch):
    if gain:
        monkeypatch.setattr(choice, "_no_gain", lambda *_: None)
    (q, k, v), tables = randn(2, 40, 4, 128), torch.randn(2, 1, 40, 1, 128)
    queries = [q, None, *tables], "per_head", 0.1, "pairs"
    args = *queries, k.transpose(1, 2), list(v.split(25, 1)), None, 0.3, "fast"
    made = ops.rotary(*queries, False)[0]
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (made, k, v)), scale=0.3)
    assert torch.equal(ops.fused_attention_op(*args), expected.transpose(1, 2))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_log_says_once_for_each_kind_of_call_whether_it_was_quantized(compiled, log):
    def attend(q, k, v):
        return qtensor.attention(q, k, v) + qtensor.attention(q, k, v, is_causal=True)

    torch.compiler.reset()
    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    with qtensor.use_backend("reference"):
        for tokens in 40, 40, 50:
            run(*randn(1, 2, tokens, 64))
    calls = [f"q (1, 2, {tokens}, 64), k (1, 2, {tokens}, 64) on cpu" for tokens in (40, 50)]
    causal = ["a call in a compiled graph"] if compiled else calls
    expected = [f"{call}: 8-bit, 'fast'" for call in calls]
    expected += [f"{call}: exact instead of 'fast', as it is causal" for call in causal]
    assert sorted(log.messages) == sorted(expected)


@pytest.mark.parametrize("group", [1, 2])
def test_the_op_itself_leaves_short_sequences_to_sdpa(group, device):
    (q, k, v), mask = randn(device=device), keep(2, 4 // group, 40).to(device)
    k, v = k[:, ::group], v[:, ::group]
    by_head = mask.repeat_interleave(group, 1)[:, :, None]
    expected = F.scaled_dot_product_attention(q, k, v, by_head, scale=0.2, enable_gqa=True)
    assert error(module.op(q, k, v, mask, 0.2, "fast").transpose(1, 2), expected) < 0.003
    torch.library.opcheck(module.op, (q, k, v, mask, 0.2, "fast"))


def test_one_graph_serves_every_length(quantizing):
    def attend(q, k, v, mask):
        return qtensor.attention(q, k, v, mask).transpose(1, 2).flatten(2)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if quantizing.type == "cuda" else "aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for tokens in 50, 300, 1700:
        args = (
            *(x.clone() for x in randn(1, 2, tokens, 128, device=quantizing)),
            keep(1, 1, 1, tokens).to(quantizing),
        )
        assert torch.equal(compiled(*args), attend(*args))
    assert counter.frame_count == 1


def test_the_page():
    model = pytest.importorskip("benchmarks.models").build("wan", "cpu", heads=1, layers=1, ffn=64)[0]
    names = run_examples("attention.md", {"model": model}, {"4608": "512"})
    expected = F.scaled_dot_product_attention(*(names[name] for name in ("q", "k", "v", "keep")))
    assert error(names["out"], expected) < 0.045
