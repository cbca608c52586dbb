import pytest
import torch
from checks import relative_error
from samples import LAYOUTS, VARIANTS, compact, correlated_inputs

from tsquant.algorithms import (
    Hessian,
    awq,
    candidates,
    error_feedback,
    gptq,
    quantize_gptq,
    quantize_rtn,
)
from tsquant.formats import FORMATS, decode, named_format
from tsquant.formats.validation import check_weight

WIDTH = 200
EVERY_FORMAT = LAYOUTS | {
    name: named_format(**{"name" if key == "format" else key: each[key] for key in each})
    for name, each in VARIANTS.items()
}


def calibrated(weight, format, inputs, gradients=None):
    hessian = Hessian(weight.shape[1])
    hessian.add(inputs)
    stored, fallbacks = quantize_gptq(weight, format, {0: hessian}, gradients)
    check_weight(stored)
    return decode(stored.components, stored.format, weight.shape[1]), fallbacks


def data_free(weight, format):
    return decode(*quantize_rtn(weight, format)[:2], weight.shape[1])


def output_error(values, weight, inputs):
    return relative_error(inputs @ values.T, inputs @ weight.T)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format_gains_on_unseen_inputs(name):
    weight, format, unseen = (
        torch.randn(48, WIDTH),
        EVERY_FORMAT[name],
        correlated_inputs(500, WIDTH, 1),
    )
    values, fallbacks = calibrated(weight, format, correlated_inputs(2000, WIDTH))
    assert not fallbacks
    plain = output_error(data_free(weight, format), weight, unseen)
    assert output_error(values, weight, unseen) < 0.6 * plain


@pytest.mark.parametrize("count", [60, 400])
def test_inputs_without_structure_do_no_harm(count):
    weight, format = torch.randn(256, WIDTH), FORMATS["int4"]
    values, fallbacks = calibrated(weight, format, torch.randn(count, WIDTH))
    assert not fallbacks
    assert relative_error(values, weight) < 1.02 * relative_error(data_free(weight, format), weight)


def test_neurons_that_calibration_left_idle_are_not_given_up():
    weight, format = torch.randn(256, WIDTH), FORMATS["int4"]
    sizes = torch.where(torch.arange(WIDTH) % 8 == 0, 1, 0.01)
    values, _ = calibrated(weight, format, correlated_inputs(2000, WIDTH) * sizes)
    assert relative_error(values, weight) < 1.5 * relative_error(data_free(weight, format), weight)


@pytest.mark.parametrize("band_rows", [1024, 128])
@pytest.mark.parametrize("name", ["int4", "int4-paired-rotated", "q4_k"])
def test_errors_move_to_the_outputs_that_matter_least(name, band_rows, monkeypatch):
    monkeypatch.setattr(gptq, "_BAND_ROWS", band_rows)
    weight, inputs = torch.randn(250, WIDTH), correlated_inputs(2000, WIDTH)

    def loss(gradients):
        values, _ = calibrated(weight, EVERY_FORMAT[name], inputs, gradients)
        return (correlated_inputs(500, 250, 1) @ (values - weight) @ inputs.T).norm()

    assert loss(correlated_inputs(2000, 250)) < 0.8 * loss(None)


@pytest.mark.parametrize(
    "gradients", [torch.randn(5, 48), torch.ones(500, 48)], ids=["few", "alike"]
)
def test_unusable_gradients_are_ignored(gradients):
    arguments = torch.randn(48, WIDTH), FORMATS["int4"], correlated_inputs(900, WIDTH)
    values, fallbacks = calibrated(*arguments, gradients)
    assert not fallbacks
    assert values.equal(calibrated(*arguments)[0])


@pytest.mark.parametrize("name", ["int3", "lut4", "int4-zero-int", "int4-zero-float", "q4_k"])
def test_scales_that_are_chosen_during_the_loop_beat_fixed_ones(name, monkeypatch):
    weight, inputs = torch.randn(128, 256), correlated_inputs(2000, 256)

    def error():
        return output_error(calibrated(weight, EVERY_FORMAT[name], inputs)[0], weight, inputs)

    chosen = error()
    monkeypatch.setattr(candidates, "_ratios", lambda _: [1])
    assert chosen < 0.95 * error()


