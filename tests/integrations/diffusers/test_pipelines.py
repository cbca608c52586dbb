"""Pipelines run quantized models: offloaded, with LoRA, compiled and optimized."""

import copy
from unittest import mock

import diffusers
import pytest
import torch
from accelerate import cpu_offload
from checks import assert_near, assert_same_weights, quantized_names, runs_natively
from diffusers import DiffusionPipeline, PipelineQuantizationConfig
from diffusion import denoiser_of, flux_pipeline, image_of, stable_diffusion
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from replays import replayed

import tsquant
import tsquant.diffusers
from tsquant import TsQuantConfig, TsQuantWarning

OPTIONS = {"format": "int8", "convolutions": "int8"}
CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=[stable_diffusion, flux_pipeline])
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    request.param().save_pretrained(path := tmp_path_factory.mktemp("pipeline"))
    return path


def load(folder, **options):
    config = DiffusionPipeline.load_config(folder)
    absent = {name: None for name, entry in config.items() if entry == [None, None]}
    return DiffusionPipeline.from_pretrained(folder, **absent, **options)


@pytest.fixture
def pipeline(folder):
    names = [name for name in ("unet", "transformer", "text_encoder") if (folder / name).exists()]
    config = PipelineQuantizationConfig(
        quant_mapping=dict.fromkeys(names, TsQuantConfig(**OPTIONS))
    )
    return load(folder, quantization_config=config)


def test_a_pipeline_is_near_its_float_self_and_reloads_exactly(folder, pipeline, tmp_path):
    with runs_natively():
        image = image_of(pipeline)
    assert_near(image, image_of(load(folder)), 0.03)
    pipeline.save_pretrained(tmp_path)
    assert image_of(load(tmp_path)).equal(image)


def test_tsquant_can_be_named_as_the_backend(folder, pipeline):
    opened = load(folder, quantization_config=PipelineQuantizationConfig("tsquant", OPTIONS))
    assert_same_weights(denoiser_of(opened), denoiser_of(pipeline))
    assert quantized_names(opened.vae)


def offload_sequentially(pipeline):
    """diffusers asks for "cpu:0", to which accelerate cannot bring back even a float parameter."""

    def offload(model, device, **options):
        return cpu_offload(model, CPU, **options)

    with mock.patch("accelerate.cpu_offload", offload):
        pipeline.enable_sequential_cpu_offload(device="cpu")
    assert denoiser_of(pipeline).device.type == "meta"


OFFLOADS = {
    "model": lambda each: each.enable_model_cpu_offload(device="cpu"),
    "sequential": offload_sequentially,
    "leaves": lambda each: each.enable_group_offload(CPU, offload_type="leaf_level"),
    "blocks": lambda each: each.enable_group_offload(CPU, num_blocks_per_group=1),
}


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading_keeps_the_weights_quantized_and_the_image_equal(pipeline, offload):
    expected, names = image_of(pipeline), quantized_names(denoiser_of(pipeline))
    OFFLOADS[offload](pipeline)
    for _ in range(2):
        with runs_natively():
            assert image_of(pipeline).equal(expected)
    assert quantized_names(denoiser_of(pipeline)) == names


@pytest.mark.filterwarnings("ignore:.*is being stored as floats")
def test_offloading_groups_to_disk_is_refused(pipeline, tmp_path):
    # From version 0.44 on, diffusers refuses this by itself.
    with pytest.raises((RuntimeError, ValueError), match=r"offload to the CPU|memory offloading"):
        denoiser_of(pipeline).enable_group_offload(
            CPU, offload_type="leaf_level", offload_to_disk_path=str(tmp_path)
        )


def test_lora_loads_fuses_and_unfuses(folder, pipeline, tmp_path):
    plain = load(folder)
    is_unet = isinstance(plain, diffusers.StableDiffusionPipeline)
    targets = ["to_q", "to_v", *["conv1"] * is_unet]
    denoiser_of(plain).add_adapter(
        LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    )
    layers = {"unet" if is_unet else "transformer": get_peft_model_state_dict(denoiser_of(plain))}
    plain.save_lora_weights(tmp_path, **{f"{name}_lora_layers": x for name, x in layers.items()})
    before, base = image_of(pipeline), copy.deepcopy(denoiser_of(pipeline))

    pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    adapted, expected = image_of(pipeline), image_of(plain)
    assert (adapted - expected).norm() < 0.3 * (before - expected).norm()
    with pytest.warns(TsQuantWarning, match="rounds a quantized weight again"):
        pipeline.fuse_lora()
    with runs_natively():
        assert (image_of(pipeline) - expected).norm() < 0.3 * (before - expected).norm()
    pipeline.unfuse_lora()
    pipeline.unload_lora_weights()
    assert_same_weights(denoiser_of(pipeline), base)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_denoiser_compiles_as_one_graph(pipeline, backend):
    torch.compiler.reset()
    expected = image_of(pipeline)
    denoiser_of(pipeline).compile(backend=backend, fullgraph=True)
    with runs_natively():
        assert_near(image_of(pipeline), expected, 0.01)


def test_the_denoiser_is_replayed_after_optimize_(pipeline):
    expected = image_of(pipeline)
    tsquant.optimize_(denoiser_of(pipeline))
    with replayed():
        assert_near(image_of(pipeline), expected, 0.01)
