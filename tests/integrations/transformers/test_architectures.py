"""Tiny random versions of Transformers' architectures. A dequantizing fallback fails the test.

Every architecture must pass, unless support/exceptions.py lists it. A listed one must fail in the
listed way, so the lists cannot grow stale.
"""

import ast
import warnings
from contextlib import contextmanager
from functools import partial

import exceptions
import pytest
import torch
import transformers
from checks import assert_near, assert_same_weights, float_twin, runs_natively
from packaging.version import Version
from shrinking import tiny_config
from transformers.models.auto import modeling_auto

import tsquant
from tsquant.integrations.transformers.optimizing import prefill, set_kv_cache
from tsquant.integrations.transformers.optimizing.generation import use_token_loop
from tsquant.integrations.transformers.streaming import quantize_checkpoint
from tsquant.kernels.cpu import take_last_attention
from tsquant.runtime.scope import tallying

pytestmark = pytest.mark.sweep

FAMILIES = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
# An architecture in several families runs in the last of them.
ARCHITECTURES = {name: family for family, names in FAMILIES.items() for name in names}
# These are exported whole, and Transformers loads the export without dequantizing it first.
LOADED_PACKED = {
    "bert",
    "deepseek_v3",
    "gemma2",
    "gemma3_text",
    "gpt_neox",
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "vit",
}
TARGET = "compressed-tensors"


class TransformersFailure(Exception):
    """Transformers failed at a step in which no code of tsquant runs."""


@contextmanager
def transformers_alone(step):
    """Marks the errors that an entry in `exceptions` may excuse. All others fail the test."""
    try:
        yield
    except Exception as error:
        raise TransformersFailure(f"Transformers could not {step}: {error!r}") from error


def each_of(names, expected_failures):
    """Parametrizes a test by `name`. `expected_failures` has the reason for each that must fail."""
    # An older Transformers may not have the fault yet, and its pass does not make an entry stale.
    is_strict = Version(transformers.__version__) >= Version(exceptions.TRANSFORMERS_VERSION)
    marks = {
        name: pytest.mark.xfail(reason=reason, raises=TransformersFailure, strict=is_strict)
        for name, reason in expected_failures.items()
    }
    cases = [pytest.param(name, marks=marks.get(name, ())) for name in names]
    return pytest.mark.parametrize("name", cases)


def warnings_of_tsquant(caught):
    return [str(each.message) for each in caught if each.category is tsquant.TsQuantWarning]


def inputs_for(family, config, sequences=2):
    if family == "ImageClassification":
        size = getattr(config, "image_size", 64)
        return {"pixel_values": torch.randn(2, 3, *([size] * 2 if isinstance(size, int) else size))}
    ids = torch.randint(3, 90, (sequences, 8))
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "Seq2SeqLM" else {})


def float_model(name, family, folder):
    """Saves a tiny float model in `folder`. Gives its auto class, the model and some inputs."""
    auto = getattr(transformers, f"AutoModelFor{family}")
    with transformers_alone("run a tiny float version"):
        config = tiny_config(name)
        with torch.device("meta"):
            assert auto.from_config(config).num_parameters() <= 40_000_000, "it stays too large"
        auto.from_config(config).save_pretrained(folder)
        model, inputs = auto.from_pretrained(folder), inputs_for(family, config)
        first, second = model(**inputs).logits, model(**inputs).logits
        assert first.abs().max() > 1e-20, "its logits vanish or are NaN"
        assert first.equal(second), "its logits are random"
    return auto, model, inputs


@each_of(ARCHITECTURES, exceptions.NO_TINY_VERSION)
@torch.no_grad()
def test_an_architecture(tmp_path, name):
    auto, model, inputs = float_model(name, ARCHITECTURES[name], tmp_path / "float")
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
    fallbacks = warnings_of_tsquant(caught)
    assert bool(fallbacks) == (name in exceptions.FALLBACKS), fallbacks


def running_fused(names):
    """Leaves out those that `test_an_architecture` has shown not to run, or to fall back."""
    return [name for name in names if name not in exceptions.NO_TINY_VERSION | exceptions.FALLBACKS]


@pytest.mark.parametrize("name", running_fused(ARCHITECTURES))
@torch.no_grad()
def test_streaming(tmp_path, name):
    auto, _, inputs = float_model(name, ARCHITECTURES[name], tmp_path / "float")
    config = tsquant.TsQuantConfig("int4", group_size="row", activations="float", embeddings=None)
    (tmp_path / "streamed").mkdir()
    quantize_checkpoint(str(tmp_path / "float"), "auto", config, tmp_path / "streamed")
    with runs_natively():
        output = auto.from_pretrained(tmp_path / "streamed")(**inputs).logits
    loaded = auto.from_pretrained(tmp_path / "float", quantization_config=config)
    assert output.equal(loaded(**inputs).logits)


