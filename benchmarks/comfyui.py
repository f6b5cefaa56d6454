"""A sampler step of ComfyUI's own FLUX and Wan: `python -m benchmarks.comfyui path/to/ComfyUI`.

The models have their real width, a few blocks and random weights. Each contender loads the same file in a
process of its own: see `turns.py`. A turn's time is the median step of its second half.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import turns
from benchmarks.timing import synchronize
from qtensor.checkpoint import convert

# "stock" is ComfyUI's own INT8, and "backend" the same loader with qtensor's nodes merely installed.
CONTENDERS = ("float", "stock", "backend", "qtensor", "qtensor_fast")
LATENTS = {"flux": (1, 16, 128, 128), "wan": (1, 16, 21, 60, 104)}  # 1024 × 1024; 480p and 81 frames
STEPS = {"flux": 100, "wan": 12}  # of a turn: one to two seconds


def import_comfy(checkout, cpu=False):
    """ComfyUI as a library, on PyTorch's attention."""
    sys.path.append(str(checkout))
    import comfy.cli_args

    comfy.cli_args.args.cpu = cpu or not torch.cuda.is_available()
    comfy.cli_args.args.use_pytorch_cross_attention = True
    import comfy.sample
    import comfy.sd

    return comfy


def randomized(model):
    """A state dict under which each layer keeps the size of its input."""

    def fill(key, tensor):
        noise = torch.randn(tensor.shape)
        if tensor.dim() > 1:
            return noise / tensor[0].numel() ** 0.5
        return noise / 10 + key.endswith(("weight", "scale"))

    return {key: fill(key, tensor) for key, tensor in model.state_dict().items()}


def sample(comfy, model, latent, text, steps, callback=None):
    """What the KSampler node does, from fixed noise and a fixed text embedding of these shapes."""
    generator = torch.Generator().manual_seed(1)
    noise, context, pooled = (torch.randn(shape, generator=generator) for shape in (latent, text, (1, 768)))
    prompt = [[context, {"pooled_output": pooled, "guidance": 3.5}]]
    settings = steps, 1.0, "euler", "simple", prompt, prompt, torch.zeros(latent)
    return comfy.sample.sample(model, noise, *settings, callback=callback, disable_pbar=True)


def write_files(checkout, name, tiny, folder):
    comfy = import_comfy(checkout)
    options = {"device": "meta", "dtype": torch.bfloat16, "operations": comfy.ops.manual_cast}
    if name == "flux":
        heads = 2 if tiny else 24
        options |= {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096}
        options |= {"hidden_size": 128 * heads, "num_heads": heads, "mlp_ratio": 4.0, "patch_size": 2}
        options |= {"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "txt_ids_dims": []}
        options |= {
            "depth": 1 if tiny else 2,
            "depth_single_blocks": 1 if tiny else 4,
            "guidance_embed": True,
        }
        model = comfy.ldm.flux.model.Flux(**options)
    else:
        heads, ffn = (2, 512) if tiny else (40, 13824)
        model = comfy.ldm.wan.model.WanModel(
            dim=128 * heads, num_heads=heads, ffn_dim=ffn, num_layers=2, **options
        )
    with comfy.model_management.get_torch_device():
        state = {key: w.bfloat16() for key, w in randomized(model).items()}
    save_file(state, folder / f"{name}_float.safetensors")
    convert(folder / f"{name}_float.safetensors", folder / f"{name}.safetensors")


def load(comfy, name, contender, folder):
    path = str(folder / (f"{name}_float.safetensors" if contender == "float" else f"{name}.safetensors"))
    if contender in ("float", "stock"):
        return comfy.sd.load_diffusion_model(path)
    from qtensor.integrations.comfyui import attention, loader, nodes

    nodes.register()
    model = comfy.sd.load_diffusion_model(path) if contender == "backend" else loader.load(path)
    return attention.with_attention(model, "fast") if contender == "qtensor_fast" else model


@torch.inference_mode()
def prepare(checkout, name, contender, compiled, tiny, folder):
    """A function that samples, given a callback for each step, and the outcome of four steps."""
    comfy = import_comfy(checkout)
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    model = load(comfy, name, contender, folder)
    model = TorchCompileModel.execute(model, "inductor")[0] if compiled else model
    latent = [min(size, 4) if tiny and axis > 1 else size for axis, size in enumerate(LATENTS[name])]
    run = torch.inference_mode(partial(sample, comfy, model, latent, (1, 8 if tiny else 512, 4096)))
    output, seconds = turns.first_call(partial(run, 4))
    return partial(run, 4 if tiny else STEPS[name]), {"first_call_s": seconds, "sample": output.numpy()}


def median_step(run):
    times = []

    def tick(*_):
        synchronize()
        times.append(time.perf_counter())

    run(tick)
    return statistics.median(b - a for a, b in pairwise(times[len(times) // 2 :])) * 1e3


def compare(args, name, folder):
    with turns.new_process() as process:
        process.submit(write_files, args.checkout, name, args.tiny, folder).result()
    cases = [(name, each, False) for each in args.eager] + [(name, each, True) for each in args.compiled]
    prepared = {case: partial(prepare, args.checkout, *case, args.tiny, folder) for case in cases}
    results = turns.compete(prepared, args, median_step)
    first = torch.from_numpy(next(iter(results.values()))["sample"])
    for (_, contender, compiled), figures in results.items():
        figures["error"] = ((torch.from_numpy(figures["sample"]) - first).norm() / first.norm()).item()
        stock = results.get((name, "stock", compiled))
        gain = f" {stock['wall_ms'] / figures['wall_ms']:.2f}x stock" if stock else ""
        print(
            f"{name:<6}{contender:<14}{'compiled' if compiled else 'eager':<9}", turns.describe(figures), gain
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--models", nargs="+", default=list(LATENTS), choices=LATENTS)
    parser.add_argument("--eager", nargs="*", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--compiled", nargs="*", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--tiny", action="store_true", help="narrow models and few tokens, to try the script")
    turns.add_arguments(parser)
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "torch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            compare(args, name, Path(folder))


if __name__ == "__main__":
    main()
