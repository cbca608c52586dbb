"""Fair timings of quantized weights beside float ones."""

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import cycle
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

Key = TypeVar("Key")

# Larger than any cache. A model's layers come from memory, and one layer alone would not.
ROTATION_BYTES = 512 << 20
_MAX_COPIES = 4096


def median_seconds(
    calls: Mapping[Key, Callable[[], object]], rounds: int = 7, round_seconds: float = 0.05
) -> dict[Key, float]:
    """The calls take turns, so that a busy moment slows them all alike."""
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for key, call in calls.items():
            start, count, elapsed = time.perf_counter(), 0, 0.0
            while elapsed <= round_seconds:
                call()
                count, elapsed = count + 1, time.perf_counter() - start
            samples[key].append(elapsed / count)
    return {key: statistics.median(values) for key, values in samples.items()}


def read_bandwidth() -> float:
    """Bytes per second, in summing a tensor that no cache holds."""
    memory = torch.ones(ROTATION_BYTES // 8, dtype=torch.int64)
    return memory.nbytes / median_seconds({"": memory.sum}, rounds=5)[""]


class RotatingLinear:
    """Each call uses the next copy of a weight."""

    def __init__(self, weight: Tensor) -> None:
        copies = min(-(-ROTATION_BYTES // weight.nbytes), _MAX_COPIES)
        self._weights = cycle([weight.clone() for _ in range(copies)])

    def __call__(self, input: Tensor) -> Tensor:
        return F.linear(input, next(self._weights))
