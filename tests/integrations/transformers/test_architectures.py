"""Tiny random versions of Transformers' architectures. A dequantizing fallback fails the test."""

import ast
import warnings

import pytest
import torch
import transformers
from checks import assert_near, float_twin, runs_natively
from shrinking import tiny_config
from transformers.models.auto import modeling_auto

import tsquant
from tsquant.integrations.transformers.streaming import quantize_checkpoint
from tsquant.runtime import compiling

pytestmark = pytest.mark.sweep

FAMILIES = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
# An architecture in several families runs in the last of them.
ARCHITECTURES = {name: family for family, names in FAMILIES.items() for name in names}
# These use a weight in an op that has no fused kernel. docs/compatibility.md lists them.
FALLBACKS = {"mobilebert", "rwkv"}
LEAST_COUNT = 100
# `optimize_` compiles these whole, among many more.
COMPILED = {
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
    "phi3",
    "gpt2",
    "gpt_neox",
}
# These go to compressed-tensors under their original keys, among many more.
EXPORTED = COMPILED - {"gpt2"} | {"deepseek_v3", "qwen2_moe", "bert", "vit"}
# Transformers fails on any compressed-tensors checkpoint of these, as it splits their weights.
UNREADABLE = {"hrm_text"}


def inputs_for(family, config):
    if family == "ImageClassification":
        size = getattr(config, "image_size", 64)
        return {"pixel_values": torch.randn(2, 3, *([size] * 2 if isinstance(size, int) else size))}
    ids = torch.randint(3, 90, (2, 8))
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "Seq2SeqLM" else {})


def working_float_model(name, folder):
    """The class, a saved float model and its inputs, or None if no tiny version of it runs."""
    family = ARCHITECTURES[name]
    auto = getattr(transformers, f"AutoModelFor{family}")
    try:
        config = tiny_config(name)
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > 40_000_000:
                return None
        auto.from_config(config).save_pretrained(folder)
        model, inputs = auto.from_pretrained(folder), inputs_for(family, config)
        first, second = model(**inputs).logits, model(**inputs).logits
    except Exception:
        return None
    is_usable = first.abs().max() > 1e-20 and first.equal(second)
    return (auto, model, inputs) if is_usable else None


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_an_architecture(tmp_path, name):
    if (found := working_float_model(name, tmp_path / "float")) is None:
        pytest.skip("no tiny float version runs")
    auto, model, inputs = found
    # Float activations make the comparison tight enough to catch a single wrong layer.
    config = tsquant.TsQuantConfig("int4", activations="float")
    report = tsquant.quantize_(model, config)
    loaded = auto.from_pretrained(tmp_path / "float", quantization_config=config)
    loaded.save_pretrained(tmp_path / "quantized")
    reloaded = auto.from_pretrained(tmp_path / "quantized")
    expected = float_twin(model)(**inputs).logits

    with warnings.catch_warnings(record=True) as caught, runs_natively():
        warnings.simplefilter("always")
        output = model(**inputs).logits
        assert reloaded(**inputs).logits.equal(loaded(**inputs).logits)
        assert_near(loaded(**inputs).logits, output, 1e-3)
    assert_near(output, expected, 1e-3)
    assert tsquant.summary(loaded).nbytes == tsquant.summary(reloaded).nbytes == report.nbytes
    fallbacks = [str(w.message) for w in caught if w.category is tsquant.TsQuantWarning]
    assert bool(fallbacks) == (name in FALLBACKS), fallbacks


def advised_skip(refusal):
    if refusal.endswith("use skip to leave this weight float"):
        return [refusal.partition(":")[0]]
    return ast.literal_eval(refusal.partition("skip=")[2].rstrip("."))


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in FALLBACKS])
@torch.no_grad()
def test_streaming_and_export(tmp_path, record_property, name):
    if (found := working_float_model(name, tmp_path / "float")) is None:
        pytest.skip("no tiny float version runs")
    auto, _, inputs = found
    target = "compressed-tensors"
    config = tsquant.TsQuantConfig("int4", group_size="row", activations="float", embeddings=None)
    (tmp_path / "streamed").mkdir()
    quantize_checkpoint(str(tmp_path / "float"), "auto", config, tmp_path / "streamed")
    output = auto.from_pretrained(tmp_path / "streamed")(**inputs).logits
    loaded = auto.from_pretrained(tmp_path / "float", quantization_config=config)
    assert output.equal(loaded(**inputs).logits)

    if name in UNREADABLE:
        return
    skip = []
    while True:
        try:
            model = auto.from_pretrained(tmp_path / "float")
            tsquant.quantize_(model, "int4", group_size="row", target=target, skip=skip)
            break
        except ValueError as refusal:
            if "Llama 4" in str(refusal) or "nothing to quantize" in str(refusal):
                record_property("refused", str(refusal))
                return
            skip += advised_skip(str(refusal))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tsquant.TsQuantWarning)
        tsquant.export(model, tmp_path / "exported", to=target)
    assert not (name in EXPORTED and (caught or skip))
    # Transformers cannot load packed integers into some models, but can dequantize them first.
    plain = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    exported, problems = auto.from_pretrained(
        tmp_path / "exported", output_loading_info=True, **{} if name in EXPORTED else plain
    )
    assert not problems["missing_keys"]
    assert_near(exported(**inputs).logits, float_twin(model)(**inputs).logits, 1e-3)


def generated_logits(model, ids, mask):
    steps = {"min_new_tokens": 5, "max_new_tokens": 5, "num_beams": 1, "do_sample": False}
    logged = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    return torch.stack(model.generate(ids, attention_mask=mask, **steps, **logged).logits)


@pytest.mark.parametrize("name", [name for name in FAMILIES["CausalLM"] if name not in FALLBACKS])
@torch.no_grad()
def test_optimizing_changes_no_result(tmp_path, monkeypatch, record_property, name):
    """The traced graphs run as they are, since Inductor would take an hour over all of them."""
    monkeypatch.setitem(ARCHITECTURES, name, "CausalLM")
    if (found := working_float_model(name, tmp_path)) is None:
        pytest.skip("no tiny float version runs")
    _, model, inputs = found
    tsquant.quantize_(model, "int4", activations="float")
    prompts = inputs["input_ids"], torch.tensor([[0] * 3 + [1] * 5, [1] * 8])
    try:
        expected = generated_logits(model, *prompts)
    except Exception:
        pytest.skip("the tiny version does not generate")
    monkeypatch.setattr(compiling, "_build", lambda module, *_: lambda inputs: module(*inputs))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tsquant.optimize_(model)
        for _ in range(2):
            assert_near(generated_logits(model, *prompts), expected, 1e-3)
    causes = [str(w.message) for w in caught if w.category is tsquant.TsQuantWarning]
    record_property("eager", causes)
    assert not (causes and name in COMPILED), causes


@torch.no_grad()
def test_enough_architectures_run(tmp_path):
    working = (name for name in ARCHITECTURES if working_float_model(name, tmp_path / name))
    assert len(list(zip(range(LEAST_COUNT), working, strict=False))) == LEAST_COUNT
