"""Output error against float32 on pretrained models and real inputs: `python -m benchmarks.accuracy`.

It needs transformers and scikit-image. Text comes from Python's language reference, and photographs from
scikit-image. Every error is measured on inputs that `analyze` did not see.
"""

import copy
import pydoc_data.topics
from functools import partial

import skimage
import torch
import transformers

import qtensor
from benchmarks import peers
from qtensor import BlockWiseINT8, ConvRot, TensorWiseINT8

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins")


def texts(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    topics = [
        " ".join(text.split()) for _, text in sorted(pydoc_data.topics.topics.items()) if len(text) > 2000
    ]
    return [
        dict(tokenizer(text, return_tensors="pt", truncation=True, max_length=128)) for text in topics[:16]
    ]


def photos(_):
    images = (skimage.transform.resize(getattr(skimage.data, name)(), (224, 224, 3)) for name in PHOTOS)
    return [{"pixel_values": torch.tensor(image).float().permute(2, 0, 1)[None] * 2 - 1} for image in images]


def fp8_rows(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def simulated_fp8(model):
    for layer in peers.chosen_layers(model):
        layer.set_weight(fp8_rows(layer.weight))
        layer.owners[0].module.register_forward_pre_hook(lambda _, args: fp8_rows(args[0]))


def blockwise(model):
    rules = {
        layer.name: BlockWiseINT8(64) for layer in peers.chosen_layers(model) if layer.weight.shape[1] % 128
    }
    qtensor.quantize_(model, BlockWiseINT8(), rules=rules)


def analyzed(budget, inputs, model):
    rules = qtensor.analyze(model, lambda model: [model(**x) for x in inputs], budget)
    qtensor.quantize_(model, rules=rules)


def contenders(seen, budget):
    modes = {f"ConvRot {mode}": ConvRot(activations=mode) for mode in ("row", "block", "two_pass", "float")}
    layouts = modes | {"per-channel INT8": TensorWiseINT8(per_channel=True)}
    return {
        **{name: partial(qtensor.quantize_, layout=layout) for name, layout in layouts.items()},
        "BlockWiseINT8": blockwise,
        f"analyze, budget {budget:.1%}": partial(analyzed, budget, seen),
        **{name: peer for name, peer in peers.PEERS.items() if name != "sdnq"},
        "per-row FP8, simulated": simulated_fp8,
    }


@torch.no_grad()
def compare(name, kind, make_inputs, budget):
    model, inputs = kind.from_pretrained(name).float().eval(), make_inputs(name)
    for module in model.modules():
        module._keep_in_fp32_modules = None  # T5 lists its `wo`, for fp16's sake
    expected = [model(**x).last_hidden_state for x in inputs[1::2]]
    lines = [f"\n{name}: {len(peers.chosen_layers(model))} layers"]
    for label, apply in contenders(inputs[::2][:4], budget).items():
        apply(candidate := copy.deepcopy(model))
        pairs = zip(inputs[1::2], expected, strict=True)
        errors = torch.stack([(candidate(**x).last_hidden_state - y).norm() / y.norm() for x, y in pairs])
        lines.append(f"  {label:<26}{errors.mean():.2%} ± {errors.std() / len(errors) ** 0.5:.2%}")
    print("\n".join(lines), flush=True)


if __name__ == "__main__":
    compare("google/flan-t5-base", transformers.T5EncoderModel, texts, 0.018)
    compare("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModel, texts, 0.02)
    compare("google/vit-base-patch16-224", transformers.AutoModel, photos, 0.02)
