"""The Hessian `H = X.T @ X` of a layer's activations X, and its damped Cholesky factor."""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

# With more columns than this for each independent sample, GPTQ would fit noise.
_MAX_COLUMNS_PER_SAMPLE = 4
_RANK_COLUMNS = 256
_RANK_TOLERANCE = 1e-4
# Damping adds to each diagonal entry a share of itself, which keeps Cholesky stable, and a share of
# a typical entry, which protects the input features that calibration did not activate.
_RELATIVE_DAMPING = 0.01
_SHARED_DAMPING = 0.15
_OUTLIER_SHARE = 0.02
_STRIPS = 4  # H is symmetric, so each strip of its rows starts at the diagonal.


class UnusableHessian(Exception):
    """GPTQ cannot be used for a matrix. The message is the reason that the report shows."""


class Factorization(NamedTuple):
    """The damped Hessian, factorized: an error e in a row costs `|e[order] @ cholesky|**2`."""

    order: Tensor  # Act-order: the columns by descending diagonal of H.
    cholesky: Tensor  # Upper triangular. Its inverse is GPTQ's Cholesky factor of H^-1.
    # The row `w + w @ correction` best reproduces the float model's outputs from X.
    correction: Tensor | None

    @property
    def importance(self) -> Tensor:
        """The relative cost of each column's error, after later columns have compensated for it."""
        costs = self.cholesky.diagonal().square()
        return (costs / costs.mean())[self.order.argsort()]


class Hessian:
    """Accumulates H over the calibration tokens that reach one matrix. `count` counts them."""

    def __init__(self, columns: int) -> None:
        self._columns, self.count = columns, 0
        # Rows of X are buffered until they are as large as H, as an expert may see few tokens.
        self._pending: list[Tensor] = []
        self._hessian: Tensor | None = None
        self._drift: Tensor | None = None  # (the float model's X - X).T @ X
        self._factorization: Factorization | None = None

    def add(self, inputs: Tensor, float_inputs: Tensor | None = None) -> None:
        """Adds `[tokens, columns]` activations, and optionally those of the float model."""
        inputs = inputs.to(torch.float32, copy=True)
        if float_inputs is not None:
            if self._drift is None:
                self._drift = inputs.new_zeros(self._columns, self._columns)
            self._drift.addmm_((float_inputs.float() - inputs).T, inputs)
        self._pending.append(inputs)
        self.count += len(inputs)
        if sum(map(len, self._pending)) >= self._columns:
            self._accumulate()

    def _accumulate(self) -> Tensor:
        """Adds the pending rows to H, and returns it. Only its upper triangle is complete."""
        if self._hessian is None:
            self._hessian = self._pending[0].new_zeros(self._columns, self._columns)
        width = math.ceil(self._columns / _STRIPS)
        for inputs, first in product(self._pending, range(0, self._columns, width)):
            strip = slice(first, first + width)
            self._hessian[strip, first:].addmm_(inputs[:, strip].T, inputs[:, first:])
        self._pending.clear()
        return self._hessian

    def factorize(self) -> Factorization:
        """Sorts H in act-order, damps it and factorizes it, or raises `UnusableHessian`.

        The result replaces H, and serves every weight that has these inputs.
        """
        if self._factorization is None:
            self._factorization = self._factorize()
            self._hessian = self._drift = None
        return self._factorization

    def _factorize(self) -> Factorization:
        if not self.count:
            raise UnusableHessian("no input reached it")
        if self.count * _MAX_COLUMNS_PER_SAMPLE < self._columns:
            raise UnusableHessian("too few samples")
        hessian = self._accumulate().triu_()
        hessian = hessian + hessian.triu(1).T
        if not hessian.diagonal().isfinite().all():
            raise UnusableHessian("its inputs are too large")
        order = hessian.diagonal().argsort(descending=True, stable=True)
        variances = hessian.diagonal()[order]
        damping = _winsorized_mean(variances) * (_SHARED_DAMPING + self._columns / self.count)
        correlation = _rescale(hessian[order][:, order], variances.sqrt().clamp(min=1e-19))
        if not _has_enough_rank(correlation):
            raise UnusableHessian("singular covariance")

        # Factorize the correlation matrix, which float32 can handle whatever the variances are.
        damped = variances * (1 + _RELATIVE_DAMPING) + damping
        shrunk = correlation * _ledoit_wolf(correlation, self.count)
        correlation = _rescale(shrunk, (damped / variances).sqrt())
        # Flipping both axes turns the lower factor L @ L.T into the upper factor U @ U.T.
        flipped, failed = torch.linalg.cholesky_ex(correlation.fill_diagonal_(1).flip(0, 1))
        if failed:
            raise UnusableHessian("singular covariance")
        deviations = damped.sqrt()
        cholesky = flipped.flip(0, 1) * (deviations / deviations[0])[:, None]
        if self._drift is None:
            return Factorization(order, cholesky, None)
        drift = (self._drift[order][:, order] / deviations).flip(1)
        correction = torch.cholesky_solve(drift.T, flipped).T.flip(1) / deviations
        inverse = order.argsort()
        return Factorization(order, cholesky, correction[inverse][:, inverse])


def _winsorized_mean(descending: Tensor) -> Tensor:
    """Returns the mean with outliers clipped. A median is near 0 when most neurons are idle."""
    outliers = int((descending > 0).sum() * _OUTLIER_SHARE)
    return descending.clamp(max=descending[outliers]).mean()


def _rescale(matrix: Tensor, by: Tensor) -> Tensor:
    return matrix.div_(by).div_(by[:, None])


def _has_enough_rank(correlation: Tensor) -> bool:
    """Tests the rank of a sample of columns. Damping handles a few dead or dependent columns."""
    stride = math.ceil(len(correlation) / _RANK_COLUMNS)
    values = torch.linalg.eigvalsh(correlation[::stride, ::stride].cpu().double())
    return int((values > _RANK_TOLERANCE).sum()) * _MAX_COLUMNS_PER_SAMPLE > len(values)


def _ledoit_wolf(correlation: Tensor, count: int) -> float:
    """Returns the Ledoit-Wolf shrinkage factor: the share of correlations that is not noise."""
    live = correlation.diagonal().sum().item()
    energy = correlation.square().sum().item() - live
    return max(0, 1 - live * (live - 1) / count / max(energy, 1e-9))
