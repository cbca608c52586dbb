"""The Hessian `H = X.T @ X` of a layer's activations X, or of its outputs' gradients."""

import math
from itertools import product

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
_MAX_VARIANCE = 1e12  # In typical variances. This keeps later products finite.
_STRIPS = 4  # H is symmetric, so each strip of its rows starts at the diagonal.


class UnusableHessian(Exception):
    """GPTQ cannot be used for a matrix. The message is the reason that the report shows."""


class Hessian:
    """Accumulates H over the activations or gradients of `count` calibration tokens."""

    def __init__(self, columns: int) -> None:
        self._columns, self.count = columns, 0
        # Rows of X are buffered until they are as large as H, as an expert may see few tokens.
        self._pending: list[Tensor] = []
        self._hessian: Tensor | None = None
        self._damped: Tensor | None = None

    def add(self, inputs: Tensor) -> None:
        """Adds `[tokens, columns]` activations."""
        inputs = inputs.to(torch.float32, copy=True)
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

    def damped(self) -> Tensor:
        """Returns H with damping, in units of a typical variance, or raises `UnusableHessian`.

        The result replaces H, and serves every weight that has these inputs.
        """
        if self._damped is None:
            self._damped, self._hessian = self._damp(), None
        return self._damped

    def _damp(self) -> Tensor:
        if not self.count:
            raise UnusableHessian("no input reached it")
        if self.count * _MAX_COLUMNS_PER_SAMPLE < self._columns:
            raise UnusableHessian("too few samples")
        upper = self._accumulate().triu_()
        hessian = upper.triu(1).T.add_(upper)
        variances = upper.diagonal()
        if not variances.isfinite().all():
            raise UnusableHessian("its inputs are too large")
        correlation = _rescale(hessian, variances.clamp(min=1e-38).rsqrt())
        if not _has_enough_rank(correlation):
            raise UnusableHessian("singular covariance")
        variances = (variances / _winsorized_mean(variances)).clamp_(max=_MAX_VARIANCE)
        damped = _rescale(correlation.mul_(_ledoit_wolf(correlation, self.count)), variances.sqrt())
        shared = _SHARED_DAMPING + self._columns / self.count
        damped.diagonal().copy_(variances * (1 + _RELATIVE_DAMPING) + shared)
        return damped.T  # It is symmetric, and this view has contiguous rows.


def _winsorized_mean(variances: Tensor) -> Tensor:
    """Returns the mean with outliers clipped. A median is near 0 when most neurons are idle."""
    outliers = int((variances > 0).sum() * _OUTLIER_SHARE)
    return variances.clamp(max=variances.sort(descending=True).values[outliers]).mean()


def _rescale(matrix: Tensor, factors: Tensor) -> Tensor:
    return matrix.mul_(factors).mul_(factors[:, None])


def _has_enough_rank(correlation: Tensor) -> bool:
    """Tests the rank of a sample of columns. Damping handles a few dead or dependent columns."""
    stride = math.ceil(len(correlation) / _RANK_COLUMNS)
    values = torch.linalg.eigvalsh(correlation[::stride, ::stride].cpu().double())
    return int((values > _RANK_TOLERANCE).sum()) * _MAX_COLUMNS_PER_SAMPLE > len(values)


def _ledoit_wolf(correlation: Tensor, count: int) -> float:
    """Returns the Ledoit-Wolf shrinkage factor: the share of correlations that is not noise."""
    live = correlation.diagonal().sum().item()
    energy = correlation.norm(dim=0).square().sum().item() - live
    return max(0, 1 - live * (live - 1) / count / max(energy, 1e-9))
