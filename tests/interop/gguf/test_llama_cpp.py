"""Exports in llama.cpp itself. It takes long to build, so only `nox -s llama_cpp` runs these."""

import pytest
import torch
from decoders import decoder, quantized
from gguf_files import GEMMA3_ROPE, LLAMA3, YARN, exported, longrope
from llama_cpp_engine import LENGTH, assert_runs_alike, tokens_in, vocabulary_in_llama_cpp
from vocabularies import export_with, small_tokenizer, texts_for

from tsquant.formats.table import K_QUANTS
from tsquant.interop.gguf.architectures import ARCHITECTURES
from tsquant.interop.gguf.container import open_gguf

pytestmark = pytest.mark.llama_cpp

IDS = torch.randint(256, (LENGTH,), generator=torch.Generator().manual_seed(0))
# The kind of tokenizer that the published models of each type have.
TOKENIZERS = {
    "llama": "llama-bpe",
    "mistral": "tekken",
    "mixtral": "mixtral",
    "smollm3": "smaug-bpe",
    "phi3": "phi-3",
    "gemma2": "gemma",
    "gemma3_text": "gemma",
    "gpt_oss": "gpt-4o",
    "lfm2": "llama-bpe",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2",
    "qwen3": "qwen2",
    "qwen3_moe": "qwen2",
    "qwen3_5_text": "qwen35",
    "gpt2": "gpt-2",
    "bert": "bert",
}
_UNTIED = {"tie_word_embeddings": False}
_SAME_FACTORS = longrope(6) | {"short_factor": longrope(6)["long_factor"]}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_gives_the_same_tokens_and_logits(tmp_path, kind):
    model, vocabulary = quantized(decoder(kind), "lut4", target="gguf"), TOKENIZERS[kind]
    path, texts = export_with(tmp_path / "model.gguf", vocabulary, model), texts_for(vocabulary)
    tokens = tokens_in(vocabulary_in_llama_cpp(path), texts)
    assert tokens == small_tokenizer(vocabulary)(texts).input_ids
    assert_runs_alike(path, model, torch.tensor(tokens[0][:LENGTH]))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True} | _UNTIED),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("mistral", {"head_dim": 32, "sliding_window": None}),
        ("smollm3", {"num_hidden_layers": 4, "initializer_range": 0.1}),
        (
            "phi3",
            {"rope_parameters": _SAME_FACTORS | {"partial_rotary_factor": 0.75}}
            | {"original_max_position_embeddings": 32},
        ),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}),
        (
            "gemma3_text",
            {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": GEMMA3_ROPE},
        ),
        ("gemma3_text", {"final_logit_softcapping": 3.0} | _UNTIED),
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": True}} | _UNTIED),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("lfm2", {"conv_L_cache": 4} | _UNTIED),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen2_moe", {"qkv_bias": False} | _UNTIED),
        ("qwen3", {"head_dim": 32} | _UNTIED),
        ("qwen3_moe", {"head_dim": 32} | _UNTIED),
        ("qwen3_5_text", {"linear_num_value_heads": 2} | _UNTIED),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}),
        ("gpt2", {"n_inner": 96} | _UNTIED),
    ],
)
def test_settings_that_change_the_computation(tmp_path, kind, changes):
    model = quantized(decoder(kind, **changes), "lut4", target="gguf")
    assert_runs_alike(exported(model, tmp_path / "model.gguf"), model, IDS)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_in_the_k_quants_of_a_budget(tmp_path, kind):
    wide = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
    model = decoder(kind, moe_intermediate_size=256, **wide)
    path = exported(quantized(model, bits=5, target="gguf"), tmp_path / "model.gguf")
    assert {each.type for each in open_gguf(path).tensors.values()} & K_QUANTS.keys()
    assert_runs_alike(path, model, IDS)


def test_each_type_of_block(tmp_path):
    overrides = {
        "*.q_proj": "int4",
        "*.k_proj": "int5",
        "*.v_proj": "mxfp4",
        "*.o_proj": {"format": "int4", "zero_point": "float"},
        "*.up_proj": {"format": "int5", "zero_point": "float"},
    }
    model = quantized(decoder(), "lut4", overrides=overrides, skip="*.gate_proj")
    model.model.layers[0].mlp.gate_proj.bfloat16()
    assert_runs_alike(exported(model, tmp_path / "model.gguf"), model, IDS)
