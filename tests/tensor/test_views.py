import pytest
import torch
import torch.nn.functional as F

import qtensor
from qtensor import QuantizedTensor, TensorWiseINT8
from tests.support import LAYOUTS, error, largest_allocation
from tests.tensor.weights import KINDS, same_bytes, weight

INDEX = torch.tensor([5, 0, 5, 11])
KEEP_THE_CODES = {
    "slice": lambda w: w[2:7],
    "step": lambda w: w[1::3],
    "no rows": lambda w: w[4:4],
    "narrow": lambda w: w.narrow(-2, 3, 4),
    "row": lambda w: w[-1],
    "split": lambda w: w.split([2, 10])[1],
    "chunk": lambda w: w.chunk(5)[-1],
    "unbind": lambda w: w.unbind()[3],
    "heads": lambda w: w.view(3, 4, 128).transpose(0, 1),
    "unsqueeze": lambda w: w[None],
    "whole groups": lambda w: w[:, 64:],
    "t": lambda w: w.t(),
    "T": lambda w: w.T.mT,
    "permute": lambda w: w.permute(1, 0)[:, 2:5],
    "contiguous": lambda w: w.t().contiguous(),
    "index": lambda w: w[INDEX.to(w.device)],
    "mask": lambda w: w[torch.arange(12, device=w.device) > 6],
    "index_select": lambda w: w.index_select(0, INDEX.to(w.device)),
    "transposed index": lambda w: w.t()[:, INDEX.to(w.device)],
    "cat": lambda w: torch.cat([w[6:], w[:2], w[3:3]]),
    "transposed cat": lambda w: torch.cat([w.t(), w.t()], 1),
    "pad": lambda w: F.pad(w, (0, 0, 1, 2)),
    "clone": lambda w: w.clone(),
    "detach": lambda w: w.detach(),
}
DEQUANTIZE = {
    "through a group": lambda w: w[:, 3:70:2],
    "column": lambda w: w[:, 5],
    "element": lambda w: w[2, 5],
    "flat": lambda w: w.view(-1)[100:300],
    "diagonal": lambda w: w.diagonal(1),
    "expand": lambda w: w[:1].expand(3, -1),
    "as_strided": lambda w: w.as_strided((3, 4), (5, 7), 2),
    "interleave": lambda w: torch.stack([w, w], -1),
    "with a float": lambda w: torch.cat([w, torch.ones(1, 128)]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", KEEP_THE_CODES)
def test_keeps_the_codes(kind, name, device):
    w, op = weight(kind, device=device), KEEP_THE_CODES[name]
    for inference in (False, True):
        with qtensor.no_fallback(), torch.inference_mode(inference):
            got = op(w)
        assert torch.equal(got.qdata, op(w.qdata))
        torch.testing.assert_close(got.dequantize(), op(w.dequantize()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", DEQUANTIZE)
def test_is_right_where_the_codes_cannot_be_kept(kind, name):
    w, op = weight(kind), DEQUANTIZE[name]
    torch.testing.assert_close(op(w), op(w.dequantize()))
    with qtensor.no_fallback(), pytest.raises(RuntimeError, match=r"aten\.\w+.* would dequantize"):
        op(w)


@pytest.mark.parametrize("kind", KINDS)
def test_joined_weights_compute_what_each_did(kind, device):
    parts = [
        weight(kind, device=device),
        weight(kind, device=device).mul_(5),
        weight(kind, device=device)[:3],
    ]
    x = torch.randn(4, 128, device=device)
    with qtensor.no_fallback():
        torch.testing.assert_close(
            F.linear(x, torch.cat(parts)), torch.cat([F.linear(x, w) for w in parts], 1)
        )


def test_cat_carries_an_adapter_that_only_some_parts_have():
    parts = [weight("convrot"), weight("adapter")]
    torch.testing.assert_close(torch.cat(parts).dequantize(), torch.cat([w.dequantize() for w in parts]))


def test_cat_of_different_layouts_falls_back():
    parts = [weight("convrot"), weight("blockwise")]
    assert torch.equal(torch.cat(parts), torch.cat([w.dequantize() for w in parts]))


@pytest.mark.parametrize("kind", KINDS[:4])
def test_chunks_join_up_again(kind):
    w = weight(kind)
    assert same_bytes(torch.cat(w.chunk(3)), w)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1), (32,), (4, 1), (3, 1, 1), (3, 1, 32), (2, 1, 1, 1)])
def test_any_broadcast_scale(shape):
    codes = torch.randint(-128, 128, (3, 4, 32), dtype=torch.int8)
    w = QuantizedTensor.from_qdata(codes, torch.rand(shape) + 0.5, TensorWiseINT8())
    twin = w.dequantize()
    for op in (
        lambda t: t[1],
        lambda t: t[:, 1:3],
        lambda t: t[..., 4:9],
        lambda t: t[[1, 0]],
        torch.flatten,
    ):
        assert torch.equal(op(w), op(twin))
    assert torch.equal(w.reshape(-1, 32).t(), twin.reshape(-1, 32).t())
    for tensor in (w, twin):
        tensor[1, 2] *= 1.5
    assert error(w, twin) < 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_embedding_dequantizes_only_its_rows(kind):
    w, ids = weight(kind, (4096, 128), torch.bfloat16), torch.tensor([[7, 4095], [0, 7]])
    with qtensor.no_fallback():
        torch.testing.assert_close(F.embedding(ids, w), F.embedding(ids, w.dequantize()))
        assert F.embedding(ids[:0], w).shape == (0, 2, 128)
    assert largest_allocation(lambda: F.embedding(ids, w)) < w.numel() // 8
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([-1]), w)


