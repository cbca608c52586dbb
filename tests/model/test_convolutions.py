"""The `convolutions` option: what it selects, and how it saves, calibrates and trains."""

import copy
import json

import pytest
import torch
import transformers
from checks import assert_same_weights, quantized_names, relative_error, runs_natively
from commands import run_command
from safetensors import safe_open
from samples import VARIANTS, correlated_inputs
from torch import nn

import tsquant
from tsquant import CheckpointError, TsQuantConfig
from tsquant.checkpoint.manifest import Manifest


def network():
    return nn.Sequential(
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, 2, dilation=2, groups=2),
        nn.ReLU(),
        nn.Conv2d(64, 48, 1),
    ).eval()


def images(count, seed=0):
    pixels = correlated_inputs(count * 144, 32, seed).view(count, 12, 12, 32).movedim(-1, 1)
    return nn.functional.avg_pool2d(pixels, 3, 1, 1).contiguous()


def mixed():
    layers = {
        "wide": nn.Conv2d(32, 64, 3),
        "patches": nn.Conv2d(3, 64, 16, 16),
        "stem": nn.Conv2d(3, 64, 7),
        "few_outputs": nn.Conv3d(64, 8, 3),
        "small_groups": nn.Conv1d(64, 64, 3, groups=4),
        "depthwise": nn.Conv1d(64, 64, 3, groups=64),
        "transposed": nn.ConvTranspose2d(64, 64, 3),
        "linear": nn.Linear(64, 64),
    }
    return nn.ModuleDict(layers)


def test_convolutions_stay_float_unless_asked_for_whatever_else_is_given():
    for options in ({}, {"overrides": {"*.weight": "int4"}}, {"filter_fn": lambda *_: True}):
        tsquant.quantize_(model := mixed(), **options)
        assert quantized_names(model) == {"linear.weight"}
    before = tsquant.quantize_(mixed())
    after = tsquant.quantize_(mixed(), convolutions="int8")
    assert f'convolutions="int8" would save {(before.nbytes - after.nbytes) / 1e3:.1f} kB' in str(
        before
    )
    assert "would save" not in str(after)


def test_what_would_gain_nothing_stays_float_and_is_reported():
    report = tsquant.quantize_(mixed(), "int4", convolutions="lut4")
    rows = (row for row in report.rows if row.name.endswith("weight"))
    assert {row.name.removesuffix(".weight"): row.reason or row.format.name for row in rows} == {
        "wide": "lut4",
        "patches": "lut4",
        **dict.fromkeys(["stem", "few_outputs", "small_groups"], "narrow convolution"),
        "depthwise": "depthwise convolution",
        "transposed": "transposed convolution",
        "linear": "int4",
    }


