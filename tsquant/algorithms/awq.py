"""AWQ (Lin et al.): per-channel scales that protect the salient input channels of a weight.

Each column is divided by its scale before rounding, so a small scale gives it a finer grid than the
rest of its group. AWQ's s is thus 1 / scale. Scales are stored, not folded into another layer.
"""

from torch import Tensor

from tsquant.algorithms.statistics import Statistics

_MAX_RATIO = 16.0
# The exponents in `energy**beta / importance**alpha`. Without feedback, theory gives 1/4 for both.
# GPTQ makes up for much of an important column's error, so a smaller alpha does better.
_BETA, _ALPHA = 0.25, 0.1


def _normalize(scales: Tensor) -> Tensor:
    scales = (scales / scales.log().mean().exp()).clamp(1 / _MAX_RATIO, _MAX_RATIO)
    # With no scale below 1, no weight outgrows the range that the scale type was checked for.
    return scales / scales.amin()


def data_free_scales(statistics: Statistics) -> Tensor:
    """Returns scales that raise small columns to meet the rest, and lower large ones a little."""
    energy = statistics.energy  # This is a mean square, so the power 0.5 gives a column's RMS.
    return _normalize(energy.clamp(max=1) ** 0.5 * energy.clamp(min=1) ** 0.15)


def activation_scales(statistics: Statistics, importance: Tensor) -> Tensor:
    """Returns scales that give the columns with large activations a finer grid."""
    return _normalize(statistics.energy**_BETA / importance**_ALPHA)
