"""A diffusers model is quantized as it loads, is saved, and comes back bit for bit."""

import copy
import json
import pickle

import diffusers
import pytest
import torch
from checks import assert_near, assert_same_weights, quantized_names, run_python, runs_natively
from diffusion import MODELS, flux, inputs_of, output_of, unet

import tsquant
import tsquant.diffusers
from tsquant import CheckpointError, TsQuantConfig, TsQuantWarning

CONFIGS = {
    "int4": TsQuantConfig("int4", convolutions="int8", skip=["*.to_k"]),
    "budget": TsQuantConfig(bits=9, convolutions="auto"),
}


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return type(model), folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "config"), [("unet", "int4"), ("flux", "budget")])
def test_loading_gives_what_quantizing_in_memory_does_and_a_save_keeps_it(
    name, config, dtype, tmp_path
):
    kind, folder = saved(MODELS[name](), tmp_path / "float", max_shard_size="200KB")
    expected = kind.from_pretrained(folder, torch_dtype=dtype)
    report = tsquant.quantize_(expected, CONFIGS[config])
    model = kind.from_pretrained(folder, torch_dtype=dtype, quantization_config=CONFIGS[config])
    assert_same_weights(model, expected)
    assert tsquant.summary(model) == report
    assert model.get_memory_footprint(return_buffers=False) == report.nbytes
    for index, (source, size) in enumerate([(model, "10GB"), (expected, "30KB")]):
        _, result = saved(source, tmp_path / str(index), max_shard_size=size)
        assert (len(list(result.glob("*.safetensors"))) > 2) == (size == "30KB")
        opened, facts = kind.from_pretrained(result, torch_dtype=dtype, output_loading_info=True)
        assert not any(facts.values())
        assert_same_weights(opened, model)
        assert tsquant.summary(opened) == report
        with runs_natively():
            assert output_of(opened).equal(output_of(model))
        assert tsquant.load(kind.from_pretrained(folder, torch_dtype=dtype), result) == report


def test_calibration_while_loading_equals_that_in_memory(tmp_path):
    kind, folder = saved(expected := flux(), tmp_path)
    data = [inputs_of(expected, seed, batch=24) for seed in range(4)]
    config = TsQuantConfig("int4", calibration=data)
    model = kind.from_pretrained(folder, quantization_config=config)
    tsquant.quantize_(expected, config)
    assert_same_weights(model, expected)
    assert model.config.quantization_config.calibrated
    assert model.config.quantization_config._data() is None


def test_a_variant_a_pickle_a_single_file_and_a_device_map(tmp_path):
    kind, _ = saved(expected := flux(), tmp_path, variant="small")
    saved(expected, tmp_path, safe_serialization=False)
    tsquant.quantize_(expected, config := TsQuantConfig("int4"))
    file = str(tmp_path / "diffusion_pytorch_model.small.safetensors")
    for model in (
        kind.from_pretrained(tmp_path, quantization_config=config, variant="small"),
        kind.from_pretrained(tmp_path, quantization_config=config, use_safetensors=False),
        kind.from_pretrained(tmp_path, quantization_config=config, device_map="auto"),
        kind.from_single_file(file, config=str(tmp_path), quantization_config=config),
    ):
        assert_same_weights(model, expected)
        assert output_of(model).equal(output_of(expected))


def test_a_single_file_takes_the_dtype_and_the_model_can_be_cast(tmp_path):
    kind, folder = saved(flux(), tmp_path / "float")
    options = {"config": str(folder), "quantization_config": TsQuantConfig()}
    name = "diffusion_pytorch_model.safetensors"
    model = kind.from_single_file(str(folder / name), torch_dtype=torch.bfloat16, **options)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert_near(output_of(model), output_of(model.to(torch.float32)), 0.03)
    with pytest.raises(ValueError, match="already quantized"):
        kind.from_single_file(str(saved(model, tmp_path / "result")[1] / name), **options)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_of_weight_normed_convolutions_says_why_it_stays_float(tmp_path):
    sizes = {"encoder_hidden_size": 8, "decoder_channels": 8, "decoder_input_channels": 4}
    model = diffusers.AutoencoderOobleck(downsampling_ratios=[2], channel_multiples=[1], **sizes)
    kind, folder = saved(model, tmp_path)
    with pytest.raises(ValueError, match="there is nothing to quantize"):
        kind.from_pretrained(folder, quantization_config=TsQuantConfig(convolutions="int8"))


