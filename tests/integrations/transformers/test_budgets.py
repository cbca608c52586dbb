"""Budgets and calibration through `from_pretrained` and `save_pretrained`."""

import copy
import json

import pytest
import torch
import transformers
from checks import assert_same_weight, runs_natively
from safetensors.torch import load_file, save_file
from samples import logits, tiny_llama, tiny_moe
from transformers import AutoModelForCausalLM

import tsquant
from tsquant import TsQuantConfig


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=96, n_embd=160, n_layer=4, n_head=4, n_positions=64)
    return transformers.GPT2LMHeadModel(config).eval()


def assert_same_model(model, expected):
    for (name, ours), theirs in zip(model.named_parameters(), expected.parameters(), strict=True):
        if isinstance(theirs, tsquant.QuantizedTensor):
            assert_same_weight(ours, theirs)
        else:
            assert ours.equal(theirs), name
    with runs_natively():
        assert logits(model).equal(logits(expected))


@pytest.mark.parametrize("build", [tiny_llama, tiny_moe, tiny_gpt2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_loading_gives_what_quantize_gives(tmp_path, build, dtype):
    build().save_pretrained(tmp_path, max_shard_size="100KB")
    options = {"bits": 6.3, "skip": "*.1.mlp.up_proj" if build is tiny_llama else None}
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    tsquant.quantize_(expected, **options)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=dtype, quantization_config=TsQuantConfig(**options), device_map="auto"
    )
    assert_same_model(model, expected)
    assert not model.hf_quantizer.requires_calibration


def test_a_state_dict_in_place_of_files():
    expected, config = tiny_llama(), TsQuantConfig(bits=5)
    sources = {"config": copy.deepcopy(expected.config), "state_dict": expected.state_dict()}
    model = type(expected).from_pretrained(None, **sources, quantization_config=config)
    tsquant.quantize_(expected, config)
    assert_same_model(model, expected)


def test_a_new_head_stays_float_and_counts(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, num_labels=32, quantization_config=TsQuantConfig(bits=6)
    )
    report = tsquant.summary(model)
    assert report.rows[-1].reason == "not in the checkpoint"
    assert 5.8 < report.bits_per_weight <= 6


def test_errors_in_the_first_pass_name_their_cause(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="smallest possible is bits="):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=TsQuantConfig(bits=2))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"1.mlp.up_proj.weight: the weight holds NaN"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=TsQuantConfig(bits=5))


@pytest.mark.parametrize(
    "build", [tiny_llama, *(pytest.param(b, marks=pytest.mark.slow) for b in (tiny_moe, tiny_gpt2))]
)
def test_a_calibrated_model_reloads(tmp_path, build):
    report = tsquant.quantize_(model := build(), bits=5.5, calibration="self")
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (saved["bits"], saved["calibrated"]) == (5.5, True)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_model(again, model)
    assert again.lm_head.weight is again.get_input_embeddings().weight or build is tiny_moe
    assert again.hf_quantizer.requires_calibration
    assert tsquant.summary(again).bits_per_weight == report.bits_per_weight <= 5.5


def test_a_config_without_its_calibration_data_is_refused(tmp_path):
    (model := tiny_llama()).save_pretrained(tmp_path)
    tsquant.quantize_(model, "int4", calibration=[torch.randint(96, (4, 32))])
    assigned = TsQuantConfig()
    assigned.calibration = "self"
    for config in (model.config.quantization_config, assigned):
        with pytest.raises(ValueError, match=r"TsQuantConfig (with calibration=|itself)"):
            AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    with pytest.raises(ValueError, match="pass calibration= as well"):
        tsquant.quantize_(tiny_llama(), model.config.quantization_config)


def test_a_later_call_does_not_hide_a_calibration():
    tsquant.quantize_(model := tiny_llama(), skip="*.mlp", calibration=[torch.randint(96, (4, 32))])
    with pytest.warns(tsquant.TsQuantWarning, match="already quantized"):
        tsquant.quantize_(model)
    assert model.config.quantization_config.calibrated
