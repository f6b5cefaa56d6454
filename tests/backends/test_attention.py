"""Attention's kernels and reference, against each other and against exact attention.

The kernels run on the GPU if there is one. Else the portable one runs in Triton's interpreter.
"""

import os
import random
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import qtensor
from qtensor import ops
from qtensor.backends import plan
from qtensor.backends.reference import attention as reference
from qtensor.backends.reference.rotary import ROTATIONS
from tests.support import ROOT, error

GPU = torch.cuda.is_available()
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if GPU and not INTERPRETED else "cpu"
HOPPER = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)
DTYPE = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter's bfloat16 arithmetic is wrong
BOUND = {"fast": 0.045, "accurate": 0.015}
KERNELS = ["triton", *["rtx"] * HOPPER] if GPU or INTERPRETED else []
LONG = 3000 if INTERPRETED else 76032

if not KERNELS and find_spec("triton"):

    def test_this_file_in_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", __file__]
        env = {**os.environ, "TRITON_INTERPRET": "1"}
        run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True)
        assert run.returncode == 0 and b" passed" in run.stdout, run.stdout.decode()[-6000:]


@pytest.fixture(params=KERNELS or ["reference", "hopper's reference"])
def backend(request):
    """With "rtx", an sm_90 card runs the kernel and instructions of an RTX 40."""
    with ExitStack() as stack:
        if request.param == "rtx":
            card = plan.card_of(torch.device("cuda", torch.cuda.current_device()))._replace(arch=89)
            stack.enter_context(patch.object(plan, "card_of", lambda device: card))
            stack.enter_context(patch.dict(os.environ, DISABLE_MMA_V3="1"))
        if request.param == "hopper's reference":
            stack.enter_context(patch.object(reference, "PORTABLE", reference.HOPPER))
        stack.enter_context(qtensor.use_backend("triton" if KERNELS else "reference"))
        yield


@pytest.fixture(params=BOUND)
def mode(request, backend):
    return request.param


def inputs(L=70, S=300, D=128, B=1, H=2, heads=None, dtype=DTYPE):
    """Views of (batch, tokens, heads, channels), as hosts pass them."""
    shapes = (B, L, H, D), *[(B, S, heads or H, D)] * 2
    return [torch.randn(shape, dtype=dtype, device=DEVICE).transpose(1, 2) for shape in shapes]


def exact(q, k, v, mask=None, scale=None):
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    return F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, scale=scale, enable_gqa=True
    )


def miss(mode, *args, **options):
    """The error, as a share of the mode's bound for normal data."""
    got = qtensor.attention(*args, **options, enable_gqa=True, mode=mode)
    return error(got, exact(*args, **options)) / BOUND[mode]


def additive(keep, low, dtype=DTYPE):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, low)


@pytest.mark.parametrize("D", [64, 72, 120, 128])
def test_the_error_on_normal_data(mode, D):
    assert 0.1 < miss(mode, *inputs(S=1100, D=D)) < 1


@pytest.mark.skipif(not KERNELS, reason="compares the kernels")
@pytest.mark.parametrize(("D", "masked"), [(128, None), (128, torch.bool), (72, torch.float32), (64, None)])
def test_random_shapes_agree_with_the_reference(mode, D, masked):
    draw, (rounds, most) = random.Random(D), (2, 300) if INTERPRETED else (25, 2500)
    for _ in range(rounds):
        L, S = (draw.choice([1, 128, 256, 257, draw.randint(1, 300), draw.randint(1, most)]) for _ in "LS")
        B, heads, group = (draw.randint(1, 2 if INTERPRETED else n) for n in (3, 4, 3))
        q, k, v = inputs(L, S, D, B, heads * group, heads, torch.float16 if D == 64 else DTYPE)
        q, k = q.contiguous() if draw.random() < 0.5 else q, k + 1
        mask = masked and torch.rand(B, heads if group == 1 else 1, 1, S, device=DEVICE) < draw.random() + 0.3
        if masked == torch.float32:
            mask = additive(mask, -1e4, masked) + 2 * torch.randn_like(mask, dtype=masked) * (
                draw.random() < 0.5
            )
        options = {"scale": draw.choice([None, 0.2, -0.1]), "enable_gqa": True, "mode": mode}
        got = qtensor.attention(q, k, v, mask, **options)
        with qtensor.use_backend("reference"):
            expected = qtensor.attention(q, k, v, mask, **options)
        # A tie that rounds the other way in a query moves that row by about as much as quantizing does.
        gaps = (got - expected).float().norm(dim=3) / expected.float().norm(dim=3).clamp(min=1e-9)
        assert gaps.max() < 0.1 and (gaps > 0.005).sum() <= 1 + gaps.numel() / 10, (B, heads, group, L, S)


