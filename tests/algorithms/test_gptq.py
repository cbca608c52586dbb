import pytest
import torch
from checks import relative_error
from samples import LAYOUTS, VARIANTS, compact, correlated_inputs

from tsquant.algorithms import Hessian, awq, gptq, quantize_gptq, quantize_rtn
from tsquant.formats import FORMATS, decode, named_format
from tsquant.formats.validation import check_weight

WIDTH = 200
EVERY_FORMAT = LAYOUTS | {
    name: named_format(**{"name" if key == "format" else key: each[key] for key in each})
    for name, each in VARIANTS.items()
}


def calibrated(weight, format, inputs, float_inputs=None):
    hessian = Hessian(weight.shape[1])
    hessian.add(inputs, float_inputs)
    stored, fallbacks = quantize_gptq(weight, format, {0: hessian})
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


def test_earlier_error_is_partly_undone():
    weight, float_inputs = torch.randn(48, WIDTH), correlated_inputs(3000, WIDTH)
    drifted = float_inputs @ (torch.eye(WIDTH) + 0.01 * torch.randn(WIDTH, WIDTH))

    def error(*known):
        values, _ = calibrated(weight, FORMATS["int8"], drifted[:2000], *known)
        return relative_error(drifted[2000:] @ values.T, float_inputs[2000:] @ weight.T)

    assert error(float_inputs[:2000]) < 0.65 * error()


def test_column_scales_follow_large_inputs(monkeypatch):
    weight, inputs = torch.randn(256, 256), torch.randn(3000, 256)
    inputs[:, ::8] *= 20

    def error():
        values, _ = calibrated(weight, compact(FORMATS["int4"], column_scale=True), inputs[:2000])
        return output_error(values, weight, inputs[2000:])

    aware = error()
    monkeypatch.setattr(awq, "_EXPONENTS", [(0.5, 0)])
    assert aware < 0.9 * error()


def test_blocks_of_rows_change_nothing(monkeypatch):
    weight, inputs = torch.randn(70, WIDTH), correlated_inputs(500, WIDTH)
    whole, _ = calibrated(weight, LAYOUTS["int5-zero-float"], inputs)
    monkeypatch.setattr(gptq, "_BLOCK_ELEMENTS", 16 * WIDTH)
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
