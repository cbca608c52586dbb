"""Converts a checkpoint of another library, as `tsquant quantize` does."""

import json

import torch
import torch.nn.functional as F
from checks import assert_near, runs_natively
from safetensors.torch import save_file

import tsquant
from tsquant.integrations.transformers.pretrained import load_pretrained
from tsquant.integrations.transformers.streaming import convert_checkpoint


def write_source(folder, model, tensors, settings):
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    config |= {"dtype": str(model.dtype).removeprefix("torch."), "quantization_config": settings}
    (folder / "source").mkdir(exist_ok=True)
    (folder / "source/config.json").write_text(json.dumps(config))
    copies = {key: t.clone(memory_format=torch.contiguous_format) for key, t in tensors.items()}
    save_file(copies, folder / "source/model.safetensors", {"format": "pt"})


def converted(folder):
    """Converts `folder/source`, and returns the result. Opening it directly must give the same."""
    (folder / "out").mkdir(exist_ok=True)
    report = convert_checkpoint(str(folder / "source"), "auto", None, "auto", folder / "out")
    model = load_pretrained(str(folder / "out"), "auto")
    assert report.to_dict() == tsquant.summary(model).to_dict()
    assert_same_model(tsquant.from_pretrained(folder / "source"), model)
    return model


def assert_same_model(model, expected):
    assert (type(model), model.training) == (type(expected), False)
    assert tsquant.summary(model) == tsquant.summary(expected)
    assert model.config.quantization_config == expected.config.quantization_config
    state = expected.state_dict()
    for name, tensor in model.state_dict().items():
        assert tensor.equal(state[name]), name


def assert_exact_and_fused(weight, expected, rtol=0):
    """Checks a weight against `expected`, its library's own `[out, in]` values, and its kernel."""
    assert isinstance(weight, tsquant.QuantizedTensor)
    torch.testing.assert_close(weight.dequantize(), expected, rtol=rtol, atol=0)
    inputs = torch.randn(3, weight.shape[1], dtype=weight.dtype)
    with runs_natively():
        outputs = F.linear(inputs, weight)
    tolerance = 0.05 if weight.format.activations == "fp8" else 0.02
    assert_near(outputs, F.linear(inputs.float(), expected.float()), tolerance)
