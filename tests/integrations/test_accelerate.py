import accelerate
import pytest
import torch
from checks import assert_near, quantized_names, runs_natively
from samples import logits, tiny_llama, tiny_moe
from transformers import AutoModelForCausalLM as Auto

import tsquant


@pytest.fixture(params=["float", "quantized"])
def load(request, tmp_path):
    """Loads an int4 model from either kind of checkpoint. `load.expected` is that model."""
    model, config = tiny_llama(num_hidden_layers=8), tsquant.TsQuantConfig("int4")
    model.save_pretrained(tmp_path / "float")
    tsquant.quantize_(model, config)
    model.save_pretrained(tmp_path / "quantized")

    def load(**options):
        if request.param == "float":
            options["quantization_config"] = config
        return Auto.from_pretrained(tmp_path / request.param, **options)

    load.expected = model
    return load


def test_planning_counts_real_bytes(load, tmp_path):
    budget = int(1.4 * tsquant.summary(load.expected).nbytes)
    model = load(device_map="auto", max_memory={"cpu": budget})
    assert quantized_names(model) == quantized_names(load.expected)
    assert logits(model).equal(logits(load.expected))
    with pytest.raises(ValueError, match="cannot offload to disk"):
        load(device_map="auto", max_memory={"cpu": budget // 2}, offload_folder=tmp_path / "disk")


def test_a_map_with_disk_is_refused(load, tmp_path):
    with pytest.raises(ValueError, match="cannot offload to disk"):
        load(device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path / "disk")


def test_hooks_give_each_layer_its_own_weight(load):
    places = {"model": "cpu", "lm_head": "cpu"}
    model = accelerate.dispatch_model(load(device_map=places), places, force_hooks=True)
    assert logits(model).equal(logits(load.expected))


@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
def test_cpu_offload(build):
    model = build()
    tsquant.quantize_(model, "int4")
    expected = logits(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    for _ in range(2):
        with runs_natively():
            assert logits(model).equal(expected)
        assert model.model.layers[0].self_attn.q_proj.weight.is_meta


def test_accelerates_own_disk_offload_warns_that_weights_become_float(tmp_path):
    model = tiny_llama()
    tsquant.quantize_(model, "int4")
    expected = logits(model)
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    with pytest.warns(tsquant.TsQuantWarning, match="is now float"):
        assert_near(logits(model), expected)
