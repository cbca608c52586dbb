"""Applies the options to a model, giving each weight a format or a reason to stay float."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from tsquant.algorithms import quantize_rtn, require_scale_type
from tsquant.algorithms.zero_sum import cancel_errors
from tsquant.formats import Format, StoredWeight
from tsquant.formats.stored import filters_as_rows
from tsquant.formats.validation import check_shape
from tsquant.interop import TARGETS, Target
from tsquant.model.eligibility import (
    CONVOLUTION,
    why_impossible,
    why_left_alone,
    why_not_by_default,
)
from tsquant.model.options import Options
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Place, Weight, role_of

Filter = Callable[[nn.Module, str], bool]


class NothingToQuantize(ValueError):
    """The options leave every weight of a model float."""


class WeightPlan(NamedTuple):
    """Says what is to happen to one weight. Without a format, the weight stays float."""

    weight: Weight
    format: Format | None = None
    transposed: bool = False
    reason: str | None = None  # Names the option that keeps it float, or a calibration fallback.
    is_budgeted: bool = False  # The bit budget has yet to choose its format.
    target: Target | None = None
    rounded: QuantizedTensor | None = None  # Calibration puts its result here.
    shared_peak: float | None = None  # The absmax of the weights that share its tensor scale.
    is_convolution: bool = False

    def oriented(self, values: Tensor) -> Tensor:
        """Converts from the model's layout to `[experts,] out, in`."""
        if self.is_convolution:
            return filters_as_rows(values)
        return values.mT if self.transposed else values

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return tuple(self.oriented(torch.empty(self.weight.value.shape, device="meta")).shape)

    def as_weight(self, matrices: StoredWeight, like: Tensor) -> QuantizedTensor:
        """Packs what an algorithm has made of `oriented(like)`, with the shape of `like`."""
        stored = matrices.with_transposed(self.transposed)
        if self.is_convolution:
            stored = stored._replace(shape=tuple(like.shape), is_convolution=True)
        return QuantizedTensor._from_stored(stored, like.dtype)

    def round(self, values: Tensor) -> QuantizedTensor:
        """Returns the quantized weight. `values` has the shape that the model sees."""
        if self.rounded is not None:
            return cast(QuantizedTensor, self.rounded.to(values.device))
        assert self.format is not None
        matrices = self.oriented(values.detach())
        check_shape(tuple(matrices.shape))
        if self.target:
            require_scale_type(matrices, self.format)
        # vLLM and llama.cpp need a fixed scale dtype, so keep it even if a few groups are tiny.
        stored = quantize_rtn(matrices, self.format, bool(self.target), self.shared_peak)
        if self.is_convolution:
            cancel_errors(matrices, stored, values.shape[2:].numel())
        del matrices
        return self.as_weight(stored, values)


def _names(place: Place) -> list[str]:
    return [*(name for name, _ in place.lineage if name), place.name]


def _matches(pattern: str, place: Place) -> bool:
    return any(fnmatchcase(name, pattern) for name in _names(place))


def _singles_out(pattern: str, place: Place) -> bool:
    """Tells whether `pattern` names the weight or its own module, and not a parent module."""
    own_names = (place.name, place.module_name)
    return not pattern.endswith("*") and any(fnmatchcase(name, pattern) for name in own_names)


def _check_patterns(option: str, patterns: Sequence[str], names: set[str], subject: str) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            nested = any(fnmatchcase(name, f"*.{pattern}") for name in names)
            close = [f"*.{pattern}"] if nested else get_close_matches(pattern, names, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"the pattern {pattern!r} in {option} matches no {subject}{hint}")


def _requested_format(weight: Weight, options: Options) -> tuple[Format, bool]:
    role, requests = role_of(weight), {}
    for place in weight.places:
        if choices := [choice for pattern, choice in options.overrides if _matches(pattern, place)]:
            requests[options.resolve(role, choices[-1])] = place.name
    if len(requests) > 1:
        wishes = " and ".join(f"{format} for {name}" for (format, _), name in requests.items())
        raise ValueError(f"overrides asks for {wishes}, but they are one tied weight")
    return next(iter(requests), None) or options.resolve(role)