@pytest.mark.filterwarnings("ignore:.*too little calibration data")
@pytest.mark.parametrize(
    "name", [n for n in running_fused(ARCHITECTURES) if n not in exceptions.TOO_LARGE_TO_CALIBRATE]
)
def test_calibration_from_disk(tmp_path, name):
    auto, model, _ = float_model(name, ARCHITECTURES[name], tmp_path / "float")
    data = [inputs_for(ARCHITECTURES[name], model.config, 16) for _ in range(2)]
    config = tsquant.TsQuantConfig("int4", calibration=data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*calibration runs all earlier blocks again")
        loaded = auto.from_pretrained(tmp_path / "float", quantization_config=config)
    assert bool(warnings_of_tsquant(caught)) == (name in exceptions.SHARED_STATE)
    warnings.filterwarnings("ignore", ".*calibration runs all earlier blocks again")
    tsquant.quantize_(model, config)
    assert_same_weights(loaded, model)


def quantize_for_export(model):
    """Follows the advice of each refusal to skip some weights, and gives what it skipped."""
    skip = []
    while True:
        try:
            tsquant.quantize_(model, "int4", group_size="row", target=TARGET, skip=skip)
            return skip
        except ValueError as refusal:
            message = str(refusal)
            if message.endswith("use skip to leave this weight float"):
                advised = [message.partition(":")[0]]
            elif "skip=[" in message:
                advised = ast.literal_eval(message.partition("skip=")[2].rstrip("."))
            else:
                raise
            assert set(advised) - set(skip), f"this advice was already followed: {message}"
            skip += advised


@each_of(running_fused(ARCHITECTURES), exceptions.UNREADABLE_EXPORTS)
@pytest.mark.filterwarnings("ignore:.*To serve the model in vLLM")
@torch.no_grad()
def test_export(tmp_path, name):
    auto, model, inputs = float_model(name, ARCHITECTURES[name], tmp_path / "float")
    if name in exceptions.NOT_EXPORTED:
        with pytest.raises(ValueError, match=exceptions.NOT_EXPORTED[name]):
            quantize_for_export(model)
        return
    skip = quantize_for_export(model)
    assert bool(skip) == (name in exceptions.PARTLY_EXPORTED), skip
    with warnings.catch_warnings():
        if name not in LOADED_PACKED:
            warnings.filterwarnings("ignore", ".*the export has Transformers' present name")
        tsquant.export(model, tmp_path / "exported", to=TARGET)
    # Transformers cannot load packed integers into some models, but can dequantize them first.
    plain = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    options = {} if name in LOADED_PACKED else plain
    with transformers_alone("load the export"):
        exported, problems = auto.from_pretrained(
            tmp_path / "exported", output_loading_info=True, **options
        )
    assert not problems["missing_keys"]
    assert_near(exported(**inputs).logits, float_twin(model)(**inputs).logits, 1e-3)


def generated_logits(model, input_ids, **_):
    """From a padded batch, so that masks are made."""
    mask = torch.ones_like(input_ids)
    mask[0, :3] = 0
    steps = {
        "min_new_tokens": 5,
        "max_new_tokens": 5,
        "num_beams": 1,
        "do_sample": False,
        "use_cache": model.config.model_type not in exceptions.NO_CACHE,
    }
    logged = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    if model.config.is_encoder_decoder:
        logged["decoder_start_token_id"] = 1
    return torch.stack(model.generate(input_ids, attention_mask=mask, **steps, **logged).logits)


@each_of(running_fused(ARCHITECTURES), exceptions.NO_GENERATION)
@torch.no_grad()
def test_optimizing_changes_no_result(tmp_path, name):
    """The second inputs have other values and sizes than those that are recorded."""
    _, model, inputs = float_model(name, family := ARCHITECTURES[name], tmp_path)
    generates = family in ("CausalLM", "Seq2SeqLM")
    run = partial(generated_logits, model) if generates else lambda **x: model(**x).logits
    others = {
        key: torch.randn(3, *x.shape[1:])
        if x.is_floating_point()
        else torch.randint(3, 90, (3, 11))
        for key, x in inputs.items()
    }
    with transformers_alone("run the float model"):
        run(**inputs)
    tsquant.quantize_(model, "int4", activations="float")
    expected = [run(**each) for each in (inputs, others)]
    with warnings.catch_warnings(record=True) as caught, tallying() as tally:
        warnings.simplefilter("always")
        tsquant.optimize_(model)
        for each, wanted in zip((inputs, others) * 2, expected * 2, strict=True):
            assert_near(run(**each), wanted, 1e-3)
    causes = warnings_of_tsquant(caught)
    assert tally.native_ops
    assert bool(causes) == (name in exceptions.PARTLY_EAGER), causes
    assert all(exceptions.PARTLY_EAGER[name] in each for each in causes[:1]), causes


DECODERS = [name for name, family in ARCHITECTURES.items() if family == "CausalLM"]
# These must be read in chunks, and take a quantized cache.
LONG_CONTEXTS = {
    *("gemma2", "gemma3", "gemma3_text", "gemma3n_text", "gemma4_text", "gpt2", "gpt_neox"),
    *("gpt_oss", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"),
}


@each_of(running_fused(DECODERS), exceptions.NO_GENERATION)
@torch.no_grad()
def test_chunks_and_a_quantized_cache_keep_the_result_or_are_refused(tmp_path, monkeypatch, name):
    """The model stays eager, since the test above covers the replay."""
    _, model, inputs = float_model(name, "CausalLM", tmp_path)
    with transformers_alone("run the float model"):
        expected = generated_logits(model, **inputs)
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 4)
    use_token_loop(model)
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_near(generated_logits(model, **inputs), expected, 1e-3)
    assert len(calls) > len(expected) or name not in LONG_CONTEXTS, "the prompt was not chunked"
    try:
        set_kv_cache(model, "int8")
    except ValueError:
        assert name not in LONG_CONTEXTS
        assert_near(generated_logits(model, **inputs), expected, 1e-3)
        return
    # Later tokens may differ, as a random model's choices are close.
    assert_near(generated_logits(model, **inputs)[0], expected[0], 0.03)
    assert "int16" in take_last_attention()
