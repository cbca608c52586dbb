import pytest
from checks import assert_same_weight, relative_error
from samples import LAYOUTS, correlated_inputs, mlp

from tsquant import QuantizedTensor
from tsquant.formats import FORMATS
from tsquant.model.calibration import distillation
from tsquant.model.calibration.context import calibrating, substituting
from tsquant.model.calibration.examples import read_examples
from tsquant.model.journal import Journal
from tsquant.model.selection import WeightPlan
from tsquant.weights import find_weights

TUNABLE = {name: LAYOUTS[name] for name in ("lut3-compact", "int2-columns")} | {
    "int3": FORMATS["int3"]
}


def distilled(format):
    """Every weight starts too small, which scales alone can mend."""
    model, unseen = mlp(), correlated_inputs(300, 64)
    examples = read_examples(correlated_inputs(100, 64, seed) for seed in range(1, 9))
    before = {
        weight: WeightPlan(weight, rounded=QuantizedTensor._from_float(0.8 * weight.value, format))
        for weight in find_weights(model)
        if weight.value.ndim == 2
    }
    with calibrating(model):
        distillation.distill(model, after := dict(before), examples[2:], examples[:2], Journal())
        expected, errors = model(unseen), []
        for rounded in (before, after):
            with substituting({weight: each.rounded for weight, each in rounded.items()}):
                errors.append(relative_error(model(unseen), expected))
    return [(before[weight].rounded, after[weight].rounded) for weight in before], errors


@pytest.mark.parametrize("name", TUNABLE)
def test_scales_improve_and_codes_stay(name):
    pairs, (before, after) = distilled(TUNABLE[name])
    assert after < 0.95 * before
    assert all(old._components()["qdata"].equal(new._components()["qdata"]) for old, new in pairs)


def test_a_training_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(distillation, "_VECTOR_RATE", 1.0)
    for old, new in distilled(FORMATS["int3"])[0]:
        assert_same_weight(new, old)
