"""Column scales, which give some inputs finer steps than the rest of their group."""

from collections.abc import Iterator

from torch import Tensor

from tsquant.algorithms.statistics import Statistics

_WIDEST_RATIO = 16.0
# Of a column's own energy, and of what an error in it costs. Theory has 1/4 for both, but a column
# that is raised too far becomes its group's peak, and coarsens all the others.
_EXPONENTS = ((0.25, 0.08), (0.5, 0.08), (0.25, 0.16), (0.5, 0.0), (0.25, 0.0), (0.0, 0.0))


def _bounded(scales: Tensor) -> Tensor:
    scales = (scales / scales.log().mean().exp()).clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO)
    # With none below 1, no weight outgrows the range that its scales were checked for.
    return scales / scales.amin()


def balancing_scales(statistics: Statistics) -> Tensor:
    """Without data: quiet columns are raised to meet the rest, and loud ones lowered a bit."""
    energy = statistics.energy
    return _bounded(energy.clamp(max=1) ** 0.5 * energy.clamp(min=1) ** 0.15)


def candidate_scales(statistics: Statistics, importance: Tensor) -> Iterator[Tensor]:
    """Yields AWQ's search grid. The first candidate is the best guess without a search."""
    for beta, alpha in _EXPONENTS:
        yield _bounded(statistics.energy**beta / importance**alpha)