def test_a_dequantized_view_never_goes_stale():
    w = weight()
    column, flat = w[:, 3], w.view(-1)
    w.mul_(-2)
    assert torch.equal(column, w.dequantize()[:, 3])
    assert flat.tolist() == w.dequantize().flatten().tolist()


@pytest.mark.parametrize(
    "share",
    [
        lambda w: w.numpy(),
        lambda w: w[:, 1].numpy(),
        lambda w: w.view(torch.int32),
        torch.from_dlpack,
        lambda w: w[::2].as_strided((4,), (100,)),
    ],
)
def test_float_memory_is_refused(share):
    with pytest.raises((TypeError, NotImplementedError), match="dequantize"):
        share(weight())


def test_a_dequantized_view_prints_its_values():
    w = weight()
    assert f"{w[1, 2]:.3f}" == f"{w.dequantize()[1, 2]:.3f}"
    assert repr(w.dequantize()[0, :3]) in repr(w[0, :3])


def test_a_forced_array_is_a_read_only_copy():
    w = weight()
    array = w.numpy(force=True)
    assert (array == w.dequantize().numpy()).all()
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1


@pytest.mark.parametrize(
    "op",
    [
        lambda w: w[12],
        lambda w: w.select(2, 0),
        lambda w: w.view(5, -1),
        lambda w: w.split([1, 2]),
        lambda w: w.permute(0, 0),
    ],
)
def test_bad_arguments_raise_as_for_floats(op):
    w = weight()
    with pytest.raises((IndexError, RuntimeError)) as expected:
        op(w.dequantize())
    with pytest.raises(expected.type):
        op(w)


def test_scratch_tensors_are_float():
    w = weight()
    with qtensor.no_fallback():
        assert {type(t) for t in (torch.zeros_like(w), w.new_zeros(12, 128), w.new_empty(3))} == {
            torch.Tensor
        }
    args = torch.ones(12, 128).neg(), 1000.0, None, None, "none"  # computes `1000 - w` in an `empty_like(w)`
    assert torch.equal(F.hinge_embedding_loss(w, *args), F.hinge_embedding_loss(w.dequantize(), *args))


@pytest.mark.parametrize("name", ["slice", "t", "cat", "whole groups", "column", "flat"])
@pytest.mark.parametrize("kind", ["tensorwise", "adapter"])
def test_views_go_into_and_out_of_compiled_code(name, kind):
    torch.compiler.reset()
    w, op = weight(kind), (KEEP_THE_CODES | DEQUANTIZE)[name]
    compiled = lambda function: torch.compile(function, backend="aot_eager", fullgraph=True)  # noqa: E731
    expected = op(w.dequantize())
    torch.testing.assert_close(compiled(lambda w: op(w) * 2)(w), expected * 2)
    torch.testing.assert_close(compiled(lambda view: view * 2)(op(w)), expected * 2)
    torch.testing.assert_close(compiled(op)(w), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_keeps_the_codes_of_weights_without_an_adapter(kind):
    a, b = weight(kind), weight(kind).mul_(3)
    stack = torch.stack([a, b])
    assert isinstance(stack, qtensor.QuantizedTensor) == (a.adapter is None)
    torch.testing.assert_close(stack + 0, torch.stack([a.dequantize(), b.dequantize()]))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_an_embedding_gives_the_rows_of_the_dequantized_weight(layout, device):
    w = QuantizedTensor.from_float(torch.randn(40, 128, device=device).bfloat16(), layout)
    ids = torch.randint(40, (3, 5), device=device)
    for indices in ids, ids.t().int(), ids[0, 0], ids[:0], ids[:1].expand(2, 5):
        # On a CPU, one row is rotated with its sums in another order.
        torch.testing.assert_close(F.embedding(indices, w), w.dequantize()[indices.long()])
    with pytest.raises(RuntimeError, match="indices"):
        F.embedding(ids.float(), w)
    for outside in (-1, 40) if device.type == "cpu" else ():
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([outside]), w)
