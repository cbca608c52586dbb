"""The second moments of a matrix's inputs, and the model of the error that follows from them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# With fewer independent inputs than this share of the columns, the fit would chase noise.
_LEAST_SHARE = 4
_RANK_COLUMNS = 256
_RANK_TOLERANCE = 1e-4
# Added to each variance: a share of itself, which keeps the factorisation stable, and a share of
# a typical one, for the inputs that calibration did not show.
_OWN_DAMPING = 0.01
_COMMON_DAMPING = 0.15
_OUTLIER_SHARE = 0.02


class UnusableHessian(Exception):
    """Its message says why, in the words of the report."""


class ErrorModel(NamedTuple):
    """An error e in a row costs `|e[order] @ factor|**2`."""

    order: Tensor  # The columns, from the largest inputs to the smallest.
    factor: Tensor  # Upper triangular.
    # A row w does best to aim at `w + w @ correction`, given the drift of its inputs.
    correction: Tensor | None

    @property
    def importance(self) -> Tensor:
        """The cost of each column's error, once the later columns have made up for it."""
        costs = self.factor.diagonal().square()
        return (costs / costs.mean())[self.order.argsort()]


class Hessian:
    def __init__(self, columns: int) -> None:
        self._columns, self.count = columns, 0
        # An expert may see few rows, and those take less room than their covariance.
        self._waiting: list[Tensor] = []
        self._covariance: Tensor | None = None
        self._drift: Tensor | None = None

    def add(self, inputs: Tensor, originals: Tensor | None = None) -> None:
        """`originals` are the rows that the float model has in place of `inputs`."""
        inputs = inputs.to(torch.float32, copy=True)
        if originals is not None:
            if self._drift is None:
                self._drift = inputs.new_zeros(self._columns, self._columns)
            self._drift.addmm_((originals.float() - inputs).T, inputs)
        self._waiting.append(inputs)
        self.count += len(inputs)
        if sum(map(len, self._waiting)) >= self._columns:
            self._fold()

    def _fold(self) -> Tensor:
        if self._covariance is None:
            self._covariance = self._waiting[0].new_zeros(self._columns, self._columns)
        for inputs in self._waiting:
            self._covariance.addmm_(inputs.T, inputs)
        self._waiting.clear()
        return self._covariance

    def error_model(self) -> ErrorModel:
        if not self.count:
            raise UnusableHessian("no input reached it")
        if self.count * _LEAST_SHARE < self._columns:
            raise UnusableHessian("too few samples")
        covariance = self._fold()
        if not covariance.diagonal().isfinite().all():
            raise UnusableHessian("its inputs are too large")
        order = covariance.diagonal().argsort(descending=True, stable=True)
        variances = covariance.diagonal()[order]
        ridge = _typical(variances) * (_COMMON_DAMPING + self._columns / self.count)
        correlation = _divided(covariance[order][:, order], variances.sqrt().clamp(min=1e-19))
        if not _has_enough_rank(correlation):
            raise UnusableHessian("singular covariance")

        # All is done on correlations, which float32 can factorise whatever the variances are.
        damped = variances * (1 + _OWN_DAMPING) + ridge
        trust = _trust(correlation, self.count)
        correlation = _divided(correlation * trust, (damped / variances).sqrt())
        reverse, failed = torch.linalg.cholesky_ex(correlation.fill_diagonal_(1).flip(0, 1))
        if failed:
            raise UnusableHessian("singular covariance")
        deviations = damped.sqrt()
        factor = reverse.flip(0, 1) * (deviations / deviations[0])[:, None]
        if self._drift is None:
            return ErrorModel(order, factor, None)
        drift = (self._drift[order][:, order] / deviations).flip(1)
        correction = torch.cholesky_solve(drift.T, reverse).T.flip(1) / deviations
        inverse = order.argsort()
        return ErrorModel(order, factor, correction[inverse][:, inverse])


def _typical(descending: Tensor) -> Tensor:
    """A mean that a few huge inputs do not decide.

    A median would be next to nothing where most neurons were idle, and other inputs wake those.
    """
    outliers = int((descending > 0).sum() * _OUTLIER_SHARE)
    return descending.clamp(max=descending[outliers]).mean()


def _divided(matrix: Tensor, by: Tensor) -> Tensor:
    return matrix.div_(by).div_(by[:, None])


def _has_enough_rank(correlation: Tensor) -> bool:
    """Judged on some columns. Damping deals with a few dead or dependent ones."""
    stride = math.ceil(len(correlation) / _RANK_COLUMNS)
    values = torch.linalg.eigvalsh(correlation[::stride, ::stride].cpu().double())
    return int((values > _RANK_TOLERANCE).sum()) * _LEAST_SHARE > len(values)


def _trust(correlation: Tensor, count: int) -> float:
    """The share of the correlations that is not the noise of so many samples (Ledoit and Wolf)."""
    live = correlation.diagonal().sum().item()
    energy = correlation.square().sum().item() - live
    return max(0, 1 - live * (live - 1) / count / max(energy, 1e-9))
