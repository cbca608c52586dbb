"""Nested scales, training, calibration and convolutions on the Triton kernel."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, assert_ran_on, float_twin, quantized_names, relative_error
from commands import run_command
from devices import DEVICE, may_lack_native_kernel, needs_cuda
from samples import logits, mlp, tiny_llama, token_ids, uneven_values
from torch import nn
from transformers import AutoModelForCausalLM
from vocabularies import SIZE, small_tokenizer

import tsquant
from tsquant import QuantizedTensor, TsQuantConfig
from tsquant.formats import decode
from tsquant.formats.table import K_QUANTS
from tsquant.kernels import FORCING_VARIABLE
from tsquant.model import journal

pytestmark = [pytest.mark.usefixtures("on_triton"), may_lack_native_kernel]

# Users leave the default device alone, so a tensor that is made without a device is on the CPU.
as_users_do = partial(torch.device, "cpu")


@pytest.mark.parametrize("name", K_QUANTS)
def test_nested_scales(name):
    values = uneven_values(40, 768).half()
    with as_users_do():
        weight = QuantizedTensor._from_float(values, K_QUANTS[name])
    expected = decode(weight._components(), weight.format, 768)
    assert weight.dequantize().equal(expected.half())
    for tokens in (1, 40):
        input = torch.randn(tokens, 768).half()
        assert_near(F.linear(input, weight), input.float() @ expected.T, 1e-3)
        assert_ran_on("triton")


@pytest.mark.parametrize("format", ["int4", "nf4"])
def test_training_lowers_the_loss(format):
    model, input = mlp(), torch.randn(16, 64)
    target, losses = torch.randn(16, 48), []
    with as_users_do():
        tsquant.quantize_(model, format, trainable=True)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(F.mse_loss(model(input), target))
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < 0.9 * losses[0]
        trained = model(input)
        tsquant.quantize_(model)
        assert_near(model(input), trained, 1e-4)
    assert_ran_on("triton")


@pytest.mark.parametrize("activations", ["auto", "int8"])
def test_convolutions(activations):
    model = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.Conv2d(64, 64, 1, groups=2))
    input = torch.randn(1, 32, 4, 4, requires_grad=True)
    with as_users_do():
        tsquant.quantize_(model, "int8", convolutions="int8", activations=activations)
        assert "0.weight" in quantized_names(model)
        output = model(input)
        assert_ran_on("triton")
        expected = float_twin(model)(input)
        assert_near(output, expected, 0.02 if activations == "int8" else 1e-3)
        assert_near(*(torch.autograd.grad(each.sum(), input)[0] for each in (output, expected)))


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """A float model's folder. Calibration chooses its kernels by itself."""
    monkeypatch.delenv(FORCING_VARIABLE)
    in_tmp = partial(journal.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(journal, "cached_assets_path", in_tmp)
    tiny_llama(vocab_size=SIZE).save_pretrained(folder := tmp_path / "float")
    small_tokenizer().save_pretrained(folder)
    return folder


@needs_cuda
@pytest.mark.parametrize("flags", [("--bits", "5.5"), ("--format", "int4")], ids=" ".join)
def test_the_command_calibrates_on_the_gpu(checkpoint, tmp_path, monkeypatch, capsys, flags):
    (text := tmp_path / "text.txt").write_text("The river rose over the old stone bridge. " * 200)
    expected, errors = logits(AutoModelForCausalLM.from_pretrained(checkpoint)), {}
    for device in ("cpu", "cuda"):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        options = ("--calibration", text, "--device", device, *flags)
        with as_users_do():
            run_command(monkeypatch, capsys, "quantize", checkpoint, tmp_path / device, *options)
        used_gpu = torch.cuda.max_memory_allocated() > before
        assert used_gpu == (device == "cuda")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / device, device_map=DEVICE)
        errors[device] = relative_error(logits(model), expected)
        assert_ran_on("triton")
    assert errors["cuda"] < 1.3 * errors["cpu"]


@needs_cuda
@pytest.mark.parametrize("calibration", [None, "self", "examples"])
def test_loading_quantizes_onto_the_gpu(checkpoint, calibration):
    expected = logits(AutoModelForCausalLM.from_pretrained(checkpoint))
    data = [token_ids(4, 32).cpu()] if calibration == "examples" else calibration
    with as_users_do():
        config = TsQuantConfig("int4", calibration=data)
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint, quantization_config=config, device_map="cuda"
        )
    assert_near(logits(copy.deepcopy(model)), expected, 0.2)
    assert_ran_on("triton")
