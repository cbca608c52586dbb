import copy
import itertools

import pytest
import torch
import transformers
from checks import assert_same_weight, quantized_names
from samples import correlated_inputs, logits, mlp, tiny_llama, tiny_moe
from torch import nn

import tsquant

GOOD = correlated_inputs(100, 64)


def among_good(item):
    """Where no early check looks."""
    return [GOOD, item, GOOD, GOOD, GOOD]


REFUSED = {
    "empty": ([], "calibration is empty"),
    "endless": (itertools.repeat(GOOD), "more than 1024 inputs"),
    "bare tensor": (GOOD, "put it in a list"),
    "bare dict": ({"input": GOOD}, "put it in a list"),
    "path": ("text.txt", "Only the command line takes a file"),
    "number": (3, "is not valid"),
    "texts": (["Hello"], "tokenize text first"),
    "self": ("self", "needs a causal language model"),
    "width": ([GOOD[:, :60]], "rejects calibration input 0: RuntimeError: mat1 and mat2"),
    "late width": (among_good(GOOD[:, :60]), "rejects calibration input 1"),
    "keyword": (among_good({"pixels": GOOD}), "rejects calibration input 1: TypeError.*pixels"),
    "dtype": ([GOOD.double()], "rejects calibration input 0"),
    "nan": (
        [GOOD * torch.nan],
        "input 0 gives NaN or infinite activations in the input of 0.weight",
    ),
    "late inf": (among_good(GOOD / 0), "input 1 gives NaN or infinite"),
    "last nan": ([GOOD] * 3 + [GOOD / 0], "input 3 gives NaN or infinite"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("options", [{"format": "int4"}, {"bits": 6}], ids=["format", "bits"])
def test_an_error_leaves_the_model_as_it_was(name, options):
    model, (calibration, message) = mlp(), REFUSED[name]
    parameters, expected = list(model.parameters()), model(GOOD)
    with pytest.raises((ValueError, TypeError), match=message):
        tsquant.quantize_(model, **options, calibration=calibration)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert model.training
    assert model(GOOD).equal(expected)
    assert not any("forward" in vars(module) for module in model.modules())


def test_an_interrupt_leaves_the_model_as_it_was():
    model, calls = mlp(), itertools.count()

    def interrupt(*_):
        if next(calls) == 10:  # This comes after the calls that find the steps.
            raise KeyboardInterrupt

    model[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        tsquant.quantize_(model, "int4", calibration=[GOOD] * 3)
    assert not quantized_names(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_that_cannot_write_text():
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    with pytest.raises(ValueError, match="T5ForConditionalGeneration is not one"):
        tsquant.quantize_(transformers.T5ForConditionalGeneration(config), calibration="self")
    model = tiny_llama()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinite logits"):
        tsquant.quantize_(model, calibration="self")
    assert not quantized_names(model)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [([GOOD[:1]] * 5, "too few samples"), ([torch.ones(100, 64)] * 5, "singular covariance")],
)
def test_a_fallback_is_the_data_free_result_and_is_reported(inputs, cause):
    model = mlp()
    tsquant.quantize_(expected := copy.deepcopy(model), "int4")
    with pytest.warns(tsquant.TsQuantWarning, match="too little calibration data"):
        report = tsquant.quantize_(model, "int4", calibration=inputs)
    assert (
        report.rows[0].note == report.to_dict()["rows"][2]["note"] == f"data-free fallback: {cause}"
    )
    assert cause in str(tsquant.summary(model))
    assert_same_weight(model[0].weight, expected[0].weight)
    tsquant.dequantize_(model)
    assert cause not in str(tsquant.summary(model))


def test_an_expert_that_no_token_reached():
    model = tiny_moe(num_hidden_layers=1, num_experts=4)
    block = model.model.layers[0].mlp
    block.gate.register_forward_hook(lambda _, __, out: (*out[:2], out[2].clamp(max=1)))
    expected = tsquant.quantize(block.experts.down_proj.detach()[2:], "int4")
    report = tsquant.quantize_(model, "int4", calibration=list(torch.randint(96, (6, 4, 64))))
    notes = {row.note for row in report.rows if "experts" in row.name}
    assert notes == {"data-free fallback for expert {2-3}: no input reached it"}
    assert_same_weight(block.experts.down_proj[2:], expected)
    assert logits(model).isfinite().all()


class WithSpare(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.used, self.spare, self.finish = nn.Linear(64, 256), nn.Linear(64, 256), finish

    def forward(self, input):
        return self.finish(self.used(input))


def test_an_unused_layer_keeps_its_share_of_the_budget():
    report = tsquant.quantize_(WithSpare(torch.tanh), bits=6.2, calibration=[GOOD] * 5)
    assert [(row.format.bits, row.note) for row in report.rows if row.format] == [
        (5, None),
        (5, "data-free fallback: no input reached it"),
    ]


def overwritten(output):
    return output.sigmoid().mul_(2)


@pytest.mark.parametrize(
    "finish", [torch.argmax, torch.Tensor.detach, overwritten, torch.Tensor.numpy, lambda _: None]
)
def test_outputs_without_a_gradient(finish):
    with pytest.warns(tsquant.TsQuantWarning, match="gradient"):
        report = tsquant.quantize_(WithSpare(finish), bits=6.2, calibration=[GOOD] * 5)
    assert (report.rows[0].format.bits, report.rows[0].note) == (5, None)


def test_a_model_that_was_built_in_inference_mode():
    with torch.inference_mode():
        model = nn.Sequential(mlp(), nn.LayerNorm(48))
    with pytest.warns(tsquant.TsQuantWarning, match="no gradient .Inference tensors"):
        report = tsquant.quantize_(model, bits=6, calibration=[GOOD] * 5)
    assert [row.note for row in report.rows if row.format] == [None, None]