@pytest.mark.parametrize("name", ["int3", "nf4-g16", "fp8", "int8-zero-int", "int4-paired-rotated"])
def test_the_native_loop_and_torchs_agree(name, monkeypatch):
    arguments = torch.randn(21, WIDTH), EVERY_FORMAT[name], correlated_inputs(900, WIDTH)
    with monkeypatch.context() as only_native:
        only_native.delattr(error_feedback, "round_in_torch")
        native = calibrated(*arguments)[0], data_free(*arguments[:2])
    monkeypatch.setattr(error_feedback, "find_kernel", lambda *_: None)
    in_torch = calibrated(*arguments)[0], data_free(*arguments[:2])
    for ours, theirs in zip(native, in_torch, strict=True):
        assert (
            ours == theirs
        ).float().mean() > 0.8  # One flipped code changes the rest of its row.


def test_a_huge_input_channel_does_not_stop_a_rotation():
    weight, inputs = torch.randn(48, WIDTH), correlated_inputs(2000, WIDTH)
    inputs[:, 3:6] += 1e5
    values, fallbacks = calibrated(weight, LAYOUTS["int6-paired-rotated"], inputs)
    assert not fallbacks
    assert output_error(values, weight, inputs) < 0.005
    assert relative_error(values, weight) < 0.05


def test_column_scales_follow_large_inputs(monkeypatch):
    weight, inputs = torch.randn(256, 256), torch.randn(3000, 256)
    inputs[:, ::8] *= 20

    def error():
        values, _ = calibrated(weight, compact(FORMATS["int4"], column_scale=True), inputs[:2000])
        return output_error(values, weight, inputs[2000:])

    aware = error()
    monkeypatch.setattr(awq, "_ALPHA", 0)
    assert aware < 0.9 * error()


def test_blocks_of_rows_change_nothing(monkeypatch):
    weight, inputs = torch.randn(70, WIDTH), correlated_inputs(500, WIDTH)
    whole, _ = calibrated(weight, LAYOUTS["int5-zero-float"], inputs)
    monkeypatch.setattr(error_feedback, "_BATCH_ELEMENTS", 16 * WIDTH)
    assert relative_error(calibrated(weight, LAYOUTS["int5-zero-float"], inputs)[0], whole) < 0.01


def test_dead_and_repeated_columns_are_no_obstacle():
    weight, inputs = torch.randn(48, WIDTH), correlated_inputs(2000, WIDTH)
    inputs[:, :60], inputs[:, 60:80] = 0, inputs[:, 80:100]
    values, fallbacks = calibrated(weight, FORMATS["int4"], inputs)
    assert not fallbacks
    assert output_error(values, weight, inputs) < 0.05
    assert relative_error(values[:, :60], weight[:, :60]) < 0.2


@pytest.mark.parametrize("weights", [1e-20, 1e20])
@pytest.mark.parametrize("inputs", [1e-8, 1e8])
def test_magnitudes_change_nothing(weights, inputs):
    weight, rows, format = (
        torch.randn(48, WIDTH),
        correlated_inputs(900, WIDTH),
        LAYOUTS["lut3-compact"],
    )
    expected = output_error(calibrated(weight, format, rows)[0], weight, rows)
    values, _ = calibrated(weight * weights, format, rows * inputs)
    assert output_error(values / weights, weight, rows) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (torch.zeros(0, WIDTH), "no input reached it"),
        (correlated_inputs(8, WIDTH), "too few samples"),
        (torch.zeros(500, WIDTH), "singular covariance"),
        (torch.ones(500, WIDTH), "singular covariance"),
        (correlated_inputs(10, WIDTH).repeat(50, 1), "singular covariance"),
        (correlated_inputs(500, WIDTH) * 1e25, "its inputs are too large"),
    ],
    ids=["none", "few", "zero", "constant", "repeated", "huge"],
)
def test_unusable_inputs_give_the_data_free_result(inputs, cause):
    weight = torch.randn(48, WIDTH)
    values, fallbacks = calibrated(weight, FORMATS["int4"], inputs)
    assert fallbacks == {0: cause}
    assert values.equal(data_free(weight, FORMATS["int4"]))
