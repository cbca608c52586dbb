"""AWQ (Lin et al.): per-channel scales that protect the salient input channels of a weight.

Each column is divided by its scale before rounding, so a small scale gives it a finer grid than the
rest of its group. AWQ's s is thus 1 / scale. Scales are stored, not folded into another layer.
"""

from collections.abc import Iterator

from torch import Tensor

from tsquant.algorithms.statistics import Statistics

_MAX_RATIO = 16.0
# The grid of (beta, alpha) in `energy**beta / importance**alpha`. Theory gives 1/4 for both, but a
# column that is scaled up too far becomes its group's absmax, and coarsens the other columns.
_EXPONENTS = ((0.25, 0.08), (0.5, 0.08), (0.25, 0.16), (0.5, 0.0), (0.25, 0.0), (0.0, 0.0))


def _normalize(scales: Tensor) -> Tensor:
    scales = (scales / scales.log().mean().exp()).clamp(1 / _MAX_RATIO, _MAX_RATIO)
    # With no scale below 1, no weight outgrows the range that the scale type was checked for.
    return scales / scales.amin()


def data_free_scales(statistics: Statistics) -> Tensor:
    """Returns scales that raise small columns to meet the rest, and lower large ones a little."""
    energy = statistics.energy  # This is a mean square, so the power 0.5 gives a column's RMS.
    return _normalize(energy.clamp(max=1) ** 0.5 * energy.clamp(min=1) ** 0.15)


def candidate_scales(statistics: Statistics, importance: Tensor) -> Iterator[Tensor]:
    """Yields the activation-aware scales of the search grid, starting with the best guess."""
    for beta, alpha in _EXPONENTS:
        yield _normalize(statistics.energy**beta / importance**alpha)
