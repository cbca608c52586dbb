"""`torch.onnx.export` writes quantized weights as they are, and ONNX Runtime runs the file."""

import os
from collections import Counter
from dataclasses import replace

import onnx
import onnxruntime
import pytest
import torch
import transformers
from checks import assert_near, float_twin
from samples import LAYOUTS, VARIANTS, mlp, tiny_moe, token_ids, uneven_values
from torch import nn

import tsquant
from tsquant import QuantizedTensor
from tsquant.formats import FORMATS, named_format

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
EVERY_FORMAT = {
    **{
        name: named_format(x["format"], **{k: v for k, v in x.items() if k != "format"})
        for name, x in VARIANTS.items()
    },
    **LAYOUTS,
    "permuted": replace(FORMATS["int4"], permutation=True, column_scale=True),
}
# One of each way to unpack codes, to decode scales and to map columns.
COMMON = ["int4", "int8", "int3-paired", "int4-paired-rotated", "nvfp4", "q4_k", "permuted"]


def exported(model, inputs, tmp_path, axes=("batch", "length")):
    """Returns a function that runs the file, and the count of each op in it."""
    path, shapes = tmp_path / "model.onnx", {name: dict(enumerate(axes)) for name in inputs}
    options = {"kwargs": inputs, "dynamic_shapes": shapes, "external_data": False}
    torch.onnx.export(model.eval(), (), path, dynamo=True, verbose=False, **options)
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)

    def run(**inputs):
        outputs = session.run(None, {name: each.numpy() for name, each in inputs.items()})
        return list(map(torch.from_numpy, outputs))

    return run, Counter(node.op_type for node in onnx.load(path).graph.node)


def stored_bytes(tmp_path):
    tensors = onnx.load(tmp_path / "model.onnx").graph.initializer
    return sum(onnx.numpy_helper.to_array(each).nbytes for each in tensors)


class Tied(nn.Module):
    """Looks up rows of each weight, and multiplies by it."""

    def __init__(self, formats):
        super().__init__()
        self.weights = nn.ParameterList()
        for format in formats:
            stored = QuantizedTensor._from_float(uneven_values(96, 300), format)._stored()
            if format.permutation:
                stored.components["permutation"] = torch.randperm(300).int()[None]
            self.weights.append(
                nn.Parameter(QuantizedTensor._from_stored(stored, torch.float32), False)
            )

    def forward(self, ids):
        rows = [nn.functional.embedding(ids, weight) for weight in self.weights]
        return rows + list(map(nn.functional.linear, rows, self.weights))


@pytest.mark.parametrize(
    "names", [COMMON, pytest.param(EVERY_FORMAT.keys() - COMMON, marks=pytest.mark.slow)]
)
def test_every_format_keeps_its_values_and_its_size(names, tmp_path):
    formats = [EVERY_FORMAT[name] for name in sorted(names)]
    model = Tied(formats)
    run, ops = exported(model, {"ids": torch.randint(96, (2, 5))}, tmp_path)
    ids = torch.randint(96, (3, 7))
    for actual, expected in zip(run(ids=ids), float_twin(model)(ids), strict=True):
        assert_near(actual, expected, 1e-5)
    assert ops["MatMulNBits"] == sum(format.element == "int" for format in formats)
    assert stored_bytes(tmp_path) < 1.05 * tsquant.summary(model).nbytes


def test_an_encoder_with_any_batch_and_length(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    )
    tsquant.quantize_(model, "int4")
    tsquant.optimize_(model)

    def inputs(*shape):
        mask = (torch.arange(shape[1]) < shape[1] - torch.arange(shape[0])[:, None]).long()
        return {"input_ids": torch.randint(96, shape), "attention_mask": mask}

    run, ops = exported(model, inputs(2, 8), tmp_path)
    assert ops["MatMulNBits"] == 7
    for given in (inputs(1, 3), inputs(4, 19)):
        assert_near(run(**given)[0], float_twin(model)(**given)[0], 1e-5)
    assert_near(model(**given)[0], run(**given)[0])


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=96, n_positions=32, n_embd=64, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [tiny_gpt2, lambda: tiny_moe(num_hidden_layers=1, experts_implementation="batched_mm")]
)
def test_transposed_weights_and_experts(make, tmp_path):
    model = make()
    model.config.use_cache = False
    tsquant.quantize_(model, "int4")
    run, ops = exported(model, {"input_ids": token_ids().repeat(2, 1)}, tmp_path)
    ids = torch.randint(96, (3, 5))
    assert_near(run(input_ids=ids)[0], float_twin(model)(ids).logits, 1e-5)
    assert ops["MatMulNBits"] >= 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_convolutions(dtype, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(32, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 1, groups=2)
    )
    tsquant.quantize_(model.to(dtype), convolutions="int8")
    run, _ = exported(model, {"input": torch.randn(2, 32, 8, 8, dtype=dtype)}, tmp_path, ["batch"])
    input = torch.randn(3, 32, 8, 8, dtype=dtype)
    assert_near(run(input=input)[0], float_twin(model)(input), 2e-3)
    assert stored_bytes(tmp_path) < 1.05 * tsquant.summary(model).nbytes


@pytest.mark.parametrize("layer", [nn.Linear(64, 64), nn.Conv1d(64, 64, 1)], ids=str)
def test_the_legacy_exporter_names_the_call_that_works(layer, tmp_path):
    tsquant.quantize_(layer, convolutions="int8")
    with pytest.raises(RuntimeError, match=r"torch.onnx.export\(model, args, path, dynamo=True\)"):
        torch.onnx.export(layer, (torch.ones(1, 64, 64),), tmp_path / "model.onnx", dynamo=False)
    assert layer(torch.ones(1, 64, 64)).shape == (1, 64, 64)


def test_what_cannot_be_exported_says_what_to_do(tmp_path):
    model, inputs = mlp().eval(), (torch.ones(2, 64),)
    tsquant.quantize_(model)
    program = torch.export.export(model, inputs)
    with pytest.raises(Exception, match="Pass the model itself"):
        torch.onnx.export(program, inputs, tmp_path / "model.onnx", verbose=False)
    tsquant.quantize_(model, trainable=True)
    with pytest.raises(Exception, match="drops the masters"):
        torch.onnx.export(model, inputs, tmp_path / "model.onnx", verbose=False)


def test_a_forward_that_dynamo_cannot_trace(tmp_path):
    class Asking(nn.Linear):
        def forward(self, input):
            return super().forward(input) * bool(os.getcwd())

    tsquant.quantize_(model := Asking(64, 32), "int4")
    run, _ = exported(model, {"input": torch.randn(2, 64)}, tmp_path, ["batch"])
    input = torch.randn(3, 64)
    assert_near(run(input=input)[0], float_twin(model)(input), 1e-4)
