"""Calibration on the ways in which models use their weights."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from checks import assert_same_weights, relative_error, runs_natively
from devices import DTYPES
from samples import correlated_inputs, logits, mlp, tiny_llama, tiny_moe
from torch import nn

import tsquant
from tsquant.algorithms import Hessian
from tsquant.model.calibration import layerwise, pipeline


def batches(count=4, rows=200, width=64):
    return [correlated_inputs(rows, width, seed) for seed in range(1, count + 1)]


def gain(plain, inputs, unseen, format="int4"):
    """The output error with calibration, as a share of that without."""
    errors = []
    for calibration in (inputs, None):
        model = copy.deepcopy(plain)
        report = tsquant.quantize_(model, format, calibration=calibration)
        assert not any(row.note for row in report.rows)
        with torch.no_grad(), runs_natively():
            errors.append(relative_error(model.eval()(unseen), plain.eval()(unseen)))
    return errors[0] / errors[1]


class Product(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.layer, self.multiply = nn.Linear(64, 64), multiply

    def forward(self, input):
        return self.multiply(input, self.layer.weight)


PRODUCTS = {
    "linear": F.linear,
    "left": lambda x, w: (w @ x.T).T,
    "einsum": lambda x, w: torch.einsum("bi,oi->bo", x, w),
    "batched": lambda x, w: F.linear(x.view(2, -1, 64).transpose(0, 1), w),
    "halves": lambda x, w: F.linear(x, w[:32]) + F.linear(x, w[32:]),
    "twice": lambda x, w: F.linear(x, w) + F.linear(x.flip(0), w),
    "cast": lambda x, w: F.linear(x.half(), w.half()).float(),
}


@pytest.mark.filterwarnings("ignore:.*has no fused kernel")
@pytest.mark.parametrize("name", PRODUCTS)
def test_any_product_is_seen(name):
    plain, unseen = Product(PRODUCTS[name]), correlated_inputs(200, 64)
    errors = []
    for calibration in (batches(), None):
        tsquant.quantize_(model := copy.deepcopy(plain), "int4", calibration=calibration)
        errors.append(
            relative_error(F.linear(unseen, model.layer.weight), unseen @ plain.layer.weight.T)
        )
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_plain_network(dtype):
    inputs = [each.to(dtype) for each in batches(12)]
    assert gain(mlp().to(dtype), inputs, correlated_inputs(200, 64).to(dtype)) < 0.6


def test_conv1d():
    model = transformers.pytorch_utils.Conv1D(96, 64)
    assert gain(model, batches(), correlated_inputs(200, 64)) < 0.6


def test_torchs_own_transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
    inputs = [each.view(4, -1, 64) for each in batches(6)]
    assert gain(nn.TransformerEncoder(layer, 2), inputs[1:], inputs[0]) < 0.8


def test_a_model_that_draws_random_numbers():
    model = nn.Sequential(Product(lambda x, w: F.linear(x + torch.randn_like(x) / 5, w)), mlp())
    tsquant.quantize_(quantized := copy.deepcopy(model), "int8", calibration=batches())
    assert relative_error(quantized[1][0].weight.dequantize(), model[1][0].weight) < 0.02


def test_tensors_tuples_and_dicts_are_alike():
    plain, inputs = mlp(), batches()
    tsquant.quantize_(expected := copy.deepcopy(plain), "int4", calibration=inputs)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.cat(inputs)), 200)
    for calibration in (((each,) for each in inputs), [{"input": each} for each in inputs], loader):
        tsquant.quantize_(model := copy.deepcopy(plain), "int4", calibration=calibration)
        assert_same_weights(model, expected)


def test_padding_does_not_count():
    plain, ids, results = tiny_llama(), torch.randint(96, (4, 8, 40)), []
    mask = (torch.arange(40) < 30).long().expand(8, 40)
    for filler in (0, 7):
        inputs = [
            {"input_ids": each.where(mask == 1, filler), "attention_mask": mask} for each in ids
        ]
        tsquant.quantize_(model := copy.deepcopy(plain), "int4", calibration=inputs)
        results.append(model)
    assert_same_weights(*results)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_each_expert_gets_its_own_tokens(implementation, monkeypatch):
    model, counts = tiny_moe(num_hidden_layers=1, num_experts=4), []
    model.set_experts_implementation(implementation)
    block, ids = model.model.layers[0].mlp, torch.randint(3, 96, (8, 64))
    block.gate.register_forward_hook(
        lambda _, __, output: counts.append(output[2].flatten().bincount(minlength=4).tolist())
    )
    seen, quantize = {}, layerwise.quantize_gptq

    def spy(weight, format, moments, *rest):
        seen[weight.shape] = [moments[expert].count for expert in sorted(moments)]
        return quantize(weight, format, moments, *rest)

    monkeypatch.setattr(layerwise, "quantize_gptq", spy)
    report = tsquant.quantize_(model, "int4", calibration=[ids])
    assert (
        seen[block.experts.gate_up_proj.shape] == seen[block.experts.down_proj.shape] == counts[-1]
    )
    assert not any(row.note for row in report.rows)


def test_each_block_runs_once_and_few_statistics_exist_at_once(monkeypatch):
    alive, most, calls, initialise = weakref.WeakSet(), [], [], Hessian.__init__

    def spy(self, columns):
        initialise(self, columns)
        alive.add(self)
        most.append(len(alive))

    monkeypatch.setattr(Hessian, "__init__", spy)
    shared = [Product(PRODUCTS["twice"]) for _ in range(6)]
    model = nn.Sequential(*(part for each in shared for part in (each, nn.Linear(64, 64))))
    model[0].multiply = lambda x, w: calls.append(1) or PRODUCTS["twice"](x, w)
    monkeypatch.setattr(pipeline, "measure_sensitivity", lambda *_: {})
    tsquant.quantize_(model, "int4", calibration=batches(3))
    assert (len(most), max(most)) == (12, 1)
    assert len(calls) == 3 + 8  # And eight times to find the steps, however deep the model is.


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_layer_is_rounded_for_what_later_layers_read(is_transposed, monkeypatch):
    layer = transformers.pytorch_utils.Conv1D(256, 64) if is_transposed else nn.Linear(64, 256)
    plain = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), layer, nn.Linear(256, 256))
    plain[3].weight.data = correlated_inputs(256, 256)
    inputs, unseen = [torch.randn(500, 64) for _ in range(4)], torch.randn(500, 64)

    def error():
        model = copy.deepcopy(plain)
        tsquant.quantize_(model, overrides={"2": "int3"}, calibration=inputs)
        return relative_error(model(unseen), plain(unseen))

    aware = error()
    monkeypatch.setattr(pipeline, "measure_sensitivity", lambda *_: {})
    assert aware < 0.8 * error()


def test_each_use_of_a_weight_gives_its_gradients(monkeypatch):
    shapes, quantize = [], layerwise.quantize_gptq

    def spy(weight, format, hessians, gradients, *rest):
        shapes.append(gradients if gradients is None else gradients.shape)
        return quantize(weight, format, hessians, gradients, *rest)

    monkeypatch.setattr(layerwise, "quantize_gptq", spy)
    model = nn.Sequential(nn.Linear(64, 64), Product(PRODUCTS["twice"]))
    tsquant.quantize_(model, "int4", calibration=batches(3))
    assert shapes == [None, (2 * 3 * 200, 64)]


def test_many_small_inputs():
    assert gain(mlp(), batches(100, rows=4), correlated_inputs(200, 64)) < 0.7
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_a_padded_encoder_whose_first_layer_stays_float():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2)
    mask = (torch.arange(50) >= 30).expand(4, 50)
    inputs = [{"src": each.view(4, 50, 64), "src_key_padding_mask": mask} for each in batches()]
    report = tsquant.quantize_(model, bits=20, skip="layers.0", calibration=inputs)
    assert [row.note for row in report.rows if row.format] == [None] * 4


def test_an_activation_whose_gradient_is_nan():
    root = Product(lambda x, w: F.linear(x + torch.where(x > 0, x.sqrt(), 0), w))
    assert gain(nn.Sequential(nn.Linear(64, 64), root), batches(), correlated_inputs(200, 64)) < 0.8


@pytest.mark.filterwarnings("ignore:.*no gradient")
@pytest.mark.slow
def test_a_model_that_rescales_its_weights_as_it_first_runs():
    config = transformers.RwkvConfig(
        vocab_size=96, hidden_size=32, num_hidden_layers=3, context_length=8, rescale_every=1
    )
    model = transformers.RwkvForCausalLM(config).eval()
    expected = logits(copy.deepcopy(model))
    tsquant.quantize_(model, calibration="self")
    assert relative_error(logits(model), expected) < 0.1


def test_the_result_repeats_and_nothing_else_changes():
    plain, results = tiny_llama(attention_dropout=0.5).train(), []
    plain.model.norm.eval()
    for seed in (1, 2):
        model = copy.deepcopy(plain)
        state = torch.manual_seed(seed).get_state()
        with torch.inference_mode(seed == 2):
            tsquant.quantize_(model, bits=5, calibration="self")
        assert torch.get_rng_state().equal(state)
        assert [each.training for each in model.modules()] == [m.training for m in plain.modules()]
        assert model.config.use_cache
        assert model.generation_config == plain.generation_config
        assert all(parameter.grad is None for parameter in model.parameters())
        results.append(model)
    assert_same_weights(*results)


def test_progress_is_shown(capsys):
    tsquant.quantize_(mlp(), bits=6, calibration=batches())
    output = capsys.readouterr()
    assert "Rounding layer by layer" in output.err
    assert not output.out
