"""All that a source holds reaches the result, or is named in a warning."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from converting import write_source
from decoders import decoder, quantized
from folders import read_tree, write_tree
from safetensors.torch import load_file, save_file
from vocabularies import SIZE, TEXT, small_tokenizer

import tsquant
from tsquant import TsQuantWarning

CARRIED = (
    *("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "LICENSE"),
    *("3_Dense/pytorch_model.bin", "sparse_linear.pt", "model_mtp.safetensors", "说明.txt"),
)
LEFT_OUT = (
    *("pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "openvino/openvino_model.xml"),
    *("model.fp16.safetensors", "recipe.yaml", "optimizer.pt", "checkpoint-5/config.json", ".env"),
)
CALIBRATION = ("--calibration", "text.txt")


@pytest.fixture
def source(run):
    Path("text.txt").write_text(TEXT * 400)
    for part in (decoder(), small_tokenizer()):
        part.save_pretrained("source")


def pickle_weights():
    torch.save(load_file("source/model.safetensors"), "source/pytorch_model.bin")
    os.remove("source/model.safetensors")


def test_other_files_are_copied_or_named(run):
    write_tree("float", {name: name for name in (*CARRIED, *LEFT_OUT, ".git/HEAD")})
    Path("float/broken").symlink_to("nowhere")
    with pytest.warns(TsQuantWarning, match="leaves out") as caught:
        run("quantize", "float", "out")
    message, before, after = str(caught[0].message), read_tree("float"), read_tree("out")
    assert all(name in message and name not in after for name in (*LEFT_OUT, "broken"))
    assert all(name not in message and after[name] == before[name] for name in CARRIED)
    assert ".git/HEAD" not in after


def test_exports_carry_or_name_other_files(run):
    for part in (quantized(decoder(), "int4", embeddings=None), small_tokenizer()):
        part.save_pretrained("saved")
    write_tree("saved", {"LICENSE": "terms", "1_Pooling/config.json": "{}"})
    run("export", "saved", "out", "--to", "compressed-tensors")
    assert read_tree("out").keys() == read_tree("saved").keys()
    with pytest.warns(TsQuantWarning, match="of saved: 1_Pooling/config.json, LICENSE$"):
        run("export", "saved", "out.gguf", "--to", "gguf")
    model = transformers.AutoModelForCausalLM.from_pretrained("saved")
    with pytest.warns(TsQuantWarning, match="of saved: 1_Pooling/config.json$"):
        tsquant.export(model, "again", to="compressed-tensors")


@pytest.mark.parametrize("path", ["streamed", "calibrated", "pickle", "converted"])
def test_unused_tensors_are_named(run, source, tmp_path, monkeypatch, path):
    # Models with a head for multi-token prediction tell the loader to drop it in this way.
    ignored = "_keys_to_ignore_on_load_unexpected"
    monkeypatch.setattr(transformers.LlamaForCausalLM, ignored, [r"^mtp\."])
    tensors = load_file("source/model.safetensors") | {"value_head.weight": torch.ones(2)}
    tensors |= {f"mtp.layers.{index}.weight": torch.ones(2) for index in range(20)}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(tensors, "source/model.safetensors", {"format": "pt"})
    if path == "pickle":
        pickle_weights()
    elif path == "converted":
        name = "model.layers.0.mlp.up_proj.weight"
        tensors |= {name: tensors[name].char(), f"{name}_scale": torch.rand(96, 1)}
        scheme = {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}
        settings = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
        write_source(tmp_path, decoder(), tensors, settings)
        Path("source/quantize_config.json").write_text("{}")
    with pytest.warns(TsQuantWarning) as caught:
        run("quantize", "source", "out", *CALIBRATION * (path == "calibrated"))
    messages = " ".join(str(each.message) for each in caught)
    assert "mtp.layers.0.weight and 19 more in mtp" in messages
    assert "value_head.weight" in messages
    assert "inv_freq" not in messages
    assert not Path("out/quantize_config.json").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("command", ["quantize source out --calibration self", "bench source"])
def test_a_truncated_file_is_named(run, source, name, command):
    if name.endswith(".bin"):
        pickle_weights()
    os.truncate(f"source/{name}", 50_000)
    assert f"error: source/{name} is truncated" in run(*command.split(), status=1)
    assert not Path("out").exists()


def test_an_adapter_is_copied_and_never_saved_in_place_of_the_model(run, source):
    import peft

    peft.get_peft_model(decoder(), peft.LoraConfig()).save_pretrained("source")
    assert "has an adapter" in run("quantize", "source", "out", *CALIBRATION, status=1)
    run("quantize", "source", "out")
    assert transformers.AutoModelForCausalLM.from_pretrained("out").peft_config


def test_a_vision_language_model_needs_no_package_for_images(run):
    text = {"vocab_size": SIZE, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1}
    text |= {"eos_token_id": 2, "rope_parameters": {"mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    for part in (transformers.Qwen2VLForConditionalGeneration(config), small_tokenizer()):
        part.save_pretrained("source")
    settings = json.dumps({"processor_class": "Qwen2VLProcessor", "patch_size": 14})
    write_tree("source", {"preprocessor_config.json": settings})
    assert "> Hi" in run("quantize", "source", "out", "--prompt", "Hi")
    assert Path("out/preprocessor_config.json").read_text() == settings


@pytest.mark.slow
def test_a_sentence_transformer_from_the_hub(run, recwarn):
    import sentence_transformers as library

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A ferry.", "Lemons roll. " * 200]
    run("quantize", name, "out")
    assert not any(Path("out").glob("*/*.onnx"))
    ours, theirs = (library.SentenceTransformer(each, device="cpu") for each in ("out", name))
    assert ours.max_seq_length == theirs.max_seq_length == 256
    actual, expected = (each.encode(texts, convert_to_tensor=True) for each in (ours, theirs))
    torch.testing.assert_close(actual.norm(dim=1), torch.ones(2, device="cpu"))
    assert (actual * expected).sum(1).min() > 0.995
