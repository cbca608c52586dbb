"""How a model is divided into steps, and which earlier outputs each step is found to need."""

import copy

import pytest
import torch
import transformers
from checks import assert_same_weights, relative_error
from samples import correlated_inputs, tiny_llama, tiny_moe
from torch import nn

import tsquant
from tsquant.model.calibration import schedule
from tsquant.model.calibration.blocks import find_blocks
from tsquant.model.calibration.capture import index_weights
from tsquant.model.calibration.context import calibrating
from tsquant.model.calibration.examples import read_examples
from tsquant.model.options import Options
from tsquant.model.pipeline import select_weights
from tsquant.model.source import ModelInMemory

IDS = torch.arange(3 * 2 * 40).view(3, 2, 40) % 93 + 3
INPUTS = [correlated_inputs(100, 64, seed) for seed in range(1, 4)]


def steps_of(model, data):
    regions = index_weights(select_weights(ModelInMemory(model), Options.parse()))
    with calibrating(model):
        return schedule.find_schedule(model, regions, read_examples(data)).steps


def leaves(weights):
    return [weight.name.removesuffix(".weight").rpartition(".")[2] for weight in weights]


def test_weights_that_share_an_input_share_a_group():
    _, first, second, head = steps_of(tiny_llama(), list(IDS))
    groups = [["q_proj", "k_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]]
    assert list(map(leaves, first.groups)) == list(map(leaves, second.groups)) == groups
    assert list(map(leaves, head.groups)) == [["embed_tokens"]]
    assert [step.needs for step in (first, second, head)] == [{0}, {1}, {2}]


def test_experts_are_rounded_at_the_end_of_their_block():
    groups = steps_of(tiny_moe(), list(IDS))[1].groups
    assert list(map(leaves, groups[-2:])) == [["gate_up_proj"], ["down_proj"]]


def test_a_decoder_needs_the_last_output_of_the_encoder():
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = transformers.BartModel(transformers.BartConfig(vocab_size=96, d_model=32, **sizes))
    *_, last = steps = steps_of(model, list(IDS))
    names = [step.groups[0][0].name if step.groups else "" for step in steps]
    encoder = next(n for n, name in enumerate(names) if name.startswith("encoder.layers.1."))
    assert last.needs == {encoder, len(steps) - 2}


def test_a_long_stage_is_divided_into_its_blocks():
    stage = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40)))
    short = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    assert list(find_blocks(nn.Sequential(stage, short))) == [*stage, short]


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(5))

    def forward(self, input):
        first = self.layers[0](input)
        hidden = self.layers[2](self.layers[1](first).relu_()).relu_()
        hidden += first
        return self.layers[4](self.layers[3](hidden))


class Sharing(nn.Module):
    """The first block leaves a value for the others, as Gemma 3n's do with their keys."""

    def __init__(self, shared):
        super().__init__()
        self.layer, self.shared, self.is_first = nn.Linear(64, 64), shared, not shared
        shared["value"] = None

    def forward(self, input):
        if self.is_first:
            self.shared["value"] = input
        return self.layer(input + self.shared["value"])


def sharing():
    shared = {}
    return nn.Sequential(*(Sharing(shared) for _ in range(3)))


def test_a_skip_connection_is_kept_until_its_use():
    assert [step.needs for step in steps_of(Skips(), INPUTS)[1:]] == [{0}, {1}, {0, 2}, {3}]


@pytest.mark.filterwarnings("ignore:.*calibration runs all earlier blocks again")
@pytest.mark.filterwarnings("ignore:.*no gradient")
@pytest.mark.parametrize(("build", "data"), [(Skips, INPUTS), (sharing, INPUTS), (tiny_llama, IDS)])
def test_skipping_finished_blocks_changes_nothing(build, data, monkeypatch):
    whole = copy.deepcopy(model := build())
    tsquant.quantize_(model, "int4", calibration=list(data))
    monkeypatch.setattr(schedule.Probe, "needs", lambda *_: None)
    tsquant.quantize_(whole, "int4", calibration=list(data))
    assert_same_weights(model, whole)


def test_blocks_that_share_hidden_state_are_slow_but_gain():
    calibrated, plain = copy.deepcopy(model := sharing()), copy.deepcopy(model)
    with pytest.warns(tsquant.TsQuantWarning, match="2 of the model's blocks depend on more"):
        tsquant.quantize_(calibrated, "int4", calibration=INPUTS)
    tsquant.quantize_(plain, "int4")
    unseen = correlated_inputs(100, 64)
    errors = [relative_error(each(unseen), model(unseen)) for each in (calibrated, plain)]
    assert errors[0] < 0.7 * errors[1]