def test_any_strides(mode):
    q, k, v = inputs(B=2)
    odd = [
        torch.cat([q[..., :1], q], 3)[..., 1:],  # not aligned
        k.mT.contiguous().mT,
        torch.stack([v, v], 4)[..., 0],
    ]
    assert torch.equal(qtensor.attention(*odd, mode=mode), qtensor.attention(q, k, v, mode=mode))
    assert miss(mode, q, k[:1, :1].expand_as(k), v) < 1


def test_an_offset_and_a_few_large_channels_in_the_keys_cost_little(mode):
    q, k, v = inputs()
    assert miss(mode, q, k + 30 * torch.randn_like(k[:, :, :1]), v) < 1
    q[..., :4], k[..., :4] = q[..., :4] / 8, k[..., :4] * 8
    assert miss(mode, q, k, v) < 1.6
    assert miss(mode, q + 1, k.clamp(-2, 2), v) < 1.5


def test_a_long_sum_of_values_with_a_mean_does_not_drift(mode):
    q, k, v = inputs(L=16, S=LONG, H=1)
    assert miss(mode, q, k, v + 2) < 0.3


def test_a_long_tail_of_small_weights_survives_one_large_weight(mode):
    q, k, v = inputs(L=16, S=LONG, H=1)
    q[..., 0], k[..., 0], k[:, :, 0, 0], v[:, :, 0] = 12, 0, 11.5, -4  # the first key is e^12 ahead
    assert miss(mode, q / 4, k * 4, v + 1, scale=1 / 12) < 2


@pytest.mark.parametrize("size", [30, 3000])
def test_a_large_range_of_logits_does_not_overflow(mode, size):
    _, k, v = inputs(S=600)
    k = k.sign() * size
    assert error(qtensor.attention(k[:, :, ::9], k, v, mode=mode), v[:, :, ::9]) < BOUND[mode]


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 14000), (DTYPE, 1e-3 if INTERPRETED else 1e-12)])
def test_values_of_any_size(mode, dtype, size):
    q, k, v = inputs(D=64 if dtype == torch.float16 else 128, dtype=dtype)
    assert miss(mode, q * 0, k, v.abs().clamp(max=4) * size) < 0.3  # equal weights make the largest sums
    v[:, :, 256:] = 0
    assert miss(mode, q, k, v.clamp(-4, 4) * size) < 1


@pytest.mark.parametrize("low", [None, -torch.inf, -1e4, torch.finfo(DTYPE).min])
def test_padding_reaches_nothing(mode, low):
    q, k, v = inputs(S=700, B=2)
    keep = torch.ones(2, 1, 1, 700, dtype=torch.bool, device=DEVICE)
    keep[0, ..., 20:400] = keep[1, ..., 3:] = False
    k, v = (x.where(keep.mT, junk) for x, junk in ((k, 6e4), (v, torch.nan)))
    got = qtensor.attention(q, k, v, keep if low is None else additive(keep, low), mode=mode)
    for b, kept in enumerate(keep[:, 0, 0]):
        alone = qtensor.attention(q[b, None], k[b, None, :, kept], v[b, None, :, kept], mode=mode)
        assert error(got[b], alone[0]) < 0.002


def test_a_bias_counts_and_a_row_with_no_key_gives_zeros(mode):
    q, k, v = inputs(S=700, B=3)
    bias = torch.zeros(3, 2, 1, 700, dtype=DTYPE, device=DEVICE)
    bias[0, ..., 300:], bias[1], bias[2] = 2 * torch.randn(2, 1, 400), -1e4, -torch.inf
    assert miss(mode, q, k, v, bias) < 1
    assert not qtensor.attention(q, k, v, bias, mode=mode)[2].any()


