"""`quantize` and `inspect` take a diffusers model, or a whole pipeline."""

import json
from pathlib import Path

import pytest
import torch
from checks import assert_same_weights, quantized_names
from diffusers import DiffusionPipeline
from diffusion import flux, flux_pipeline, image_of, stable_diffusion

import tsquant
from tsquant import TsQuantWarning


def test_a_model_keeps_its_dtype_and_its_other_files(run):
    (expected := flux().bfloat16()).save_pretrained("flux", max_shard_size="100KB")
    Path("flux/README.md").write_text("A card.")
    report = json.loads(run("quantize", "flux", "out", "--format", "int4", "--json"))
    assert report["nbytes"] == tsquant.quantize_(expected, "int4").nbytes
    assert_same_weights(type(expected).from_pretrained("out", torch_dtype=torch.bfloat16), expected)
    assert Path("out/README.md").read_text() == "A card."
    assert len(list(Path("out").glob("*.safetensors*"))) == 1
    assert "match their SHA-256 hashes" in run("inspect", "out")
    assert "already quantized" in run("quantize", "out", "again", status=1)
    assert "no model that tsquant has quantized" in run("inspect", "flux", status=1)
    assert "--prompt is for" in run("quantize", "flux", "again", "--prompt", "Hi", status=1)


def test_a_pipeline_comes_out_whole_with_its_autoencoder_float(run):
    (expected := stable_diffusion()).save_pretrained("sd")
    Path("sd/all-in-one.ckpt").write_bytes(b"weights")
    flags = "--convolutions", "int8", "--skip", "unet.mid_block", "--override", "*.fc1=int4"
    with pytest.warns(TsQuantWarning, match="leaves out all-in-one.ckpt"):
        assert "not counted above: vae." in run("quantize", "sd", "out", *flags)
    tsquant.quantize_(expected.unet, convolutions="int8", skip="mid_block")
    tsquant.quantize_(expected.text_encoder, overrides={"*.fc1": "int4"})
    opened = DiffusionPipeline.from_pretrained("out")
    assert_same_weights(opened.unet, expected.unet)
    assert_same_weights(opened.text_encoder, expected.text_encoder)
    assert not quantized_names(opened.vae)
    assert image_of(opened).equal(image_of(expected))

    listed = json.loads(run("inspect", "out", "--json"))
    assert {row["name"].partition(".")[0] for row in listed["rows"]} == {"unet", "text_encoder"}
    file = Path("out/unet/diffusion_pytorch_model.safetensors")
    file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    assert "the checkpoint is damaged" in run("inspect", "out", status=1)


def test_a_second_run_replaces_the_first_and_patterns_choose_models(run):
    stable_diffusion().save_pretrained("sd")
    run("quantize", "sd", "out")
    run("quantize", "sd", "out", "--skip", "text_encoder", "--override", "vae=int8")
    opened = DiffusionPipeline.from_pretrained("out")
    models = opened.unet, opened.vae, opened.text_encoder
    assert [bool(quantized_names(each)) for each in models] == [True, True, False]
    error = run("quantize", "sd", "other", "--skip", "mid_block", status=1)
    assert "'mid_block' matches nothing to quantize in the pipeline" in error
    assert not Path("other").exists()


def test_shards_that_save_pretrained_wrote_do_not_outlive_a_run(run):
    (pipeline := flux_pipeline()).save_pretrained("flux")
    run("quantize", "flux", "out")
    tsquant.quantize_(pipeline.transformer, "int4")
    pipeline.transformer.save_pretrained("out/transformer", max_shard_size="50KB")
    pipeline.transformer.save_pretrained("lone", max_shard_size="50KB")
    with pytest.warns(TsQuantWarning, match="has your own changes"):
        run("quantize", "flux", "out", "--skip", "*.proj_out")
    run("quantize", "flux/transformer", "lone", "--skip", "*proj_out")
    for folder in ("out/transformer", "lone"):
        assert len(list(Path(folder).glob("*.safetensors*"))) == 1
        opened = type(pipeline.transformer).from_pretrained(folder)
        assert opened.x_embedder.weight.format.name == "int8"
        assert not any("proj_out" in name for name in quantized_names(opened))


def test_a_pipeline_of_variants_and_links_with_a_part_of_its_autoencoder_named(run):
    stable_diffusion().to(torch.bfloat16).save_pretrained("sd", variant="bf16")
    Path("sd/config.json").write_text("{}")
    Path("sd/tokenizer").rename("shared")
    Path("sd/tokenizer").symlink_to(Path("shared").resolve())
    run("quantize", "sd", "out", "--override", "vae.decoder=int4")
    opened = DiffusionPipeline.from_pretrained("out", torch_dtype=torch.bfloat16)
    assert {name.partition(".")[0] for name in quantized_names(opened.vae)} == {"decoder"}
    assert {row["dtype"] for row in json.loads(run("inspect", "out", "--json"))["rows"]} == {
        "bfloat16"
    }
    assert "matches nothing" in run("quantize", "sd", "x", "--override", "*.decoder=int8", status=1)