@pytest.mark.parametrize(
    ("width", "reason"), [(256, "convolution"), (2048, "negligible convolution")]
)
def test_short_filters_stay_float_in_a_large_model(width, reason):
    model = nn.Sequential(nn.Conv2d(64, 64, 1), nn.Conv2d(width, width, 3, device="meta"))
    assert tsquant.summary(model).rows[0].reason == reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'Pass convolutions="int8"'),
        ({"overrides": {"0": "int8"}}, "a convolution needs the convolutions option"),
        ({"convolutions": "int9"}, "convolutions: unknown format 'int9'"),
        ({"convolutions": True}, "convolutions: unknown format True"),
        ({"convolutions": "int8", "target": "gguf"}, "has no quantized convolutions"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tsquant.quantize_(network(), **options)


def test_a_file_restores_the_weights_and_needs_version_2(tmp_path):
    report = tsquant.quantize_(model := network(), convolutions="int4")
    tsquant.save(model, path := tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = network()
    assert tsquant.load(empty, path) == report
    assert_same_weights(empty, model)
    with safe_open(path, "pt") as file:
        document = json.loads(file.metadata()["tsquant"])
    record = document["quantized"]["2.weight"]
    assert (document["version"], record["shape"], record["window"]) == (2, [64, 288], [3, 3])
    for window in ([], [5, 3], [0], [1, 1, 1, 1], ["3"]):
        record["window"] = window
        with pytest.raises(ValueError, match="its window"):
            Manifest.from_json(json.dumps(document))
    empty[0] = nn.Conv2d(288, 64, 1)
    with pytest.raises(CheckpointError, match=r"has shape \(64, 32, 3, 3\)"):
        tsquant.load(empty, path)


def test_a_config_without_the_option_is_as_older_releases_read_it():
    assert "convolutions" not in TsQuantConfig().to_dict()
    config = TsQuantConfig(convolutions={"format": "int4", "group_size": 64})
    assert TsQuantConfig.from_dict(json.loads(config.to_json_string(use_diff=False))) == config


@pytest.mark.parametrize(
    "variant", ["int8", "int4", "nf4", "fp8", "int3-g16-zero-float", "lut4-row"]
)
def test_a_filters_errors_cancel_for_inputs_with_a_mean_at_little_cost_for_others(variant):
    filters = (layer := nn.Conv1d(200, 64, 1)).weight.detach()[..., 0]
    nearest = tsquant.quantize(filters, **VARIANTS[variant]).dequantize() - filters
    tsquant.quantize_(layer, convolutions=VARIANTS[variant])
    errors = layer.weight.dequantize()[..., 0] - filters
    assert errors.sum(1).norm() < 0.7 * nearest.sum(1).norm()
    assert errors.norm() < 1.15 * nearest.norm()


def test_the_errors_of_each_channels_taps_cancel():
    filters = (layer := nn.Conv2d(40, 64, 3)).weight.detach()
    tsquant.quantize_(layer, convolutions="int4")
    errors = layer.weight.dequantize() - filters
    assert errors.sum((2, 3)).norm() < 0.7 * errors.norm()  # Independent ones would give 1.


def error_of(plain, **options):
    report = tsquant.quantize_(model := copy.deepcopy(plain), **options)
    with runs_natively():
        return relative_error(model(images(4, 99)), plain(images(4, 99))), report


def test_calibration_and_a_budget_each_lower_the_error():
    plain, data = network(), [images(8, seed) for seed in range(4)]
    rounded, report = error_of(plain, convolutions="int3")
    calibrated, notes = error_of(plain, convolutions="int3", calibration=data)
    budgeted, sizes = error_of(plain, bits=report.bits_per_weight, convolutions="auto")
    both, _ = error_of(plain, bits=report.bits_per_weight, convolutions="auto", calibration=data)
    assert not any(row.note for row in notes.rows)
    assert sizes.nbytes <= report.nbytes
    assert calibrated < 0.7 * rounded
    assert budgeted < rounded
    assert both < 0.6 * budgeted


def test_a_sample_of_a_large_inputs_patches_serves_calibration(monkeypatch):
    monkeypatch.setattr("tsquant.model.calibration.capture._MOST_PATCH_VALUES", 200_000)
    plain = network()
    rounded, _ = error_of(plain, convolutions="int3")
    assert error_of(plain, convolutions="int3", calibration=[images(32)])[0] < 0.7 * rounded


@pytest.mark.parametrize("options", [{"convolutions": "int4"}, {"bits": 5, "convolutions": "auto"}])
def test_a_trainable_convolution_starts_as_stored_and_learns(options):
    model, inputs = network(), images(2)
    tsquant.quantize_(frozen := copy.deepcopy(model), **options)
    tsquant.quantize_(model, **options, trainable=True)
    before = model(inputs)
    assert before.equal(frozen(inputs))
    before.square().mean().backward()
    torch.optim.Adam(model.parameters(), 1e-3).step()
    after = model(inputs)
    assert after.square().mean() < before.square().mean()
    tsquant.quantize_(model)
    assert model(inputs).equal(after)


def test_transformers_and_the_command_agree_with_quantizing_in_memory(
    tmp_path, monkeypatch, capsys
):
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 128], depths=[1, 1])
    kind, source = transformers.ResNetForImageClassification, tmp_path / "float"
    (expected := kind(config).eval()).save_pretrained(source)
    data = list(torch.randn(2, 8, 3, 96, 96))
    for calibration in (None, data):
        options = TsQuantConfig(convolutions="int4", calibration=calibration)
        tsquant.quantize_(in_memory := copy.deepcopy(expected), options)
        loaded = kind.from_pretrained(source, quantization_config=options)
        assert_same_weights(loaded, in_memory)
    run_command(monkeypatch, capsys, "quantize", source, tmp_path / "out", "--convolutions", "int4")
    tsquant.quantize_(expected, convolutions="int4")
    opened = tsquant.from_pretrained(tmp_path / "out")
    assert_same_weights(opened, expected)
    with runs_natively():
        assert opened(data[0]).logits.equal(expected(data[0]).logits)
    assert "32x32x3x3" in run_command(monkeypatch, capsys, "inspect", tmp_path / "out")