def test_a_configs_fields_stay_plain_data():
    config = TsQuantConfig()
    assert config.quant_method == config.quant_method.value == "tsquant"
    for method in (config.to_dict()["quant_method"], copy.deepcopy(config.quant_method)):
        assert type(method) is str


def test_modules_that_the_model_keeps_in_float32_stay_so(tmp_path, monkeypatch):
    kind, folder = saved(flux(), tmp_path / "float")
    monkeypatch.setattr(kind, "_keep_in_fp32_modules", ["proj_out"])
    options = {"torch_dtype": torch.bfloat16}
    model = kind.from_pretrained(folder, quantization_config=TsQuantConfig(), **options)
    opened = kind.from_pretrained(saved(model, tmp_path / "result")[1], **options)
    for each in (model, opened):
        assert (type(each.proj_out.weight), each.proj_out.weight.dtype) == (
            torch.nn.Parameter,
            torch.float32,
        )
        assert each.x_embedder.weight.dtype == torch.bfloat16


def test_copies_save_their_own_weights_and_dequantizing_leaves_a_float_model(tmp_path):
    tsquant.quantize_(model := flux(), "int4")
    expected = output_of(model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.dequantize()
    for index, each in enumerate(copies):
        kind, folder = saved(each, tmp_path / str(index))
        assert output_of(kind.from_pretrained(folder)).equal(expected)
    _, folder = saved(model, tmp_path / "float")
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert_near(output_of(kind.from_pretrained(folder)), expected)


@pytest.mark.slow
def test_loading_without_the_import_fails_and_names_tsquant(tmp_path):
    tsquant.quantize_(model := flux())
    model.save_pretrained(tmp_path)
    code = "import sys, diffusers; diffusers.FluxTransformer2DModel.from_pretrained(sys.argv[1])"
    result = run_python("-c", code, tmp_path, succeeds=False)
    assert "Unknown quantization type, got tsquant" in result.stderr


def test_what_cannot_work_is_refused_with_its_cause(tmp_path):
    kind, folder = saved(model := unet(), tmp_path / "float")

    def load(folder=folder, config=CONFIGS["int4"], **options):
        return kind.from_pretrained(folder, quantization_config=config, **options)

    with pytest.raises(ValueError, match="cannot offload to disk"):
        load(device_map={"": "disk"}, offload_folder=tmp_path)
    with pytest.raises(ValueError, match="matches no module"):
        load(config=TsQuantConfig(skip="nothing"))
    with pytest.raises(CheckpointError, match="in the checkpoint, but the model needs"):
        load(cross_attention_dim=48)
    _, result = saved(quantized := load(), tmp_path / "result")
    with pytest.raises(CheckpointError, match="does not fit UNet2DConditionModel"):
        load(result, None, cross_attention_dim=48)
    with pytest.raises(CheckpointError, match="was not loaded as a quantized weight"):
        load(result, None, ignore_mismatched_sizes=True)
    with pytest.raises(ValueError, match="stores only safetensors"):
        saved(quantized, tmp_path / "pickle", safe_serialization=False)
    model.mid_block.resnets[0].conv1.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"mid_block.resnets.0.conv1.weight: .* NaN"):
        load(saved(model, tmp_path / "nan")[1])


def test_a_float_model_whose_config_names_tsquant_loads_with_a_warning(tmp_path):
    tsquant.quantize_(model := flux())
    kind, folder = saved(diffusers.FluxTransformer2DModel.from_config(model.config), tmp_path)
    with pytest.warns(TsQuantWarning, match="no weight that was loaded is quantized"):
        assert not quantized_names(kind.from_pretrained(folder))
