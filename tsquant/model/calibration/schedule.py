"""The order in which a model uses its weights, as a few inputs show it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tsquant.model.calibration.capture import Atlas, Use, watching
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.objective import NoGradient, Objective
from tsquant.weights import Weight


class Schedule(NamedTuple):
    # The weights that every input meets exactly once, in order. All passes can wait at these.
    stops: list[Weight]
    # For each other weight: how many stops lie before its last use.
    last_uses: dict[Weight, int]


def trace(objective: Objective, atlas: Atlas, example: Example) -> list[tuple[Weight, bool]]:
    """Each use of a weight, and whether it is whole. Refuses an example that does not run."""
    uses = []

    def observe(use: Use) -> None:
        uses.append((use.weight, use.is_whole))
        for rows in use.inputs.values():
            example.require_finite(example.without_padding(rows), f"the input of {use.weight.name}")

    with watching(atlas, observe), suppress(NoGradient):
        objective.outputs(example)
    return uses


def find_schedule(objective: Objective, atlas: Atlas, examples: Sequence[Example]) -> Schedule:
    chosen = sorted({0, len(examples) // 2, len(examples) - 1})
    traces = [trace(objective, atlas, examples[index]) for index in chosen]
    counts = [Counter(weight for weight, _ in uses) for uses in traces]
    stops = dict.fromkeys(
        weight
        for weight, is_whole in traces[0]
        # A tied head must not make up for drift, since it is looked up as well.
        if is_whole and len(weight.places) == 1 and all(count[weight] == 1 for count in counts)
    )
    last_uses: dict[Weight, int] = {}
    for uses in traces:
        passed = 0
        for weight, _ in uses:
            if weight in stops:
                passed += 1
            else:
                last_uses[weight] = max(passed, last_uses.get(weight, 0))
    return Schedule(list(stops), last_uses)
