"""Each architecture goes to a GGUF file and back. test_llama_cpp.py compares with llama.cpp."""

import gguf
import pytest
import torch
import transformers
from checks import assert_near, float_twin
from decoders import decoder, quantized, tiny_config
from ggml_blocks import random_blocks
from gguf_files import YARN, altered, exported, longrope, read_model, tensors_of
from samples import token_ids

import tsquant
from tsquant.formats.table import K_QUANTS
from tsquant.interop.gguf.architectures import ARCHITECTURES
from tsquant.interop.gguf.container import open_gguf
from tsquant.interop.gguf.storage import NEGATED_EXP
from tsquant.interop.gguf.target import GGUF
from tsquant.weights import find_weights


@torch.no_grad()
def assert_same_outputs(model, expected):
    ids = token_ids(1, 24)
    assert_near(float_twin(model)(ids)[0], float_twin(expected)(ids)[0], 1e-5)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_model_comes_back_and_goes_out_again_unchanged(tmp_path, kind):
    model = quantized(decoder(kind), "int4", target="gguf")
    loaded = read_model(first := exported(model, tmp_path / "first.gguf"))
    assert_same_outputs(loaded, model)
    assert tensors_of(exported(loaded, tmp_path / "second.gguf")) == tensors_of(first)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "gpt_oss", "gpt2"])
def test_float_tensors_come_back_in_bfloat16(tmp_path, kind):
    model = quantized(decoder(kind, torch.bfloat16), skip="*.0.*")
    loaded = read_model(first := exported(model, tmp_path / "first.gguf"), torch.bfloat16)
    torch.testing.assert_close(
        float_twin(loaded).state_dict(), float_twin(model).state_dict(), rtol=0, atol=0
    )
    assert tensors_of(exported(loaded, tmp_path / "second.gguf")) == tensors_of(first)


def test_a_float_tensor_keeps_its_type_until_its_values_change(tmp_path):
    model = quantized(decoder(dtype=torch.float16), skip="*.k_proj")
    loaded = read_model(first := exported(model, tmp_path / "first.gguf"), torch.float32)
    assert tensors_of(exported(loaded, tmp_path / "second.gguf")) == tensors_of(first)
    loaded.model.layers[0].self_attn.k_proj.weight.data *= 1.001
    assert tensors_of(exported(loaded, first))["blk.0.attn_k.weight"][0] == "F32"


def test_the_decay_rates_of_qwen3_5_survive_their_logarithm():
    stored = NEGATED_EXP.to_file(3 * torch.randn(100_000))
    assert NEGATED_EXP.to_file(NEGATED_EXP.from_file(stored)).equal(stored)


