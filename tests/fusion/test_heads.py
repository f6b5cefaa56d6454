"""The norm, rotary embedding and `cat` of q and k, as models spell them, and formulas that look alike."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import qtensor
from qtensor import ConvRot, QuantizedTensor, ops
from qtensor.fusion.graph import value
from qtensor.fusion.rules import comfy
from tests.fusion import conftest
from tests.fusion.support import passes_only
from tests.support import error

B, T, H, D = 2, 6, 4, 64


def norm(x, w, eps=0.5):
    return F.rms_norm(x, x.shape[-1:], w[: x.shape[-1]], eps)


def heads(y):
    return y.unflatten(-1, (H, D))


def pairs(x, t, swap=lambda real, imaginary: [-imaginary, real]):
    swapped = torch.stack(swap(*x.unflatten(-1, (-1, 2)).unbind(-1)), -1).flatten(-2)
    return (x * t[0] + swapped * t[1]).to(x.dtype)


def halves(x, t, cut=D // 2):
    return (x * t[0] + torch.cat([-x[..., cut:], x[..., :cut]], -1) * t[1]).to(x.dtype)


def assigned(x, t, first=0):
    (real, imaginary), (cos, sin) = x.unflatten(-1, (-1, 2)).unbind(-1), t[..., ::2]
    out = torch.empty_like(x)
    out[..., first::2] = real * cos - imaginary * sin
    out[..., 1 - first :: 2] = real * sin + imaginary * cos
    return out


def multiplied(x, t, change=lambda angles: angles):
    angles = change(torch.complex(*t[..., : D // 2]))
    product = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * angles
    return torch.view_as_real(product).flatten(-2).type_as(x)


def matrix(x, t, columns=(0, 1)):
    f, y = torch.stack([*t], -1).unflatten(-2, (-1, 2)), x.float().reshape(*x.shape[:-1], -1, 1, 2)
    out = f[..., columns[0]] * y[..., 0]
    return out.addcmul_(f[..., columns[1]], y[..., 1]).reshape(x.shape).type_as(x)


def first(x):
    return x.transpose(-3, -2)


def twice(t):
    return t.repeat(1, 1, 2, 1, 1)


# Each takes a projection (B, T, H · D), its norm's weight, and tables (2, B, T, 1, D).
FUSED = {
    "per_head pairs 1": lambda y, w, t: pairs(norm(heads(y), w), t),
    "none pairs 1": lambda y, w, t: pairs(heads(y), t[:, 0]),
    "across_heads pairs 1": lambda y, w, t: heads(
        pairs(norm(y, w), t.repeat(1, 1, 1, H, 1).cumsum(3).flatten(3))
    ),
    "across_heads compact_pairs 1": lambda y, w, t: assigned(heads(norm(y, w)), t),
    "per_head halves 1": lambda y, w, t: halves(first(norm(heads(y), w)), first(t)),
    "per_head complex 1": lambda y, w, t: multiplied(F.rms_norm(heads(y), (D,), eps=0.5), t),
    "per_head matrix 2": lambda y, w, t: matrix(
        torch.cat([norm(first(heads(y)), w), norm(first(heads(y)), -w)], 2), first(twice(t).cumsum(2))
    ),
    "per_head pairs 2": lambda y, w, t: torch.cat(
        [pairs((q := norm(heads(y), w))[:, :-2], t[:, :, :4]), q[:, -2:]], 1
    ),
}
LOOK_ALIKES = {
    "the other way": lambda y, w, t: pairs(heads(y), t, lambda a, b: [b, -a]),
    "no swap": lambda y, w, t: pairs(heads(y), t, lambda a, b: [-a, b]),
    "unequal halves": lambda y, w, t: halves(heads(y), t, 11),
    "halves of all heads": lambda y, w, t: heads(halves(y, t.repeat(1, 1, 1, H, 1).flatten(3), H * D // 2)),
    "assigned crosswise": lambda y, w, t: assigned(heads(y), t, 1),
    "a real factor": lambda y, w, t: multiplied(heads(y), t, torch.abs),
    "swapped columns": lambda y, w, t: matrix(heads(y), t, (1, 0)),
    "one angle for a head": lambda y, w, t: pairs(heads(y), t[..., :1]),
    "numbers for tables": lambda y, w, t: pairs(heads(y), (0.6, 0.8)),
    "float64 tables": lambda y, w, t: pairs(heads(y), t.double()),
    "a shifted norm": lambda y, w, t: pairs(norm(heads(y), w) + w[:D], t),
    "a weight for each token": lambda y, w, t: pairs(F.rms_norm(heads(y), (D,)) * t[0].half(), t),
    "unequal epsilons": lambda y, w, t: pairs(
        torch.cat([norm(heads(y), w), norm(heads(y), w, 3.0)], 1), twice(t)
    ),
    "joined heads": lambda y, w, t: pairs(torch.cat([norm(heads(y), w), norm(heads(y), -w)], 2), t),
    "a second user": lambda y, w, t: pairs(q := norm(heads(y), w), t) * q,
    "no projection": lambda y, w, t: pairs(norm(heads(y.tanh()), w), t),
}
PARTLY = {
    "two rotations": (lambda y, w, t: pairs(pairs(heads(y), t), t), ["none pairs 1"]),
    "tables for two of three runs": (
        lambda y, w, t: torch.cat(
            [heads(y), pairs(torch.cat([heads(y), heads(y)], 1), twice(t).cumsum(2))], 1
        ),
        ["none pairs 2"],
    ),
}
CASES = {name: (case, [name]) for name, case in FUSED.items()} | PARTLY
CASES |= {name: (case, []) for name, case in LOOK_ALIKES.items()}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_case_folds_as_listed_and_stays_right(name, graphs):
    case, expected_ops = CASES[name]
    weight = QuantizedTensor.from_float(torch.randn(H * D, 64).half() / 8, ConvRot(64))
    args = torch.randn(B, T, 64).half(), torch.randn(H * D).half(), torch.randn(2, B, T, 1, D)

    def run(x, w, t):
        return case(F.linear(x, weight), w, t)

    got, expected = torch.compile(run, fullgraph=True, backend=passes_only)(*args), run(*args)
    assert (got.dtype, got.stride()) == (expected.dtype, expected.stride()) and error(got, expected) < 2e-3
    assert graphs == [["none > 1", *expected_ops]]


@torch.no_grad()
def test_tokens_are_not_taken_for_heads_after_a_copy(graphs, monkeypatch):
    """The result would be right, but the kernel is unrolled over heads and compiled for their number."""
    weight = QuantizedTensor.from_float(torch.randn(H * D, 64).half() / 8, ConvRot(64))
    monkeypatch.setattr(conftest, "describe_heads", lambda tensors, *_: value(tensors[0]).shape)

    def run(x, t):
        return halves(first(heads(F.linear(x, weight))).contiguous(), t)

    args = torch.randn(B, T, 64).half(), torch.randn(2, T, D)
    assert error(torch.compile(run, fullgraph=True, backend=passes_only)(*args), run(*args)) < 2e-3
    assert graphs == [["none > 1", (B, T, H, D)]]


@torch.no_grad()
def test_a_text_whose_length_the_data_decides_compiles(graphs):
    def run(image, text, keep, k):
        q = torch.cat([image, text[:, keep.nonzero()[:, 0]]], 1)
        t = torch.arange(q.shape[1])[:, None, None] * torch.ones(D)
        return ops.attention_op(first(pairs(q, (t.cos(), t.sin()))), k, k, None, 0.125, "accurate")

    image, text, k = torch.randn(3, B, H, H, D).half()
    args = image, text, torch.tensor([1, 0, 1, 1]), k
    got = torch.compile(run, fullgraph=True, backend=passes_only)(*args)
    assert error(got, run(*args)) < 2e-3 and graphs == [[]]


def test_respelling_addcmul_keeps_copies_integers_and_dtypes():
    def block(x, n, scalar):
        return x * 1, n.addcmul(n, n), scalar.addcmul(x, x)

    args = x, n, _ = torch.randn(3).half(), torch.tensor([2**24 + 1]), torch.tensor(1.0)
    module = make_fx(block, tracing_mode="fake")(*args)
    comfy.apply(module.graph)
    module.recompile()
    copy, integer, half = module(*args)
    assert copy is not x and integer == n + n * n and half.dtype == torch.float16


@pytest.mark.parametrize("mode", [None, "accurate"])
@torch.no_grad()
def test_new_lengths_compile_nothing_where_tables_give_the_number_of_heads(mode, graphs):
    """With LTX-2's own rotary embedding, on the image's tokens only."""
    turn = pytest.importorskip("diffusers.models.transformers.transformer_ltx2").apply_split_rotary_emb
    weight = QuantizedTensor.from_float(torch.randn(H * D, 64).half() / 8, ConvRot(64))

    def run(image, text, k, w, cos, sin):
        runs = turn(norm(F.linear(image, weight), w), (cos, sin)), norm(F.linear(text, weight), w)
        q = first(torch.cat([heads(x) for x in runs], 1))
        return qtensor.attention(q, k, k, mode=mode) if mode else q

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=passes_only)
    with qtensor.use_backend("reference"):
        for tokens, words in (7, 5), (9, 9), (32, 3):
            shapes = (B, tokens, 64), (B, words, 64), (B, H, 11, D), H * D
            args = [torch.randn(shape).half() for shape in shapes]
            args += [torch.randn(B, H, tokens, D // 2) for _ in "cs"]
            assert error(compiled(*args), run(*args)) < 0.01
    assert graphs == [["none > 1", "none > 1", "across_heads compact_halves 2"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotation": "spiral"}, "spiral"),
        ({"rotation": "matrix"}, r"widths \[128, None\], got \[64, 64\]"),
        ({"cos": torch.zeros(B, T + 1, 1, D)}, "does not fit"),
        ({"weight": torch.zeros(B, 1, D)}, "weight"),
        ({"x": torch.zeros(B, T, H, 48)}, "power of 2"),
    ],
)
def test_the_op_refuses_operands_that_do_not_fit(change, message):
    table = torch.zeros(1, T, 1, D)
    args = {"x": torch.zeros(B, T, H, D), "weight": None, "cos": table, "sin": table, "rotation": "pairs"}
    *tensors, rotation = (args | change).values()
    with pytest.raises(ValueError, match=message):
        ops.rotary(tensors, "per_head", 1e-6, rotation, False)
