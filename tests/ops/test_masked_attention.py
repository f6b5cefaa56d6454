"""Masks with a row for each query: which queries are quantized, and that the others are SDPA's."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import qtensor
from qtensor.ops import masked_attention
from tests.support import error

pytestmark = pytest.mark.usefixtures("quantizing")
L = 40
KEEP = torch.arange(L) >= torch.tensor([3, 7]).view(2, 1, 1, 1)  # each sample's first tokens are padding
SEGMENTS = (torch.arange(L) >= 32).view(L, 1)
# Each mask, and the queries that must be exact
MASKS = {
    "padding": (KEEP & KEEP.mT, slice(7)),
    "padding as a bias of 0 or 1": ((KEEP & KEEP.mT).bfloat16(), slice(7)),
    "padding as a bias of -inf": ((KEEP & KEEP.mT | ~KEEP.mT).bfloat16().log(), slice(7)),
    "expanded over heads": ((KEEP & KEEP.mT).expand(2, 4, L, L), slice(7)),
    "equal rows": (KEEP.repeat(1, 1, L, 1), slice(0)),
    "segments, for every sample": (SEGMENTS == SEGMENTS.T, slice(32, L)),
    "causal": (torch.ones(L, L).tril().bool(), slice(L)),
}


@pytest.fixture
def quantizing(device):
    with qtensor.use_backend("triton" if device.type == "cuda" else "reference"):
        yield


def inputs(device, tokens=L):
    return [torch.randn(2, 4, tokens, 64, device=device, dtype=torch.bfloat16) for _ in range(3)]


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("case", MASKS)
def test_queries_with_the_common_row_are_quantized_and_the_others_are_exact(case, group, device, monkeypatch):
    monkeypatch.setattr(masked_attention, "scratch_limit", lambda: 6 * L)  # compared a few rows at a time
    (q, k, v), (mask, exact) = inputs(device), MASKS[case]
    mask = mask[:, :1].to(device).expand_as(mask) if mask.dim() == 4 else mask.to(device)
    args, options = (q, k[:, ::group], v[:, ::group], mask), {"scale": 0.1, "enable_gqa": True}
    got, expected = qtensor.attention(*args, **options), F.scaled_dot_product_attention(*args, **options)
    torch.testing.assert_close(got[:, :, exact], expected[:, :, exact], atol=0.004, rtol=0.008)
    for query in set(range(L)) - set(range(L)[exact]):
        assert 0.004 < error(got[:, :, query], expected[:, :, query]) < 0.06


def test_short_calls_do_not_read_the_mask_twice(device, monkeypatch):
    monkeypatch.delattr(masked_attention, "_other_queries")
    args = *inputs(device), (KEEP & KEEP.mT).to(device)
    qtensor.use_backend(None)
    got = masked_attention.op(*args, 0.1, "fast").transpose(1, 2)
    assert torch.equal(got, F.scaled_dot_product_attention(*args, scale=0.1))


def test_the_op_is_as_its_schema_says(device):
    torch.library.opcheck(masked_attention.op, (*inputs(device), (KEEP & KEEP.mT).to(device), 0.1, "fast"))


def attend(q, k, v, keep):
    return qtensor.attention(q, k, v, keep & keep.mT).transpose(1, 2).flatten(2)


def test_one_graph_serves_every_length_and_mask(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for tokens, padding in (50, 5), (90, 0), (70, 60):
        args = *inputs(device, tokens), (torch.arange(tokens, device=device) >= padding).repeat(2, 1, 1, 1)
        assert torch.equal(compiled(*args), attend(*args))
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@torch.no_grad()
def test_cuda_graphs_follow_a_new_mask(device):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    qkv, keep = inputs(device), KEEP.to(device)
    for _ in range(4):
        keep.copy_(keep.roll(1, -1))
        assert torch.equal(compiled(*qkv, keep), attend(*qkv, keep))
    F.scaled_dot_product_attention(*qkv, keep & keep.mT)  # warms up
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(*qkv, keep)
    keep.copy_(keep.roll(1, -1))
    graph.replay()
    assert error(out, attend(*qkv, keep)) < 0.06
