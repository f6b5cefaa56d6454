"""Tiny diffusers pipelines."""

import inspect

import diffusers
import torch
import transformers


def pipeline(kind, **components):
    missing = {name: None for name, p in inspect.signature(kind).parameters.items() if p.default is p.empty}
    pipe = kind(**missing | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()} | components)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def clip(kind=transformers.CLIPTextModel, width=32):
    sizes = {"hidden_size": width, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.CLIPTextConfig(**sizes, vocab_size=16, bos_token_id=0, eos_token_id=1)).eval()


def t5():
    config = transformers.T5Config(vocab_size=16, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config).eval()


def flux(**changes):
    sizes = {
        "in_channels": 16, "num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2,
        "attention_head_dim": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32,
        "axes_dims_rope": (4, 4, 8),
    }  # fmt: skip
    return diffusers.FluxTransformer2DModel(**sizes | changes).eval()


def wan(**changes):
    sizes = {
        "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4,
        "text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "num_layers": 2, "rope_max_seq_len": 8,
    }  # fmt: skip
    return diffusers.WanTransformer3DModel(**sizes | changes).eval()


def flux_pipeline():
    return pipeline(diffusers.FluxPipeline, transformer=flux(), text_encoder=clip(), text_encoder_2=t5())


def wan_pipeline():
    return pipeline(diffusers.WanPipeline, transformer=wan(), transformer_2=wan(), boundary_ratio=0.5)


def generate(pipe, **options):
    """The latents from a Wan 2.2 pipeline, after a step of each transformer."""
    generator = torch.Generator().manual_seed(0)
    sizes = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 2, "guidance_scale": 1.0}
    text = torch.randn(1, 4, 32, generator=generator).to(pipe._execution_device)
    return pipe(prompt_embeds=text, generator=generator, output_type="latent", **sizes, **options)[0]
