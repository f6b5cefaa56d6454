"""Attention beside SDPA in bf16 and the installed peers: `python -m benchmarks.attention [suite ...]`.

Times are in microseconds and include quantizing. Errors are relative L2 against fp32, on normal data.
"""

import argparse
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F

import qtensor
from benchmarks import peers
from benchmarks.layers import as_rtx
from benchmarks.timing import device_microseconds, host_microseconds, wall_seconds
from qtensor import ops
from qtensor.backends.reference import attention as reference
from qtensor.backends.reference.rotary import ROTATIONS

OURS = {mode: partial(qtensor.attention, mode=mode) for mode in ("fast", "accurate")}
PEERS = {name: peers.attention_of(name) for name in peers.ATTENTION if name in peers.PEERS}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def inputs(H, L, S, D):
    return [torch.randn(1, n, H, D, device=DEVICE, dtype=torch.bfloat16).transpose(1, 2) for n in (L, S, S)]


def race(H, L, S=None, D=128, padding=0, contenders=OURS):
    q, k, v = inputs(H, L, S or L, D)
    mask = (
        {"attn_mask": (torch.arange(S or L, device=DEVICE) >= padding).view(1, 1, 1, -1)} if padding else {}
    )
    contenders = {"sdpa": F.scaled_dot_product_attention} | contenders
    runs = {name: partial(f, q, k, v, **mask) for name, f in contenders.items()}
    times = device_microseconds(runs, 0.05 if L * k.shape[2] > 2**23 else 0.01)
    exact = F.scaled_dot_product_attention(q[:, :1, :256].float(), k[:, :1].float(), v[:, :1].float(), **mask)
    print(f"{H} heads of {D}, {L} x {S or L}" + f", {padding} masked" * bool(padding))
    for name, run in runs.items():
        error = (run()[:, :1, :256] - exact).norm() / exact.norm()
        tops = 4 * q.numel() * k.shape[2] / times[name] / 1e6
        gain = times["sdpa"] / times[name]
        print(f"  {name:<14}{times[name]:9.0f} {gain:5.2f}x {tops:5.0f} TOPS {error:6.2%}")


def models():
    """FLUX.1 at 1024 pixels, and Wan at 480p and 720p, with a part of its 40 heads."""
    race(24, 4608, contenders=OURS | PEERS)
    race(10, 32760, contenders=OURS | PEERS)
    race(4, 75600, contenders=OURS | PEERS)


def other_models():
    """FLUX.2, Qwen-Image, Z-Image, LTX-2, and HunyuanVideo with a part of its 24 heads."""
    for H, L, padding in (48, 4608, 0), (24, 7401, 128), (30, 4608, 0), (32, 6144, 0), (6, 67576, 64):
        race(H, L, padding=padding, contenders=OURS | PEERS)


def any_shape():
    """Either side of the rules that leave calls to SDPA. No row should be behind it."""
    for H, L, S in (24, 1024, 1024), (24, 2304, 2304), (24, 4608, 4608), (8, 4096, 4096), (40, 32760, 512):
        race(H, L, S)
    for L, S, padding in (1536, 1536, 100), (6144, 1024, 256), (800, 32760, 0), (32760, 800, 0):
        race(32, L, S, padding=padding)
    race(24, 2304, D=64)


FORMS = {  # the runs of tokens, and the rotation
    "FLUX.1": ([512, 4096], "pairs"),
    "Qwen-Image": ([512, 6889], "complex"),
    "ComfyUI's FLUX.1": ([512, 4096], "matrix"),
}


def fused():
    """Making q and joining v in attention's quantizers, against kernels of their own."""
    for name, form in FORMS.items():
        times = device_microseconds(_ways(*form), 0.05)
        print(f"  {name:<18}", *(f"{way} {time:7.0f}" for way, time in times.items()), sep="   ")


