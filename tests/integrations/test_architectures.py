"""Tiny random versions of Transformers' architectures. A dequantizing fallback fails the test."""

import warnings

import pytest
import torch
import transformers
from checks import assert_near, float_twin, runs_natively
from shrinking import tiny_config
from transformers.models.auto import modeling_auto

import tsquant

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


@torch.no_grad()
def test_enough_architectures_run(tmp_path):
    working = (name for name in ARCHITECTURES if working_float_model(name, tmp_path / name))
    assert len(list(zip(range(LEAST_COUNT), working, strict=False))) == LEAST_COUNT
