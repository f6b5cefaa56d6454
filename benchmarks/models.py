"""Unmodified diffusers transformers with random weights and a few blocks, and inputs for them."""

from functools import partial
from math import prod

import diffusers
import torch


def flux(heads=24, head_dim=128, tokens=4096, text=512, batch=1, double=2, single=4):
    axes = (head_dim // 8, head_dim * 7 // 16, head_dim * 7 // 16)
    model = diffusers.FluxTransformer2DModel(
        num_layers=double,
        num_single_layers=single,
        attention_head_dim=head_dim,
        num_attention_heads=heads,
        axes_dims_rope=axes,
    )
    return model, {
        "hidden_states": torch.randn(batch, tokens, 64),
        "encoder_hidden_states": torch.randn(batch, text, 4096),
        "pooled_projections": torch.randn(batch, 768),
        "timestep": torch.rand(batch),
        "img_ids": torch.randint(64, (tokens, 3)).float(),
        "txt_ids": torch.zeros(text, 3),
    }


def flux_12b(double=19, single=38, **sizes):
    """Built in bf16, since several contenders' 48 GB of fp32 would not fit the card."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        return flux(double=double, single=single, **sizes)
    finally:
        torch.set_default_dtype(torch.float32)


def flux2(heads=24, head_dim=128, tokens=4096, text=512, batch=1, double=2, single=4):
    model = diffusers.Flux2Transformer2DModel(
        num_layers=double,
        num_single_layers=single,
        attention_head_dim=head_dim,
        num_attention_heads=heads,
        joint_attention_dim=1024,
        axes_dims_rope=(head_dim // 4,) * 4,
    )
    return model, {
        "hidden_states": torch.randn(batch, tokens, 128),
        "encoder_hidden_states": torch.randn(batch, text, 1024),
        "timestep": torch.rand(batch),
        "guidance": torch.rand(batch),
        "img_ids": torch.randint(64, (tokens, 4)).float(),
        "txt_ids": torch.zeros(text, 4),
    }


def wan(heads=40, head_dim=128, tokens=4096, text=512, batch=1, layers=2, ffn=13824, latent=None):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=heads, attention_head_dim=head_dim, ffn_dim=ffn, num_layers=layers
    )
    return model, {
        "hidden_states": torch.randn(batch, 16, *(latent or (1, tokens // 4, 16))),
        "timestep": torch.rand(batch) * 1000,
        "encoder_hidden_states": torch.randn(batch, text, 4096),
    }


def qwen_image(heads=24, head_dim=128, tokens=4096, text=512, batch=1, layers=4, latent=None):
    """With a `latent` of (1, height, width) patches, the prompt is padded too."""
    masks = {"encoder_hidden_states_mask": _prompt_mask(batch, text)} if latent else {}
    latent = latent or (1, tokens // 8, 8)
    axes = (head_dim // 8, head_dim * 7 // 16, head_dim * 7 // 16)
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=layers, attention_head_dim=head_dim, num_attention_heads=heads, axes_dims_rope=axes
    )
    return model, {
        **masks,
        "hidden_states": torch.randn(batch, prod(latent), 64),
        "encoder_hidden_states": torch.randn(batch, text, 3584),
        "timestep": torch.rand(batch),
        "img_shapes": [[latent]] * batch,
    }


def z_image(heads=30, head_dim=128, tokens=4096, text=512, batch=1, layers=4):
    model = diffusers.ZImageTransformer2DModel(
        dim=heads * head_dim,
        n_layers=layers,
        n_refiner_layers=1,
        n_heads=heads,
        n_kv_heads=heads,
        axes_dims=[head_dim // 4, head_dim * 3 // 8, head_dim * 3 // 8],
    )
    for token in model.x_pad_token, model.cap_pad_token:
        torch.nn.init.normal_(token)
    return model, {
        "x": [torch.randn(16, 1, tokens // 8, 32) for _ in range(batch)],
        "t": torch.rand(batch),
        "cap_feats": [torch.randn(text, 2560) for _ in range(batch)],
    }


def ltx2(heads=32, head_dim=128, tokens=6144, text=1024, batch=1, layers=2, rope="split"):
    """By default 121 frames of 768 × 512, with their five seconds of sound."""
    width, sounds = heads * head_dim, min(tokens // 2, 126)
    model = diffusers.LTX2VideoTransformer3DModel(
        num_layers=layers,
        num_attention_heads=heads,
        attention_head_dim=head_dim,
        cross_attention_dim=width,
        audio_num_attention_heads=heads,
        audio_attention_head_dim=head_dim // 2,
        audio_cross_attention_dim=width // 2,
        rope_type=rope,
    )
    return model, {
        "hidden_states": torch.randn(batch, tokens, 128),
        "audio_hidden_states": torch.randn(batch, sounds, 128),
        "encoder_hidden_states": torch.randn(batch, text, 3840),
        "audio_encoder_hidden_states": torch.randn(batch, text, 3840),
        "encoder_attention_mask": _prompt_mask(batch, text),
        "audio_encoder_attention_mask": _prompt_mask(batch, text),
        "timestep": torch.rand(batch) * 1000,
        "num_frames": 16,
        "height": tokens // 32,
        "width": 2,
        "audio_num_frames": sounds,
    }


def hunyuan_video(heads=24, head_dim=128, tokens=4096, text=256, batch=1, double=1, single=2, latent=None):
    model = diffusers.HunyuanVideoTransformer3DModel(
        num_layers=double,
        num_single_layers=single,
        num_refiner_layers=1,
        num_attention_heads=heads,
        attention_head_dim=head_dim,
        rope_axes_dim=(head_dim // 8, head_dim * 7 // 16, head_dim * 7 // 16),
    )
    return model, {
        "hidden_states": torch.randn(batch, 16, *(latent or (1, tokens // 4, 16))),
        "timestep": torch.rand(batch) * 1000,
        "guidance": torch.rand(batch) * 1000,
        "encoder_hidden_states": torch.randn(batch, text, 4096),
        "encoder_attention_mask": _prompt_mask(batch, text),
        "pooled_projections": torch.randn(batch, 768),
    }


def _prompt_mask(batch, text):
    """A prompt that fills three quarters of its tokens."""
    return (torch.arange(text) < text * 3 // 4).float().repeat(batch, 1)


MODELS = {make.__name__: make for make in (flux, flux2, wan, qwen_image, z_image, ltx2, hunyuan_video)}
MODELS |= {
    "flux_12b": flux_12b,
    "flux2_dev": partial(flux2, heads=48),
    "qwen_image_1328": partial(qwen_image, latent=(1, 83, 83)),  # 6889 tokens
    "ltx2_8": partial(ltx2, layers=8),  # with two blocks, a quarter of the step is outside them
    "hunyuan_540p": partial(hunyuan_video, latent=(33, 68, 120)),  # 129 frames: 67,320 tokens
    "wan_480p": partial(wan, latent=(21, 60, 104)),  # 81 frames: 32,760 tokens
    "wan_720p": partial(wan, latent=(21, 90, 160)),  # 75,600 tokens
}


def build(name, device, dtype=torch.bfloat16, **sizes):
    """The model, the same for every call, and a function that runs one step and returns a tensor."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = MODELS[name](**sizes)
    model = torch.nn.Module.to(model, dtype).eval().requires_grad_(False)
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(dtype), inputs)

    def step():
        output = model(**inputs, return_dict=False)[0]
        return torch.stack(output) if isinstance(output, list) else output

    return model, step
