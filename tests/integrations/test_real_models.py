"""Published checkpoints through quantize, run, save and reload."""

import copy
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from checks import assert_near, float_twin, quantized_names, relative_error, runs_natively
from samples import SMOLLM

import tsquant
from tsquant import TsQuantConfig

TEXT = "The lighthouse keeper climbed the stairs each evening, and he loved every step of it."
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def text_inputs(name):
    return dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))


def image():
    return F.interpolate(torch.randn(1, 3, 14, 14), size=224, mode="bicubic")


MODELS = {
    "openai-community/gpt2": ("CausalLM", text_inputs),
    "google/flan-t5-small": (
        "Seq2SeqLM",
        lambda name: text_inputs(name) | {"decoder_input_ids": torch.tensor([[0, 37, 659]])},
    ),
    "openai/whisper-tiny": (
        "SpeechSeq2Seq",
        lambda name: {
            "input_features": torch.randn(1, 80, 3000) / 2,
            "decoder_input_ids": torch.tensor([[50258, 50259, 50359]]),
        },
    ),
    "dslim/bert-base-NER": ("TokenClassification", text_inputs),
    "google/vit-base-patch16-224": ("ImageClassification", lambda name: {"pixel_values": image()}),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_checkpoint_round_trips(tmp_path, name):
    task, make_inputs = MODELS[name]
    auto, inputs = getattr(transformers, f"AutoModelFor{task}"), make_inputs(name)
    model = auto.from_pretrained(name, quantization_config=TsQuantConfig())
    with runs_natively():
        output = model(**inputs).logits
    assert tsquant.summary(model).bits_per_weight < 13
    assert_near(output, float_twin(model)(**inputs).logits, 0.03)
    assert_near(output, auto.from_pretrained(name)(**inputs).logits, 0.06)
    model.save_pretrained(tmp_path)
    assert auto.from_pretrained(tmp_path)(**inputs).logits.equal(output)


def test_a_square_conv1d_is_grouped_along_its_inputs():
    layer = transformers.Conv1D(64, 64)
    layer.weight.data *= torch.logspace(-2, 2, 64)  # Only groups of one output cope with this.
    input, weight = torch.randn(3, 64), layer.weight.detach().clone()
    tsquant.quantize_(layer, "int4")
    with runs_natively():
        assert_near(layer(input)[:, :8], input @ weight[:, :8], 0.15)


def test_t5_keeps_its_float32_layers_under_float16(tmp_path):
    name, auto = "google/flan-t5-small", transformers.AutoModelForSeq2SeqLM
    inputs = MODELS[name][1](name)
    config = TsQuantConfig(overrides={"encoder.*.wo": "int8"})
    model = auto.from_pretrained(name, dtype=torch.float16, quantization_config=config)
    assert any(name.endswith("wo.weight") for name in quantized_names(model))
    model.save_pretrained(tmp_path)
    assert auto.from_pretrained(tmp_path)(**inputs).logits.equal(model(**inputs).logits)


def test_a_chat_model_answers_after_a_reload(tmp_path):
    generator = transformers.pipeline(
        "text-generation", SMOLLM, model_kwargs={"quantization_config": TsQuantConfig("int4")}
    )
    assert tsquant.summary(generator.model).bits_per_weight <= 5.4
    generator.model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with runs_natively():
        first, second = (
            each(chat, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]
            for each in (generator, transformers.pipeline("text-generation", tmp_path))
        )
    assert "Paris" in first
    assert second == first


def test_a_classifier_quantized_inside_its_pipeline():
    classifier = transformers.pipeline("text-classification", SST2)
    tsquant.quantize_(classifier.model, "int4")
    with runs_natively():
        results = classifier([TEXT, "A dull and clumsy film."], batch_size=2)
    assert [result["label"] for result in results] == ["POSITIVE", "NEGATIVE"]


def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = SentenceTransformer(name, model_kwargs={"quantization_config": TsQuantConfig()})
    with runs_natively():
        vector = model.encode(TEXT)
    assert vector @ SentenceTransformer(name).encode(TEXT) >= 0.999
    model.save(str(tmp_path))
    assert np.array_equal(SentenceTransformer(str(tmp_path)).encode(TEXT), vector)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_tiny_patch16_224"])
@pytest.mark.timm
@torch.no_grad()
def test_timm(tmp_path, name):
    import timm

    model, input = timm.create_model(name, pretrained="." in name).eval(), image()
    tsquant.quantize_(model)
    with runs_natively():
        output = model(input)
    assert_near(output, float_twin(model)(input))
    tsquant.save(model, tmp_path / "model.safetensors")
    tsquant.load(again := timm.create_model(name).eval(), tmp_path / "model.safetensors")
    assert again(input).equal(output)


def test_a_diffusers_transformer_inside_its_pipeline(tmp_path):
    import diffusers

    def transformer():
        sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
        return diffusers.DiTTransformer2DModel(sample_size=16, out_channels=8, **sizes).eval()

    vae = diffusers.AutoencoderKL().eval()

    def draw(model):
        pipeline = diffusers.DiTPipeline(model, vae, diffusers.DDIMScheduler()).to("cpu")
        generator = torch.Generator().manual_seed(0)
        result = pipeline([1], generator=generator, num_inference_steps=2, output_type="np")
        return torch.from_numpy(result.images)

    model = transformer()
    tsquant.quantize_(model, "int4")
    with runs_natively():
        picture = draw(model)
    assert_near(picture, draw(float_twin(model)))
    tsquant.save(model, tmp_path / "model.safetensors")
    tsquant.load(again := transformer(), tmp_path / "model.safetensors")
    assert draw(again).equal(picture)


@torch.no_grad()
@pytest.mark.slow
def test_calibration_helps_a_real_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # Prose that every installation has.
    sentences = [line for line in inspect.getdoc(torch.nn.LSTM).split(".") if line.strip()]
    sentences += inspect.getdoc(torch.autograd.backward).split(".")
    inputs = [
        tokenizer(
            sentences[at::3], padding=True, truncation=True, max_length=48, return_tensors="pt"
        )
        for at in range(3)
    ]
    plain, unseen, errors = transformers.AutoModel.from_pretrained(name), text_inputs(name), []
    for calibration in (inputs, None):
        tsquant.quantize_(model := copy.deepcopy(plain), "int4", calibration=calibration)
        with runs_natively():
            errors.append(relative_error(model(**unseen)[0], plain(**unseen)[0]))
    assert errors[0] < 0.95 * errors[1]
