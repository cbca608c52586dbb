import copy
import gc
import io
import json
import weakref

import pytest
import torch
from checks import assert_near, assert_same_weight, float_twin, quantized_names, runs_natively
from samples import VARIANTS, logits, mlp, tiny_llama
from torch import nn

import tsquant
from tsquant.model import source
from tsquant.model.selection import WeightPlan


@pytest.mark.parametrize("variant", VARIANTS)
def test_modules_keep_their_class_and_run_fused(variant):
    model, input = mlp(), torch.randn(3, 64)
    expected = tsquant.quantize(model[0].weight, **VARIANTS[variant])
    tsquant.quantize_(model, **VARIANTS[variant])
    assert type(model[0]) is nn.Linear
    assert "forward" not in vars(model[0])
    assert isinstance(model[0].weight, nn.Parameter)
    assert (model[0].weight.requires_grad, model[0].bias.requires_grad) == (False, True)
    assert_same_weight(model[0].weight, expected)
    with runs_natively():
        output = model(input)
    assert_near(output, float_twin(model)(input))


def test_a_tie_stays_a_tie_both_ways():
    model = tiny_llama()
    report = tsquant.quantize_(model, "int4")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.format.name == "int8"
    assert report.nbytes == sum(parameter.nbytes for parameter in model.parameters())
    expected = logits(model)
    tsquant.dequantize_(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.requires_grad
    assert not quantized_names(model)
    assert repr(model) == repr(tiny_llama())
    assert_near(logits(model), expected)


def test_printing_shows_each_format():
    model = mlp()
    tsquant.quantize_(model, "int4", overrides={"2": "nf4"})
    assert "out_features=96, bias=True, weight=int4 g32)" in repr(model)
    assert "out_features=48, bias=True, weight=nf4 g32)" in repr(model)


def test_the_report():
    model = tiny_llama()
    report = tsquant.quantize_(model, "int4", skip="*.1.mlp.up_proj")
    assert report == tsquant.summary(model)
    assert report.bits_per_weight == 8 * report.nbytes / tiny_llama().num_parameters()
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in str(report).splitlines()}
    assert lines["model.layers.{0-1}.self_attn.q_proj.weight"] == "2 64x64 int4 g32 4.50 4.6 kB"
    assert lines["model.layers.1.mlp.up_proj.weight"].endswith("skip '*.1.mlp.up_proj'")
    assert lines["model.embed_tokens.weight"].endswith("tied to lm_head.weight")
    assert json.loads(json.dumps(report.to_dict()))["rows"][0]["format"]["name"] == "int8"


def test_names_stay_text_in_the_report():
    model = nn.ModuleDict({"[red]a\x1b[2J:smile:": nn.Linear(32, 32)})
    assert "[red]a\\x1b[2J:smile:.weight" in str(tsquant.quantize_(model))


def test_long_work_shows_progress_on_a_terminal(monkeypatch):
    monkeypatch.setattr(source, "QUICK_ELEMENTS", 1000)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
    tsquant.quantize_(mlp())
    assert "Quantizing" in terminal.getvalue()


def test_float_weights_and_the_model_are_freed_without_the_collector():
    model = mlp()
    references = [weakref.ref(model[0].weight), weakref.ref(model[0])]
    gc.disable()
    try:
        tsquant.quantize_(model)
        assert references[0]() is None
        del model
        assert references[1]() is None
    finally:
        gc.enable()


def test_quantizing_twice_keeps_the_first_result_and_says_so():
    model = mlp()
    tsquant.quantize_(model, "int4", skip="2")
    first = model[0].weight
    with pytest.warns(tsquant.TsQuantWarning, match="1 of the weights are already quantized"):
        tsquant.quantize_(model, "int8")
    assert model[0].weight is first
    assert model[2].weight.format.name == "int8"
    with pytest.raises(ValueError, match="already int4"):
        tsquant.quantize(first)


def test_an_interrupted_model_runs_and_a_second_call_finishes(monkeypatch):
    model = tiny_llama()
    whole, original = copy.deepcopy(model), WeightPlan.round
    tsquant.quantize_(whole)

    def interrupt_the_fourth(*arguments):
        if len(quantized_names(model)) == 4:
            raise KeyboardInterrupt
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(WeightPlan, "round", interrupt_the_fourth)
        with pytest.raises(KeyboardInterrupt):
            tsquant.quantize_(model)
    assert_near(logits(model), logits(whole))
    with pytest.warns(tsquant.TsQuantWarning, match="already quantized"):
        tsquant.quantize_(model)
    assert logits(model).equal(logits(whole))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int1"}, "unknown format 'int1'"),
        ({"format": 4}, "unknown format 4"),
        ({"group_size": 33}, "group_size=33"),
        ({"group_size": 0}, "group_size=0"),
        ({"zero_point": True}, "zero_point=True"),
        ({"format": "nf4", "zero_point": "int"}, "zero_point needs an integer format"),
        ({"activations": "int4"}, "activations='int4'"),
        ({"embeddings": "half"}, "embeddings: unknown format 'half'"),
        ({"skip": ["q_proj"]}, r"'q_proj' in skip matches no.*did you mean '\*.q_proj'"),
        ({"skip": 3}, "skip=3"),
        ({"skip": "*"}, "nothing to quantize"),
        ({"overrides": {"nope": "int4"}}, "'nope' in overrides matches no"),
        ({"overrides": {"*.norm": "int4"}}, "in overrides matches no weight"),
        ({"overrides": {"*": {"bits": 4}}}, "unknown option 'bits'"),
        ({"overrides": {"*": None}}, "use skip"),
        ({"overrides": {"lm_head": "int4", "*embed*": "int6"}}, "one tied weight"),
        ({"filter_fn": lambda module, name: False}, "nothing to quantize.*filter_fn"),
        ({"format": tsquant.TsQuantConfig(), "group_size": 64}, "pass group_size to the TsQuant"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    model = tiny_llama()
    with pytest.raises(ValueError, match=message):
        tsquant.quantize_(model, **options)
    assert not quantized_names(model)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_weight_is_named_and_changes_nothing(value):
    model = mlp()
    model[2].weight.data[3, 3] = value
    with pytest.raises(ValueError, match=r"2\.weight: .*NaN or infinite"):
        tsquant.quantize_(model)
    assert not quantized_names(model)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (nn.ReLU(), ValueError, "no weight matrix"),
        (nn.Conv2d(32, 32, 3), ValueError, r"weight \(convolution\)"),
        (nn.Linear(32, 32, device="meta"), ValueError, "meta device"),
        (nn.LazyLinear(32), ValueError, "lazy"),
        (torch.ones(32, 32), TypeError, "use tsquant.quantize for one tensor"),
    ],
)
def test_what_cannot_be_quantized(model, error, message):
    with pytest.raises(error, match=message):
        tsquant.quantize_(model)