def _plan(weight: Weight, options: Options, filter_fn: Filter | None) -> WeightPlan:
    target = TARGETS[options.target] if options.target else None
    if target and isinstance(weight.value, QuantizedTensor):
        target.require(weight, weight.value.format)  # A quantized weight keeps its format.
    places, role = weight.places, role_of(weight)
    if why_impossible(weight) or (role.is_convolution and options.convolutions is None):
        return WeightPlan(weight)
    for pattern in options.skip:
        if any(_matches(pattern, place) for place in places):
            return WeightPlan(weight, reason=f"skip {pattern!r}")
    if not any(_singles_out(p, place) for p, _ in options.overrides for place in places):
        if filter_fn is not None:
            if not any(filter_fn(place.module, place.module_name) for place in places):
                return WeightPlan(weight, reason="filter_fn")
            if not role.is_known and all(place.leaf != "weight" for place in places):
                return WeightPlan(weight)
        elif why_not_by_default(weight):
            return WeightPlan(weight)
        if role.is_embedding and options.embeddings is None:
            return WeightPlan(weight, reason="embeddings=None")
        if target and (reason := target.why_left_float(weight)):
            return WeightPlan(weight, reason=reason)
    format, is_budgeted = _requested_format(weight, options)
    if target:
        if is_budgeted:
            widest = target.candidate_formats(weight, format.activations)[-1]
            format = replace(widest, activations=format.activations)
        format = target.with_export_scales(weight, format)
        target.require(weight, format)
    plan = WeightPlan(weight, format, role.transposed, is_budgeted=is_budgeted, target=target)
    return plan._replace(is_convolution=role.is_convolution)


def select(
    model: nn.Module, weights: Sequence[Weight], options: Options, filter_fn: Filter | None = None
) -> list[WeightPlan]:
    """Returns a plan for each weight. It reads no values, so it works on the meta device too."""
    if options.target:
        TARGETS[options.target].check_model(model)
    module_names = {name for name, _ in model.named_modules(remove_duplicate=False)}
    all_names = {place.name for weight in weights for place in weight.places}
    _check_patterns("skip", options.skip, module_names | all_names, "module or parameter")
    plans = [_plan(weight, options, filter_fn) for weight in weights]
    if options.target:
        formats = {plan.weight: plan.format for plan in plans if plan.format}
        budgeted = {plan.weight for plan in plans if plan.is_budgeted}
        TARGETS[options.target].check_all_weights(model, formats, budgeted)
    eligible = [plan.weight for plan in plans if plan.format or plan.reason]
    reachable = {n for weight in eligible for place in weight.places for n in _names(place)}
    patterns = [pattern for pattern, _ in options.overrides]
    subject = "weight that can be quantized"
    if options.convolutions is None and any(role_of(each).is_convolution for each in weights):
        subject += " (a convolution needs the convolutions option)"
    _check_patterns("overrides", patterns, reachable, subject)

    if not any(plan.format or isinstance(plan.weight.value, QuantizedTensor) for plan in plans):
        reasons = [
            f"{weight.name} ({reason or why_left_alone(weight)})"
            for weight, _, _, reason, *_ in plans
            if weight.value.ndim > 1
        ]
        more = f" and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        cause = (
            f"left float are {', '.join(reasons[:3])}{more}"
            if reasons
            else "it has no weight matrix"
        )
        if any(reason.endswith(f"({CONVOLUTION})") for reason in reasons):
            cause += '. Pass convolutions="int8" to quantize convolutions'
        kind = type(model).__name__
        raise NothingToQuantize(f"there is nothing to quantize in this {kind}: {cause}")
    return plans
