"""What the reader makes of old, odd and damaged files."""

import random
from functools import cache

import pytest
import torch
from decoders import decoder, quantized
from gguf_files import LLAMA3, altered, exported, longrope, read_model, tensors_of

import tsquant
from tsquant.errors import CheckpointError
from tsquant.interop.gguf.architectures import ARCHITECTURES
from tsquant.interop.gguf.container import GgufFile, open_gguf
from tsquant.interop.gguf.reader import read_config, read_tensors


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    return cache(
        lambda kind: exported(quantized(decoder(kind), "int8", target="gguf"), folder / kind)
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def config_of(path):
    return read_config(open_gguf(path))


def floats(*values):
    return "F32", torch.tensor(values, dtype=torch.float32).view(torch.uint8)


_NEWER_KEYS = ("vocab_size", "attention.key_length", "attention.value_length", "rope.freq_base")


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [
        (
            "llama",
            dict.fromkeys((*_NEWER_KEYS, "rope.dimension_count"))
            | {"expert_count": 0, "expert_used_count": 0, "rope.scaling.finetuned": False},
            {"head_dim": 16, "rms_norm_eps": 1e-6, "vocab_size": 448, "model_type": "llama"},
        ),
        (
            "llama",
            {"rope.scale_linear": 4.0},
            {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}},
        ),
        (
            "llama",
            {"rope.scaling.type": "none", "rope.scaling.factor": 4.0},
            {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}},
        ),
        ("gpt2", {"vocab_size": None}, {"n_inner": 256, "tie_word_embeddings": True}),
        ("phi3", {"attention.sliding_window": 100}, {"sliding_window": 100}),
        (
            "gemma2",
            dict.fromkeys(("attention.sliding_window", "attn_logit_softcapping")),
            {"sliding_window": 4096, "attn_logit_softcapping": 50},
        ),
        (
            "gemma3_text",
            dict.fromkeys(("attention.sliding_window", "attention.sliding_window_pattern")),
            {"layer_types": ["full_attention"] * 2},
        ),
        (
            "qwen2_moe",
            dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"))
            | {"feed_forward_length": 64},
            {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
        ),
        (
            "qwen3_5_text",
            {"attention.recurrent_layers": None},
            {"layer_types": ["linear_attention", "full_attention"]},
        ),
        ("bert", {"pooling_type": 1}, {"pooling_type": "mean"}),
        ("qwen2", {"attention.sliding_window": 4096}, {"sliding_window": None}),
        ("qwen2", {"use_parallel_residual": True}, {"model_type": "qwen2"}),
    ],
)
def test_older_files_get_the_defaults_of_llama_cpp(sample, path, kind, keys, expected):
    config = config_of(altered(sample(kind), path, keys))
    assert {name: getattr(config, name) for name in expected} == expected


def test_a_file_without_a_count_of_key_heads_has_one_for_each_head(tmp_path, path):
    source = exported(quantized(decoder(num_key_value_heads=4)), tmp_path / "new.gguf")
    config = config_of(altered(source, path, {"attention.head_count_kv": None}))
    assert config.num_key_value_heads == 4


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("llama", {"general.architecture": "mamba\n"}, r"architecture is 'mamba\\n', and only"),
        ("llama", {"general.type": "adapter"}, "general.type is 'adapter'"),
        ("llama", {"prism.hadamard.version": 1}, "rotated"),
        ("llama", {"block_count": 2**31 - 1}, "block_count is 2147483647.*tensors for 1 blocks"),
        ("llama", {"block_count": 2**31}, "block_count is 2147483648"),
        ("llama", {"block_count": None}, "lacks the key llama.block_count"),
        ("llama", {"nextn_predict_layers": 2**30, "block_count": 2**30}, "block_count"),
        ("llama", {"embedding_length": 128}, "embedding_length is 128.*only 64"),
        ("llama", {"feed_forward_length": 2**30}, "feed_forward_length is 1073741824"),
        ("llama", {"feed_forward_length": 128}, r"ffn_gate.weight has the shape \[96, 64\]"),
        ("llama", {"attention.head_count": 0}, "head_count is 0"),
        ("llama", {"attention.head_count": "4"}, "head_count is '4'"),
        ("llama", {"attention.head_count_kv": 3}, "must divide the 4 heads"),
        ("llama", {"attention.head_count": 6}, "Transformers refuses.*not a multiple"),
        ("llama", {"attention.layer_norm_rms_epsilon": float("nan")}, "is nan"),
        ("llama", {"rope.dimension_count": 8}, "dimension_count is 8"),
        ("llama", {"rope.scaling.type": "longrope"}, "type is 'longrope'"),
        ("llama", {"rope.scaling.attn_factor": 1.5}, "rope.scaling.attn_factor"),
        ("llama", {"attention.causal": False}, "causal is False"),
        ("llama", {"attention.scale": 0.5}, "setting 'llama.attention.scale'"),
        ("llama", {"attention.clamp_kqv": 8.0}, "setting 'llama.attention.clamp_kqv'"),
        ("mixtral", {"expert_used_count": 5}, "expert_used_count is 5"),
        ("mixtral", {"expert_weights_scale": 2.0}, "expert_weights_scale is 2.0"),
        ("mixtral", {"expert_count": 8}, r"ffn_gate_inp.weight has the shape \[4, 64\]"),
        ("gemma2", {"rope.freq_base_swa": 5.0}, "must equal rope.freq_base"),
        ("lfm2", {"attention.head_count_kv": [4, 2]}, "must have one count"),
        ("lfm2", {"attention.head_count_kv": [2, 2]}, "shortconv.*has no place"),
        ("qwen3_5_text", {"rope.dimension_sections": [4, 0, 0, 0]}, "without a position"),
        ("gpt2", {"context_length": 2**30}, "position_embd.weight has the shape"),
    ],
)
def test_keys_that_are_absurd_or_would_be_ignored_are_refused(sample, path, kind, keys, message):
    with pytest.raises(CheckpointError, match=f"model.gguf: .*{message}"):
        config_of(altered(sample(kind), path, keys))