def _ways(lengths, rotation, H=24):
    T = sum(lengths)
    tables = [w and torch.randn(1, T, 1, 64 * w, device=DEVICE) / 2 for w in ROTATIONS[rotation]]
    plain = inputs(H, T, T, 128)
    q, k, v = (list(x.transpose(1, 2).split(lengths, 1)) for x in plain)
    weight = torch.ones_like(q[0][0, 0, 0])
    q, k = (([t for x in runs for t in (x, weight, *tables)], "per_head", 1e-6, rotation) for runs in (q, k))

    def fused():
        keys = ops.rotary(*k, False)[0].transpose(1, 2)
        return ops.fused_attention_op(*q, keys, v, None, 128**-0.5, "fast")

    def apart():
        made = [ops.rotary(*heads, False)[0] for heads in (q, k)] + [torch.cat(v, 1) if v[1:] else v[0]]
        return qtensor.attention(*(x.transpose(1, 2) for x in made))

    return {
        "fused": fused,
        "apart": apart,
        "attention alone": partial(qtensor.attention, *plain),
    }


def other_shapes():
    race(24, 4608, padding=400)
    for D in 64, 72, 120:
        race(24, 4608, D=D)


def padded_queries(cases=((24, 4608, 400), (24, 7000, 400), (16, 34000, 1500))):
    """Chroma's and HunyuanVideo 1.5's masks. By the wall clock, since these calls wait for the GPU."""
    for H, L, padding in cases:
        keep = (torch.arange(L, device=DEVICE) >= padding).view(1, 1, 1, -1)
        args = *inputs(H, L, L, 128), keep & keep.mT
        print(f"{H} heads of 128, {L} x {L}, {padding} queries and keys masked")
        for name, f in ({"sdpa": F.scaled_dot_product_attention} | OURS).items():
            print(f"  {name:<14}{min(wall_seconds(partial(f, *args), 5) for _ in range(3)) * 1e6:9.0f}")


def rtx_path():
    """The kernel and `mma.sync` instructions of an RTX 30 or 40 card, on the card at hand."""
    with as_rtx():
        for H, L in (24, 4608), (10, 32760):
            race(H, L, contenders=OURS | {name: f for name, f in PEERS.items() if name == "comfy_kitchen"})


def break_even():
    """Short sequences, on the kernels even where `attention` would leave them to SDPA."""
    with qtensor.use_backend("triton"):
        for L in 1024, 2048, 3072:
            race(24, L)
        for S in 256, 512, 1024:
            race(24, 16384, S)


def pretrained():
    """A layer's mean error on the q, k and v of real inputs, by each kernel's reference. It needs no GPU."""
    from benchmarks import accuracy

    images = {"facebook/dinov2-small": accuracy.photos, "google/vit-base-patch16-224": accuracy.photos}
    for name, samples in (images | {"google-bert/bert-base-uncased": accuracy.texts}).items():
        model = accuracy.transformers.AutoModel.from_pretrained(name).eval()
        with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as spy:
            for sample in samples(name):
                model(**sample)
        for kernel, roundings in ("sm_90", reference.HOPPER), ("portable", reference.PORTABLE):
            for mode, rounding in roundings.items():
                errors = [_simulated(*call.args[:3], rounding) for call in spy.call_args_list]
                print(f"  {name:<32}{kernel:<10}{mode:<10}{sum(errors) / len(errors):.2%}")


def _simulated(q, k, v, rounding):
    exact = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    out = torch.empty_like(exact)
    reference.attention(reference.Attention(q, k, v, None, q.shape[3] ** -0.5, ""), rounding, out)
    return (out - exact).norm() / exact.norm()


def host():
    q, k, v = inputs(8, 4608, 4608, 128)
    runs = {"sdpa": F.scaled_dot_product_attention} | OURS
    for name, time in host_microseconds({name: partial(f, q, k, v) for name, f in runs.items()}, 20).items():
        print(f"  {name:<9}{time:9.1f}")


if __name__ == "__main__":
    shapes = models, other_models, other_shapes, any_shape, padded_queries
    suites = {suite.__name__: suite for suite in (*shapes, fused, rtx_path, break_even, host, pretrained)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {list(suites)}")
    chosen = parser.parse_args().suites or suites
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "torch", torch.__version__)
    for name in chosen:
        print(f"\n{name}")
        suites[name]()
