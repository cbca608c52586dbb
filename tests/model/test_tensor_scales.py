"""Under a target, layers that an engine joins share nvfp4's tensor scale, on every path."""

import pytest
import torch
import transformers
from checks import assert_near
from commands import run_command
from decoders import decoder, quantized
from samples import token_ids

import tsquant

OPTIONS = {"format": "nvfp4", "target": "compressed-tensors"}
BUDGET = {"bits": 19, "overrides": {"*.self_attn": "nvfp4", "*.mlp.[gu]*": "nvfp4"}}
DATA = [token_ids(2, 40) + n for n in range(5)]
load = transformers.LlamaForCausalLM.from_pretrained


def uneven_model():
    torch.manual_seed(0)
    model = decoder()
    model.model.layers[0].self_attn.k_proj.weight.data *= 5
    model.model.layers[0].mlp.gate_proj.weight.data /= 7
    return model


def tensor_scales(model):
    layers = {name.rpartition(".")[2]: layer for name, layer in model.named_modules()}
    names = ("q", "k", "v", "o", "gate", "up")
    return [layers[f"{n}_proj"].weight._components()["outer_scale"].item() for n in names]


@pytest.mark.parametrize("way", ["memory", "calibrated", "files", "budget", "state", "command"])
def test_joined_layers_share_the_scale_of_the_largest(tmp_path, monkeypatch, capsys, way):
    original, config = uneven_model(), tsquant.TsQuantConfig(**OPTIONS)
    original.save_pretrained(tmp_path / "float")
    if way in ("memory", "calibrated"):
        data = DATA if way == "calibrated" else None
        model = quantized(uneven_model(), calibration=data, **OPTIONS)
    elif way == "state":
        state = uneven_model().state_dict()
        model = load(None, config=original.config, state_dict=state, quantization_config=config)
    elif way == "command":
        flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
        run_command(monkeypatch, capsys, "quantize", tmp_path / "float", tmp_path / "out", *flags)
        model = load(tmp_path / "out")
    else:
        if way == "budget":
            config = tsquant.TsQuantConfig(target=OPTIONS["target"], **BUDGET)
        model = load(tmp_path / "float", quantization_config=config)

    q, k, v, o, gate, up = tensor_scales(model)
    _, own_k, _, own_o, _, own_up = tensor_scales(quantized(uneven_model(), "nvfp4"))
    assert (q, k, v, gate, up) == (own_k, own_k, own_k, own_up, own_up)
    assert o == own_o or way == "calibrated"
    for name in ("self_attn.q_proj", "mlp.gate_proj"):
        found, expected = (m.model.layers[0].get_submodule(name).weight for m in (model, original))
        assert_near(found.dequantize(), expected.detach(), 0.3 if way == "calibrated" else 0.1)
    tsquant.export(model, tmp_path / "export", to=OPTIONS["target"])  # A warning would fail.


def test_without_a_target_each_layer_keeps_its_own_scale():
    assert len(set(tensor_scales(quantized(uneven_model(), "nvfp4")))) == 6


def test_a_nan_is_blamed_on_its_own_layer(tmp_path):
    model = uneven_model()
    model.model.layers[0].self_attn.v_proj.weight.data[3, 3] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"v_proj.*NaN"):
        load(tmp_path, quantization_config=tsquant.TsQuantConfig(**OPTIONS))
