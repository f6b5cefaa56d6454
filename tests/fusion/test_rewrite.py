"""Patterns that match, patterns that almost do, and how the pass is installed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config, custom_graph_pass
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.two_tensor import TwoTensor

import qtensor
from qtensor import ConvRot, QuantizedTensor
from tests.fusion.support import passes_only
from tests.support import error

C = 256


def norm(x):
    return F.layer_norm(x, (C,))


PLAIN = ["none > 1"]
CASES = {
    "gelu": (lambda f, x, s: f(F.gelu(x)), ["gelu > 1"]),
    "geglu": (lambda f, x, s: f(x * F.gelu(x.flip(0))), ["geglu > 1"]),
    "rms_norm": (lambda f, x, s: f(F.rms_norm(x, (C,), s[0, 0], 0.5)), ["rms_norm weight > 1"]),
    "commuted": (
        lambda f, x, s: f(s + (s + 1) * norm(x)) * s + x,
        ["layer_norm scale shift > 1 gate residual"],
    ),
    "one norm under two modulations": (
        lambda f, x, s: f((n := norm(x)) * (1 + s)) * f(n + s).flip(0),
        ["layer_norm scale > 1", "layer_norm shift > 1"],
    ),
    "an activation for each layer": (lambda f, x, s: torch.cat([f(F.silu(x)), f(F.silu(x))]), ["silu > 2"]),
    "cut and joined again": (
        lambda f, x, s: f(torch.cat([(n := norm(x))[:, :-2], n[:, -2:]], 1)),
        ["layer_norm > 1"],
    ),
    "cut and joined in another order": (
        lambda f, x, s: f(torch.cat([(n := norm(x))[:, 2:], n[:, :2]], 1)),
        PLAIN,
    ),
    "five siblings": (lambda f, x, s: torch.cat([f(x) for _ in range(5)]), ["none > 4", *PLAIN]),
    "second user of the norm": (lambda f, x, s: torch.cat([f(n := norm(x)), n]), PLAIN),
    "second user inside": (lambda f, x, s: torch.cat([f((n := norm(x)) * (1 + s)), n]), PLAIN),
    "second user of the output": (lambda f, x, s: torch.cat([(y := f(x)) + x, y]), PLAIN),
    "norm over two axes": (lambda f, x, s: f(F.layer_norm(x, x.shape[1:])), PLAIN),
    "rms over tokens": (lambda f, x, s: f(x * (x.pow(2).mean(1, keepdim=True) + 1).rsqrt()), PLAIN),
    "rms of another tensor": (
        lambda f, x, s: f(x * (x.flip(0).pow(2).mean(-1, keepdim=True) + 1).rsqrt()),
        PLAIN,
    ),
    "another constant": (lambda f, x, s: f(x * 0.5 * (1 + torch.erf(x * 0.5))), PLAIN),
    "two plus scale": (lambda f, x, s: f(norm(x) * (2 + s)), ["layer_norm weight > 1"]),
    "shift before scale": (lambda f, x, s: f((norm(x) + s) * (1 + s)), PLAIN),
    "scaled shift": (lambda f, x, s: f(torch.add(norm(x), s, alpha=3)), PLAIN),
    "rounded to fp8": (lambda f, x, s: f(norm(x).to(torch.float8_e5m2).to(x.dtype)), PLAIN),
    "float64 factor": (lambda f, x, s: f((norm(x) * s.double()).to(x.dtype)), PLAIN),
    "broadcast gate input": (lambda f, x, s: f(F.silu(s) * x), PLAIN),
    "cat of tokens": (lambda f, x, s: f(torch.cat([x, F.gelu(x)], 1)), PLAIN),
    "cat inside a group": (lambda f, x, s: f(torch.cat([x[..., :64], F.gelu(x[..., 64:])], -1)), PLAIN),
    "subtracted": (lambda f, x, s: x - f(x), PLAIN),
    "scaled residual": (lambda f, x, s: torch.add(f(x), x, alpha=2), PLAIN),
    "squared": (lambda f, x, s: (y := f(x)) * y + x, PLAIN),
    "wider residual": (lambda f, x, s: f(x) + torch.stack([x, -x]), PLAIN),
    "fp32 stream": (lambda f, x, s: x.float().exp() + f(x), ["none > 1 residual"]),
    "fp32 sum kept": (lambda f, x, s: x + f(x) * s.float(), PLAIN),
    "both addends": (lambda f, x, s: f(x) + f(x.flip(0)), ["none > 1 residual", *PLAIN]),
    "input edited later": (lambda f, x, s: f(x) + x.mul_(2), ["none > 1 residual"]),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_case_folds_as_listed_and_stays_right(name, graphs):
    case, layers = CASES[name]
    # Weight-only, so that a wrong fold is not lost in the rounding of the input.
    weight = QuantizedTensor.from_float(torch.randn(C, C).half() / 16, ConvRot(activations="float"))
    x, s = torch.randn(2, 6, C).half(), torch.randn(2, 1, C).half()

    def run(x, s):
        return case(lambda x: F.linear(x, weight), x, s)

    got, expected = torch.compile(run, fullgraph=True, backend=passes_only)(x.clone(), s), run(x, s)
    assert got.dtype == expected.dtype and error(got, expected) < 2e-3
    assert list(map(sorted, graphs)) == [sorted(layers)]


@torch.no_grad()
def compile_and_check(**options):
    weight, x = QuantizedTensor.from_float(torch.randn(32, 64)), torch.randn(5, 64)
    compiled = torch.compile(lambda x: F.linear(F.silu(x), weight), fullgraph=True, **options)
    assert error(compiled(x), F.linear(F.silu(x), weight)) < 1e-3


def test_the_pass_runs_in_another_thread_and_with_a_mode(graphs):
    uncached = config.patch(fx_graph_cache=False)(compile_and_check)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(uncached, mode="max-autotune-no-cudagraphs").result()
    assert graphs == [["silu > 1"]]


def test_the_pass_can_be_switched_off_and_keeps_the_users_own(graphs):
    seen = []
    with config.patch(post_grad_custom_pre_pass=lambda graph: seen.append(len(graphs))):
        compile_and_check()
        torch.compiler.reset()
        qtensor.fusion.set_enabled(False)
        try:
            compile_and_check()
        finally:
            qtensor.fusion.set_enabled(True)
    assert graphs == [["silu > 1"]] and seen == [0, 1]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch gives one pass only the graph")
@pytest.mark.parametrize("listed", [False, True])
def test_the_users_passes_keep_their_form_and_their_arguments(listed, graphs):
    seen = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return "aware"

    users = [Aware(), lambda graph: seen.append("second")]
    with config.patch(post_grad_custom_pre_pass=users if listed else users[0]):
        compile_and_check()
        assert not listed or config.post_grad_custom_pre_pass[:-1] == users
    assert graphs == [["silu > 1"]] and seen == [True, "second"][: 1 + listed]


def test_meta_tensors_install_no_pass():
    with config.patch(post_grad_custom_pre_pass=None):
        QuantizedTensor.from_float(torch.empty(32, 64, device="meta")).dequantize()
        assert config.post_grad_custom_pre_pass is None


@torch.no_grad()
def test_the_disk_cache_tells_layouts_apart():
    w, x = torch.randn(32, 256), torch.randn(5, 256)
    for layout in ConvRot(256), ConvRot(64), ConvRot(64, activations="float"), ConvRot(256):
        torch.compiler.reset()
        weight = QuantizedTensor.from_float(w, layout)
        assert torch.equal(
            torch.compile(lambda x, w: F.linear(x, w), fullgraph=True)(x, weight), F.linear(x, weight)
        )


@torch.no_grad()
def test_generated_code_skips_the_dispatcher(graphs):
    weight, x, out = QuantizedTensor.from_float(torch.randn(32, 64)), torch.randn(5, 64), torch.empty(5, 32)

    def run(x, out):
        return F.linear(x, weight), weight.linear_input_act(2 * x, out=out), weight.dequantize()

    got, (code,) = run_and_get_code(torch.compile(run, fullgraph=True), x, out)
    assert "torch.ops.qtensor.linear.default.known(" in code and ".default.direct(" in code
    assert all(map(torch.equal, got, run(x, out.clone())))


@torch.no_grad()
def test_generated_code_tells_signatures_apart(device):
    weight = QuantizedTensor.from_float(torch.randn(64, 64, device=device))

    def run(x, bias):
        y = F.linear(x, weight, bias)
        return y, F.linear(y.t(), weight, bias), F.linear(y[1:], weight, bias), F.linear(y.relu(), weight)

    for dtype in torch.bfloat16, torch.float16:
        torch.compiler.reset()
        compiled, weight = torch.compile(run, fullgraph=True), weight.to(dtype)
        memory = torch.randn(64 * 64 + 1, device=device, dtype=dtype)
        for x in memory[:-1].view(64, 64), memory[1:].view(64, 64):  # the second is not aligned
            args = x, torch.randn(64, device=device, dtype=dtype)
            torch.testing.assert_close(compiled(*args), run(*args))
    compiled = torch.compile(lambda x: F.linear(x, weight), fullgraph=True, dynamic=True)
    for x in memory[:320].view(5, 64).clone(), memory[:576].view(9, 64).clone():
        assert torch.equal(compiled(x), F.linear(x, weight))


@torch.no_grad()
def test_weights_of_static_and_dynamic_shapes_reach_a_graph_beside_other_subclasses():
    def run(x, fixed, varying, pair):
        return F.linear(F.linear(x, fixed), varying), pair + 1

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for rows in 32, 48, 80:  # from the second on, the rows are dynamic
        weights = [QuantizedTensor.from_float(torch.randn(N, 64)) for N in (64, rows)]
        args = torch.randn(3, 64), *weights, TwoTensor(torch.ones(2), torch.zeros(2))
        (y, pair), expected = compiled(*args), run(*args)[0]
        assert torch.equal(y, expected) and (pair.a.tolist(), pair.b.tolist()) == ([2, 2], [1, 1])
