"""Plans the quantization of a model: selects its weights, allocates bits, and calibrates.

Every way of quantizing uses this module, whether its `Source` is in memory or on disk. Planning
changes no weight, so an error leaves the model intact. `Source.quantize` then applies the plans.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from tsquant.model.budget import allocate_bits, available_bytes
from tsquant.model.journal import Journal
from tsquant.model.options import Options
from tsquant.model.selection import Filter, WeightPlan, select
from tsquant.model.source import Source
from tsquant.model.tensor_scales import share_tensor_scales
from tsquant.weights import find_weights


def select_weights(
    source: Source, options: Options, filter_fn: Filter | None = None
) -> list[WeightPlan]:
    """Returns a plan for each weight. Under a bit budget, the formats are still to be chosen."""
    weights = find_weights(source.model, source.ties)
    plans = source.accept(select(source.model, weights, options, filter_fn))
    if options.bits is not None:
        available_bytes(options.bits, source.report(), plans)  # Refuses a budget that is too small.
    return plans


def plan_quantization(
    source: Source,
    options: Options,
    filter_fn: Filter | None = None,
    calibration: Callable[[Sequence[WeightPlan]], Iterable[Any]] | None = None,
) -> list[WeightPlan]:
    """Returns a finished plan for each weight. `calibration` returns the examples to run."""
    plans = select_weights(source, options, filter_fn)
    if not any(plan.format for plan in plans):
        return plans
    plans = share_tensor_scales(source, plans)
    allocate = None if options.bits is None else partial(allocate_bits, options.bits, source, plans)
    if calibration is None:
        return allocate() if allocate else plans
    try:
        from tsquant.model.calibration.pipeline import calibrate
    except ImportError as error:
        raise ImportError(
            f"calibration needs a private part of torch that version {torch.__version__} lacks "
            f"({error}). Quantize without calibration, or use another version of torch."
        ) from error
    return calibrate(source.model, plans, calibration(plans), allocate, source.journal or Journal())