def test_stacked_tensors_are_split_and_stacked_again(tmp_path):
    model = quantized(decoder("mixtral"), "int8")
    file, changes = open_gguf(plain := exported(model, tmp_path / "plain.gguf")), {}
    for stack, parts in [
        ("attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ]:
        names = [f"blk.0.{part}.weight" for part in parts]
        changes |= dict.fromkeys(names)
        changes[f"blk.0.{stack}.weight"] = "Q8_0", torch.cat([*map(file.read, names)], -2)
    loaded = read_model(stacked := altered(plain, tmp_path / "stacked.gguf", tensors=changes))
    assert_same_outputs(loaded, model)
    assert tensors_of(exported(loaded, tmp_path / "again.gguf")) == tensors_of(stacked)


def test_what_llama_cpp_takes_in_float32_is_written_so(tmp_path):
    for kind, names in {
        "qwen2_moe": ["blk.0.ffn_gate_inp.weight", "blk.0.ffn_gate_inp_shexp.weight"],
        "lfm2": ["blk.0.shortconv.conv.weight"],
        "gpt_oss": ["blk.0.ffn_up_exps.bias"],
        "bert": ["token_types.weight", "position_embd.weight"],
    }.items():
        model = quantized(decoder(kind, torch.bfloat16), embeddings=None)
        tensors = tensors_of(exported(model, tmp_path / "model.gguf"))
        assert {tensors[name][0] for name in names} == {"F32"}


def test_quantized_token_types_are_written_exactly(tmp_path):
    model = quantized(decoder("bert"), overrides={"*.token_type_embeddings": "int4"})
    loaded = read_model(exported(model, tmp_path / "model.gguf"))
    assert open_gguf(tmp_path / "model.gguf").metadata["tokenizer.ggml.token_type_count"] == 2
    table = loaded.embeddings.token_type_embeddings.weight
    assert type(table) is torch.nn.Parameter
    assert table.equal(model.embeddings.token_type_embeddings.weight.dequantize())


def test_blocks_that_span_value_heads_keep_their_order_as_a_permutation(tmp_path):
    name, model = "blk.0.ssm_out.weight", decoder("qwen3_5_text", linear_num_value_heads=8)
    plain, data = (
        exported(quantized(model), tmp_path / "plain.gguf"),
        random_blocks("Q4_K", (64, 256)),
    )
    source = altered(plain, tmp_path / "source.gguf", tensors={name: ("Q4_K", data)})
    loaded = read_model(source)
    weight = loaded.model.layers[0].linear_attn.out_proj.weight
    in_file = torch.tensor(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType.Q4_K))
    assert weight.format.permutation
    torch.testing.assert_close(
        weight.dequantize(), in_file.view(64, 4, 2, 32).transpose(1, 2).flatten(1)
    )
    assert tensors_of(exported(loaded, tmp_path / "again.gguf")) == tensors_of(source)


def test_the_target_keeps_blocks_inside_value_heads():
    model = decoder("qwen3_5_text", linear_num_value_heads=8)
    (weight,) = [each for each in find_weights(model) if "out_proj" in each.name]
    assert "splits blocks of 256" in GGUF.why_unsupported(weight, K_QUANTS["Q4_K"]).reason
    narrow = decoder("qwen3_5_text", linear_key_head_dim=16, linear_value_head_dim=16)
    with pytest.raises(ValueError, match=r"out_proj.*splits blocks of 32.*skip="):
        quantized(narrow, target="gguf")


def _with_images(kind, text_kind, vision):
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny_config(text_kind).to_dict(), vision_config=vision
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


_TOWER = {"hidden_size": 48, "intermediate_size": 40}


@pytest.mark.parametrize(
    "make",
    [
        lambda: _with_images(
            "gemma3", "gemma3_text", _TOWER | {"num_hidden_layers": 1, "image_size": 32}
        ),
        lambda: _with_images(
            "qwen3_5", "qwen3_5_text", _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
        ),
        lambda: transformers.AutoModelForMaskedLM.from_config(tiny_config("bert")).eval(),
    ],
    ids=["gemma3", "qwen3_5", "bert"],
)
def test_parts_that_llama_cpp_does_not_run_are_left_out_with_a_warning(tmp_path, make):
    model = quantized(make(), target="gguf")
    with pytest.warns(tsquant.TsQuantWarning, match=r"leaves out (model.vis|cls.pred)"):
        loaded = read_model(exported(model, tmp_path / "model.gguf"))
    assert_same_outputs(loaded, getattr(model, "bert", model))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"rope_parameters": longrope(8) | {"factor": 2.0}}, "rope_type='longrope'"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor=2.0"),
        ("qwen2", {"head_dim": 32}, "head_dim=32"),
        ("qwen2", {"rope_parameters": YARN | {"truncate": False}}, "truncate=False"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias=True"),
        ("gemma2", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar=64"),
        ("gemma2", {"final_logit_softcapping": None}, "no final_logit_softcapping"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "silu"}, "hidden_activation='silu'"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob=True"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, r"mlp_only_layers=\[0\]"),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "linear_value_head_dim=64"),
        ("qwen3_5_text", {"rope_parameters": {"mrope_section": [4, 0, 0]}}, "mrope_section"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit=3.0"),
        ("lfm2", {"conv_bias": True}, "conv_bias=True"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx=True"),
        ("bert", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("bert", {"is_decoder": True}, "is_decoder=True"),
    ],
)
def test_settings_that_llama_cpp_would_run_differently_are_refused(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        quantized(decoder(kind, **changes), target="gguf")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": False}}, "truncate=False"),
        ("phi3", {"rope_parameters": longrope(8)}, "context size is at most 4096"),
        ("phi3", {"sliding_window": 64}, "only up to 64 tokens"),
        ("mixtral", {"sliding_window": 64}, "only up to 64 tokens"),
    ],
)
def test_differences_that_published_models_have_get_a_warning(tmp_path, kind, changes, message):
    with pytest.warns(tsquant.TsQuantWarning, match=message):
        exported(quantized(decoder(kind, **changes)), tmp_path / "model.gguf")


def test_a_model_must_have_the_tensors_of_its_architecture(tmp_path):
    path, model = tmp_path / "model.gguf", quantized(decoder("qwen3"))
    with pytest.raises(ValueError, match=r"^embed_tokens.weight: .* no such tensor"):
        exported(model.model, path)
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias = torch.nn.Parameter(torch.ones(attention.q_proj.out_features))
    assert "blk.0.attn_q.bias" in tensors_of(exported(model, path))
    attention.o_proj.bias = torch.nn.Parameter(torch.ones(64))
    with pytest.raises(ValueError, match=r"o_proj.bias: .* no such tensor"):
        exported(model, path)
    attention.o_proj.bias, attention.q_norm = None, torch.nn.Identity()
    with pytest.raises(ValueError, match=r"lacks model.layers.0.self_attn.q_norm.weight"):
        exported(model, path)
