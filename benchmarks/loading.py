"""Quantizing, saving and loading a model through each interface: `python -m benchmarks.loading FOLDER`.

Times are in seconds, the best of three, with files in the page cache. Loading ends on the GPU, if any.
"""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
import torchao.quantization
import transformers

import qtensor
from benchmarks import models, peers
from benchmarks.layers import DEVICE
from benchmarks.timing import wall_seconds
from qtensor.checkpoint import convert
from qtensor.integrations import diffusers as for_diffusers
from qtensor.integrations import torchao as for_torchao
from qtensor.integrations import transformers as for_transformers


def show(label, runs):
    """Each of `runs` prepares a call, untimed, and returns it."""
    times = {name: min(wall_seconds(prepare(), 1) for _ in range(3)) for name, prepare in runs.items()}
    print(f"{label:<26}", "  ".join(f"{name} {time:.3f}" for name, time in times.items()), flush=True)


def through_torchao(model):
    names = {layer.name for layer in peers.chosen_layers(model)}
    torchao.quantization.quantize_(model, for_torchao.QTensorConfig(), lambda _, name: name in names)


def quantizing(model):
    ways = {"qtensor": qtensor.quantize_, "through torchao": through_torchao, **peers.PEERS}
    show("quantize_", {name: lambda f=f: partial(f, copy.deepcopy(model)) for name, f in ways.items()})


def saving_and_loading(label, model, config, folder):
    floats, codes, file = folder / "bf16", folder / "int8", folder / "int8.safetensors"

    def pretrained(path, **options):
        return type(model).from_pretrained(path, dtype=torch.bfloat16, device_map=DEVICE, **options)

    def empty():
        return copy.deepcopy(model).to("meta")

    model.save_pretrained(floats)
    quantized = pretrained(floats, quantization_config=config)
    saves = {
        "bf16": lambda: partial(model.save_pretrained, floats),
        "save_pretrained": lambda: partial(quantized.save_pretrained, codes),
        "save": lambda: partial(qtensor.save, quantized, file),
        "convert": lambda: partial(convert, floats, folder / "converted.safetensors", overwrite=True),
    }
    show(f"{label}, saving", saves)
    loads = {
        "bf16": lambda: partial(pretrained, floats),
        "quantizing": lambda: partial(pretrained, floats, quantization_config=config),
        "from_pretrained": lambda: partial(pretrained, codes),
        "load_": lambda: partial(qtensor.load_, empty(), file, device=DEVICE),
    }
    show(f"{label}, loading", loads)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--heads", type=int, default=24, help="of 128 columns; FLUX.1 has 24")
    options = parser.parse_args()
    flux, _ = models.build("flux", DEVICE, heads=options.heads)
    with torch.device(DEVICE):
        sizes = {"d_model": 128 * options.heads, "d_ff": 320 * options.heads, "num_heads": 2 * options.heads}
        t5 = transformers.T5EncoderModel(transformers.T5Config(num_layers=4, **sizes)).bfloat16()
    quantizing(flux)
    for label, model, host in ("diffusers", flux, for_diffusers), ("transformers", t5, for_transformers):
        print(f"\n{type(model).__name__}, {sum(p.nbytes for p in model.parameters()) / 1e9:.2f} GB in bf16")
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            saving_and_loading(label, model, host.QTensorConfig(), Path(folder))


if __name__ == "__main__":
    main()
