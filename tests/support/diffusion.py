"""Tiny diffusers models and pipelines, with the real library's classes."""

import diffusers
import torch
import transformers
from vocabularies import SIZE, small_tokenizer


def unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        **options,
    ).eval()


def flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    ).eval()


MODELS = {"unet": unet, "flux": flux}


def inputs_of(model, seed=0, batch=1):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    inputs = {"encoder_hidden_states": random(batch, 6, 32), "timestep": random(batch).sigmoid()}
    if isinstance(model, diffusers.UNet2DConditionModel):
        return inputs | {"sample": random(batch, 4, 8, 8)}
    places = {"img_ids": random(16, 3), "txt_ids": random(6, 3)}
    return (
        inputs
        | places
        | {"hidden_states": random(batch, 16, 16), "pooled_projections": random(batch, 32)}
    )


@torch.no_grad()
def output_of(model):
    return model(**inputs_of(model)).sample


def _vae():
    return diffusers.AutoencoderKL(block_out_channels=(32,), shift_factor=0.0)


def stable_diffusion():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.CLIPTextConfig(vocab_size=SIZE, num_hidden_layers=1, **sizes, **ids)
    tokenizer = small_tokenizer()
    tokenizer.model_max_length, tokenizer.pad_token = 16, tokenizer.convert_ids_to_tokens(1)
    return diffusers.StableDiffusionPipeline(
        vae=_vae(),
        text_encoder=transformers.CLIPTextModel(config).eval(),
        tokenizer=tokenizer,
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def flux_pipeline():
    unused = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, _vae(), transformer=flux(), **unused)


def denoiser_of(pipeline):
    return pipeline.components.get("unet") or pipeline.transformer


def image_of(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    generator, prompt = torch.Generator().manual_seed(0), {"prompt": "a red door"}
    if isinstance(pipeline, diffusers.FluxPipeline):
        prompt = {"prompt_embeds": torch.ones(1, 6, 32), "pooled_prompt_embeds": torch.ones(1, 32)}
    settings = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
    return pipeline(**prompt, **settings, generator=generator).images
