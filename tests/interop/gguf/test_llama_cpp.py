"""GGUF files in llama.cpp itself. It takes long to build, so only `nox -s llama_cpp` runs these."""

import pytest
import torch
from checks import assert_near, float_twin
from decoders import decoder, quantized
from vocabularies import SIZE, small_tokenizer

import tsquant

pytestmark = pytest.mark.llama_cpp

LENGTH = 48
_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _ORIGINAL


def in_llama_cpp(model, folder, tokenizer):
    from llama_cpp import Llama  # Not at the top, since every test run imports this file.

    tsquant.export(model, folder / "model.gguf", to="gguf", tokenizer=tokenizer)
    options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    return Llama(str(folder / "model.gguf"), logits_all=True, **options)


@torch.no_grad()
def assert_same_logits(model, folder):
    engine, ids = in_llama_cpp(model, folder, small_tokenizer()), torch.randint(SIZE, (LENGTH,))
    engine.eval(ids.tolist())
    assert_near(torch.tensor(engine.scores[:LENGTH]), float_twin(model)(ids[None]).logits[0], 0.04)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("llama", {"rope_parameters": _LLAMA3 | {"rope_theta": 500.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("mistral", {"head_dim": 32, "sliding_window": None}),
        ("qwen2", {}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn"} | _ORIGINAL}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": False}),
        ("smollm3", {"num_hidden_layers": 4, "initializer_range": 0.1, "attention_bias": False}),
    ],
)
def test_each_architecture(tmp_path, kind, changes):
    assert_same_logits(quantized(decoder(kind, **changes), "lut4", target="gguf"), tmp_path)


def test_each_type_of_block(tmp_path):
    overrides = {
        "*.q_proj": "int4",
        "*.k_proj": "int5",
        "*.v_proj": "mxfp4",
        "*.o_proj": {"format": "int4", "zero_point": "float"},
        "*.up_proj": {"format": "int5", "zero_point": "float"},
    }
    model = quantized(
        decoder(dtype=torch.bfloat16), "lut4", overrides=overrides, skip="*.gate_proj"
    )
    assert_same_logits(model, tmp_path)
