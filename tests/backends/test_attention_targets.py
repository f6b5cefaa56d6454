"""Attention's kernels, compiled for each supported GPU without running them."""

import re

import pytest
import torch

from qtensor.backends import scratch_limit
from qtensor.backends.plan import Card, Plan
from qtensor.backends.reference.attention import Attention
from qtensor.backends.reference.rotary import ROTATIONS, Heads, Segment
from qtensor.ops.rotary import expanded

pytest.importorskip("triton")

from qtensor.backends.triton.attention import fused, portable
from qtensor.backends.triton.hopper import attention as hopper
from tests.backends.aot import specialize
from tests.backends.test_targets import CPU, TARGETS, assembly, empty

KERNELS = [
    *(pytest.param(portable, arch, id=f"{arch}") for arch in TARGETS),
    pytest.param(hopper, 90, id="gluon"),
]


def launches(kernel, arch, mode, L=500, S=500, D=128, B=2, H=4, mask=None, plan=None):
    q, k = empty(B, H, L, D), empty(B, H, S, D)
    call = Attention(q, k, k, mask and empty(B, 1, S, dtype=mask).expand(B, H, S), 0.1, mode)
    return kernel.works(plan or Plan(Card(CPU, arch, 128)), call, empty(B, L, H, D))


@pytest.mark.parametrize(("kernel", "arch"), KERNELS)
@pytest.mark.parametrize(("mode", "D", "mask"), [("fast", 128, torch.bfloat16), ("accurate", 72, None)])
def test_every_launch_fits_and_attention_uses_tensor_cores(kernel, arch, mode, D, mask):
    every = launches(kernel, arch, mode, D=D, mask=mask)
    # The quantizers hardly differ between the modes, and take most of the time to compile.
    *_, code = (assembly(launch, arch) for launch in every[0 if mode == "fast" or kernel is hopper else 3 :])
    assert any(op in code for op in TARGETS[arch][1])
    assert isinstance(arch, str) or ("cp.async" in code and "st.global.v4" in code)
    assert ("e4m3" in code) == (kernel is hopper and mode == "fast")  # RTX 30 cards have no FP8


@pytest.mark.parametrize(("kernel", "arch"), [(portable, 89), (hopper, 90)])
@pytest.mark.parametrize("mask", [None, torch.bool])
def test_a_new_length_compiles_nothing(kernel, arch, mask):
    variants = {
        (launch.kernel, str(specialize(launch, arch)[1][1:]))
        for L, S in [(2, 2), (77, 256), (4608, 4609), (4097, 512), (130_000, 130_000)]
        for B, H in [(1, 1), (2, 16), (3, 5)]
        for launch in launches(kernel, arch, "fast", L, S, 72, B, H, mask)
    }
    assert len(variants) == 5


@pytest.mark.parametrize(("kernel", "arch"), [(portable, 89), (hopper, 90)])
@pytest.mark.parametrize("mode", ["fast", "accurate"])
def test_scratch_is_bounded(kernel, arch, mode):
    plan = Plan(Card(CPU, arch, 128))
    launches(kernel, arch, mode, 130_000, 130_000, H=40, mask=torch.bool, plan=plan)
    assert scratch_limit() / 3 < plan.scratch_size <= scratch_limit()


def fused_launches(plan, norm, rotation, lengths, B=2, H=8):
    widths = ROTATIONS[rotation]
    tables = [width and empty(B, sum(lengths), 1, 64 * width, dtype=torch.float32) for width in widths]
    xs = [empty(B, T, H, 128) for T in lengths]
    q = expanded(Heads(tuple(Segment(x, empty(128), *tables) for x in xs), norm, 1e-6, rotation))
    call = Attention(q, torch.cat(xs, 1).transpose(1, 2), Heads(tuple(map(Segment, xs))), None, 0.1, "fast")
    return fused.works(plan, call, empty(B, sum(lengths), H, 128))


@pytest.mark.parametrize(
    ("arch", "norm", "rotation"),
    [(90, "per_head", "pairs"), (86, "none", "compact_pairs"), ("gfx1201", "per_head", "complex")],
)
def test_quantizers_that_make_their_inputs_fit(arch, norm, rotation):
    for launch in fused_launches(Plan(Card(CPU, arch, 128)), norm, rotation, [300, 77])[:-1]:
        assert re.search(r"ld\.global\.v4|cp\.async\.cg|_load_b128", assembly(launch, arch))


@pytest.mark.parametrize("arch", [89, 90])
def test_with_made_inputs_new_lengths_compile_nothing_and_scratch_is_bounded(arch):
    variants = set()
    for lengths, B in ([1, 2], 1), ([77, 4096], 2), ([512, 4097], 3), ([256, 130_000], 2):
        plan = Plan(Card(CPU, arch, 128))
        every = fused_launches(plan, "per_head", "pairs", lengths, B)
        variants |= {(launch.kernel, str(specialize(launch, arch)[1][1:])) for launch in every}
        assert plan.scratch_size <= scratch_limit()
    assert len(variants) == 5