_UP = "blk.0.ffn_up_exps.weight"


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"token_embd.weight": None}, "no matrix token_embd.weight"),
        ("llama", {"blk.0.attn_v.weight": None}, "lacks the tensor blk.0.attn_v.weight"),
        ("llama", {"blk.0.attn_q.scale": floats(2)}, "'blk.0.attn_q.scale', for which Llama"),
        ("llama", {"blk.1.attn_norm.weight": floats(1)}, "'blk.1.attn_norm.weight', for which"),
        ("llama", {"blk.0.attn_qkv.weight": floats(1)}, "'blk.0.attn_qkv.weight', for which"),
        ("llama", {"output_norm.weight": ("Q8_0", torch.zeros(68).byte())}, "must be float"),
        ("llama", {"output_norm.weight": ("I8", torch.zeros(64).byte())}, "the type I8, and only"),
        ("llama", {"rope_freqs.weight": floats(1, 2)}, "must hold 8 positive numbers"),
        ("llama", {"rope_freqs.weight": floats(*[0] * 8)}, "must hold 8 positive numbers"),
        ("qwen2", {"rope_freqs.weight": floats(*[2] * 8)}, "'rope_freqs.weight', for which"),
        ("phi3", {"rope_factors_long.weight": floats(*[2] * 8)}, "lacks.*rope_factors_short"),
        ("gemma2", {"output.weight": ("Q8_0", torch.zeros(448, 68).byte())}, "'output.weight'"),
        ("mixtral", {_UP: ("Q4_0", torch.zeros(4, 96, 36).byte())}, f"Q8_0 and {_UP} is Q4_0"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(sample, path, kind, changes, message):
    with pytest.raises(CheckpointError, match=message):
        config_of(altered(sample(kind), path, tensors=changes))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_any_value_in_any_key_is_read_or_refused(sample, kind):
    file, chance = open_gguf(sample(kind)), random.Random(kind)
    values = [0, 1, 3, -1, 2**18, 2**31 - 1, 2**63, 0.5, float("inf"), True, "", [], [1, 2], ["a"]]
    prefix, refused = file.metadata["general.architecture"], 0
    keys = [key for key in file.metadata if key.startswith(prefix)]
    for key in 2 * keys:
        metadata = file.metadata | {key: chance.choice(values)}
        try:
            read_config(GgufFile(file.path, metadata, file.tensors))
        except CheckpointError:
            refused += 1
    assert refused > len(keys)


def test_blocks_that_draft_tokens_are_left_out_with_a_warning(sample, path):
    keys = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": None}
    altered(sample("qwen3_5_text"), path, keys, {"blk.2.nextn.enorm.weight": floats(*[1] * 64)})
    with pytest.warns(tsquant.TsQuantWarning, match="MTP"):
        assert read_model(path).config.num_hidden_layers == 2


def test_a_yarn_key_that_llama_cpp_ignores_is_pointed_out(sample, path):
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    altered(sample("qwen3"), path, keys | {"rope.scaling.yarn_attn_factor": 0.875})
    with pytest.warns(tsquant.TsQuantWarning, match="yarn_attn_factor of 0.875 is not applied"):
        assert "attention_factor" not in config_of(path).rope_parameters


@pytest.mark.parametrize(
    ("kind", "rope", "read_as"),
    [
        ("llama", LLAMA3 | {"original_max_position_embeddings": 8192}, "llama3"),
        ("llama", LLAMA3, "longrope"),
        ("phi3", longrope(8) | {"short_factor": longrope(8)["long_factor"]}, "longrope"),
    ],
)
def test_rope_that_is_stored_in_tensors(tmp_path, path, kind, rope, read_as):
    original = {"original_max_position_embeddings": 64} if kind == "phi3" else {}
    model = quantized(decoder(kind, rope_parameters=rope | {"rope_theta": 5e5}, **original))
    loaded = read_model(exported(model, path))
    assert loaded.config.rope_parameters["rope_type"] == read_as
    inputs = torch.zeros(1), torch.arange(100)[None]
    expected = model.model.rotary_emb(*inputs)
    torch.testing.assert_close(loaded.model.rotary_emb(*inputs), expected, rtol=0, atol=1e-4)
    assert tensors_of(exported(loaded, tmp_path / "again.gguf")) == tensors_of(path)


def test_one_tensor_is_read_for_each_that_is_yielded(sample, monkeypatch):
    file, names, read = open_gguf(sample("llama")), [], GgufFile.read
    config = read_config(file)
    monkeypatch.setattr(GgufFile, "read", lambda file, name: names.append(name) or read(file, name))
    for count, (name, value) in enumerate(read_tensors(file, config), 1):
        assert len(names) == count
        assert isinstance(value, torch.Tensor) == name.endswith("norm.weight")
    assert sorted(names) == sorted(file.tensors)


def test_load_points_to_the_function_that_opens_gguf(path):
    with pytest.raises(CheckpointError, match=r"GGUF file; open it with tsquant\.from_pretrained"):
        tsquant.load(decoder(), exported(quantized(decoder()), path))
