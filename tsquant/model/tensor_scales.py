"""Gives layers that an engine joins, such as q, k and v, one tensor scale in nvfp4.

vLLM keeps a single tensor scale for a joined layer. The scale comes from a weight's absmax, so a
first pass over the weights finds the largest absmax in each set of joined layers.
"""

from collections.abc import Hashable, Sequence

from torch import Tensor

from tsquant.algorithms import require_finite
from tsquant.model.options import Options
from tsquant.model.selection import WeightPlan
from tsquant.model.source import Source
from tsquant.weights import Role, Weight


def may_share_tensor_scales(options: Options) -> bool:
    """Tells whether `share_tensor_scales` may have to read the weights under these options."""
    choices = (None, *(choice for _, choice in options.overrides))
    formats = (options.resolve(Role(), choice)[0] for choice in choices)
    return options.target is not None and any(each.outer_scale == "tensor" for each in formats)


def _absmax(plan: WeightPlan, values: Tensor) -> list[float]:
    require_finite(values := values.detach())
    return [max(values.amax().item(), -values.amin().item())]


def share_tensor_scales(source: Source, plans: Sequence[WeightPlan]) -> list[WeightPlan]:
    """Returns the plans, with a `shared_peak` for each weight that shares its tensor scale."""
    groups: dict[Hashable, list[WeightPlan]] = {}
    for plan in plans:
        if plan.target and plan.format and plan.format.outer_scale == "tensor":
            groups.setdefault(plan.target.shared_format_key(plan.weight), []).append(plan)
    joined = [group for group in groups.values() if len(group) > 1]
    if not joined:
        return list(plans)
    peaks = source.measure([plan for group in joined for plan in group], _absmax)
    shared: dict[Weight, float] = {}
    for group in joined:
        found = [plan.weight for plan in group if plan.weight in peaks]
        shared |= {weight: max(peaks[each][0] for each in found) for weight in found}
    return [plan._replace(shared_peak=shared.get(plan.weight)) for plan in plans]
