"""Unmerging an adapter restores the quantized base bit for bit, or warns that it cannot."""

import warnings

import peft
import pytest
import torch
import transformers
from checks import assert_near, assert_same_weight, quantized_names, relative_error
from samples import logits, tiny_llama, tiny_moe

import tsquant

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(rounds a quantized weight again|no fused kernel)"
)


def gpt2():
    sizes = {"vocab_size": 96, "n_embd": 64, "n_layer": 1, "n_head": 4, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


def lora(**options):
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.LoraConfig(r=4, lora_alpha=2, **options)


def remember_weights(model):
    """Quantizes `model`, and returns a check that its weights are still the same."""
    tsquant.quantize_(model, "int4")
    weights = [model.get_parameter(name) for name in quantized_names(model)]
    pairs = [(weight, weight.clone()) for weight in weights]
    assert pairs
    return lambda: [assert_same_weight(*pair) for pair in pairs]


ADAPTERS = {
    "linear": (tiny_llama, lora),
    "bfloat16": (lambda: tiny_llama().bfloat16(), lora),
    "tied-embeddings": (tiny_llama, lambda: lora(target_modules=["embed_tokens", "lm_head"])),
    "conv1d": (gpt2, lambda: lora(fan_in_fan_out=True)),
    "experts": (tiny_moe, lambda: lora(target_modules=[], target_parameters=["experts.down_proj"])),
    "loha": (tiny_llama, lambda: peft.LoHaConfig(target_modules=["v_proj"], init_weights=False)),
    "vera": (tiny_llama, lambda: peft.VeraConfig(target_modules=["v_proj"], init_weights=False)),
}


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_unmerging_restores_the_base(name, safe_merge):
    build, config = ADAPTERS[name]
    assert_restored = remember_weights(model := build())
    base = logits(model)
    model = peft.get_peft_model(model, config()).eval()
    expected = logits(model)
    for _ in range(2):
        model.merge_adapter(safe_merge=safe_merge)
        assert relative_error(logits(model), base) > 0.003
        model.unmerge_adapter()
        assert_restored()
    assert logits(model).equal(expected)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_several_adapters_with_a_save_in_between(tmp_path, safe_merge):
    assert_restored = remember_weights(base := tiny_llama())
    model = peft.get_peft_model(base, lora(), "first").eval()
    model.add_adapter("second", lora())
    model.merge_adapter(["first", "second"], safe_merge=safe_merge)
    tsquant.save(model, tmp_path / "merged.safetensors")
    with warnings.catch_warnings(action="error"):
        model.unmerge_adapter()
    assert_restored()


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", ["dora", "ia3"])
def test_an_adapter_that_multiplies_warns(method, safe_merge):
    remember_weights(model := tiny_llama())
    config = lora(use_dora=True) if method == "dora" else peft.IA3Config(init_ia3_weights=False)
    model = peft.get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "magnitude" in name:  # Until it is trained, DoRA multiplies by 1.
            parameter.data *= 1 + 0.02 * torch.randn(parameter.shape)
    model.merge_adapter(safe_merge=safe_merge)
    with pytest.warns(tsquant.TsQuantWarning, match="does not restore .* exactly"):
        model.unmerge_adapter()


@pytest.mark.slow
@pytest.mark.parametrize("safe_fusing", [False, True])
def test_diffusers_fuses_and_unfuses(safe_fusing):
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(**sizes, in_channels=4).eval()
    model.__class__ = type("DiT", (type(model), diffusers.loaders.PeftAdapterMixin), {})
    assert_restored = remember_weights(model)
    layer = model.transformer_blocks[0].attn1.to_q
    model.add_adapter(lora(target_modules=["to_q", "to_k"]))
    delta = model.transformer_blocks[0].attn1.to_q.get_delta_weight("default").detach()
    expected = layer.weight.dequantize() + 0.7 * delta
    model.fuse_lora(lora_scale=0.7, safe_fusing=safe_fusing)
    assert_near(layer.weight.dequantize(), expected, 0.12)
    model.unfuse_lora()
    assert_restored()