@pytest.mark.parametrize("which", range(3))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_is_not_hidden_and_stays_in_its_head(mode, which):
    tensors = inputs(S=600)
    tensors[which][0, 1, 5, 7] = torch.nan
    got = qtensor.attention(*tensors, mode=mode)
    assert got[exact(*tensors).isnan()].isnan().all() and got[:, 0].isfinite().all()


def test_groups_of_heads_change_no_bit(mode):
    q, k, v = inputs(*[70, 300] if DEVICE == "cpu" else [3000, 3000], B=3, H=4, heads=2)
    keep = torch.rand(3, 1, 1, k.shape[2], device=DEVICE) < 0.8
    whole = qtensor.attention(q, k, v, keep, enable_gqa=True, mode=mode)
    with patch("qtensor.backends.scratch._limit", 8 * k[0, 0].nbytes):
        plan.forget()
        assert torch.equal(qtensor.attention(q, k, v, keep, enable_gqa=True, mode=mode), whole)


FUSED = [("per_head", "pairs", [37, 100]), ("none", "compact_halves", [50])]
FUSED += [("per_head", rotation, [700, 1, 1300]) for rotation in ROTATIONS if DEVICE == "cuda"]


@pytest.mark.parametrize(("norm", "rotation", "lengths"), FUSED)
def test_making_the_inputs_on_the_way_gives_what_making_them_first_does(backend, norm, rotation, lengths):
    """With grouped queries, a mask over NaN, several groups of heads, and a first run that is not turned."""
    B, T, D = 2, sum(lengths), 64 if INTERPRETED else 128
    q, k, v = (x.transpose(1, 2) for x in inputs(T, T, D, B, H=6, heads=2))
    keep = torch.rand(B, T, device=DEVICE) < 0.8
    k[~keep] = v[~keep] = torch.nan
    tables = [width and torch.randn(B, T, 1, width * D // 2, device=DEVICE) for width in ROTATIONS[rotation]]

    def heads(x):
        runs = [[run, torch.randn_like(run[0, 0, 0]), *tables] for run in (x + 1).split(lengths, 1)]
        runs[0][2:] = tables if len(runs) == 1 else [None, None]
        return [tensor for run in runs for tensor in run], norm, 0.1, rotation

    q, k, mask = heads(q), k.transpose(1, 2), keep[:, None].expand(B, v.shape[2], T)
    expected = ops.attention_op(ops.rotary(*q, True)[0], k, v.transpose(1, 2), mask, 0.05, "fast")
    with patch("qtensor.backends.scratch._limit", 8 * v[0, :, 0].nbytes):
        got = ops.fused_attention_op(*q, k, list(v.split(lengths, 1)), mask, 0.05, "fast")
    assert error(got, expected) < 0.003


@pytest.mark.gpu
def test_programs_that_meet_heads_of_unequal_length_give_the_same_bits_every_time(mode):
    q, k, v = inputs(1500, 1500, B=4, H=24)
    keep = torch.arange(1500, device=DEVICE) < torch.tensor([1500, 0, 200, 777], device=DEVICE).view(
        4, 1, 1, 1
    )
    first = qtensor.attention(q, k, v, keep, mode=mode)
    assert error(first[:, :, ::50], exact(q[:, :, ::50], k, v, keep)) < BOUND[mode]
    assert all(torch.equal(qtensor.attention(q, k, v, keep, mode=mode), first) for _ in range(20))


@pytest.mark.gpu
def test_a_cuda_graph_holds_every_launch(mode):
    q, k, v = inputs(2000, 2000)
    qtensor.attention(q, k, v, mode=mode)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = qtensor.attention(q, k, v, mode=mode)
    for x in q, k, v:
        x.normal_()
    graph.replay()
    assert torch.equal(out, qtensor.attention(q, k, v, mode=mode))


@pytest.mark.gpu
def test_scratch_is_bounded_at_130_000_tokens(mode):
    q, k, v = inputs(130_000, 130_000, H=5)
    torch.cuda.reset_peak_memory_stats()
    before, out = torch.cuda.memory_allocated(), qtensor.attention(q, k, v, mode=mode)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + qtensor.backends.scratch_limit()
    assert error(out[:, -1:, -99:], exact(q[:, -1:, -99:], k[:, -1:], v[:, -1:])) < BOUND[mode]
