"""Picks one candidate from each menu, for the least sensitivity within a number of bytes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tsquant.formats import Format


class Candidate(NamedTuple):
    nbytes: int
    sensitivity: float
    format: Format


Menu = Sequence[Candidate]


def _gain(cheaper: Candidate, dearer: Candidate) -> float:
    return (cheaper.sensitivity - dearer.sensitivity) / (dearer.nbytes - cheaper.nbytes)


def _efficient(menu: Menu) -> list[Candidate]:
    """Each is larger and better than the one before."""
    candidates: list[Candidate] = []
    for candidate in sorted(menu, key=lambda candidate: candidate[:2]):
        if not candidates or candidate.sensitivity < candidates[-1].sensitivity:
            candidates.append(candidate)
    return candidates


def _convex(candidates: Menu) -> list[Candidate]:
    """Each step gains less for a byte than the one before."""
    hull: list[Candidate] = []
    for candidate in candidates:
        while len(hull) > 1 and _gain(hull[-2], hull[-1]) <= _gain(hull[-1], candidate):
            hull.pop()
        hull.append(candidate)
    return hull


def _greedy(menus: Sequence[Menu], room: int) -> list[Candidate]:
    chosen = [menu[0] for menu in menus]
    room -= sum(candidate.nbytes for candidate in chosen)
    # The steps off the hull come last, to use up what is left.
    for narrow in (_convex, list):
        steps = [(i, *step) for i, menu in enumerate(menus) for step in pairwise(narrow(menu))]
        for index, _, candidate in sorted(steps, key=lambda step: -_gain(*step[1:])):
            extra = candidate.nbytes - chosen[index].nbytes
            if 0 < extra <= room:
                chosen[index], room = candidate, room - extra
    return chosen


def smallest_nbytes(menus: Sequence[Menu]) -> int:
    return sum(min(candidate.nbytes for candidate in menu) for menu in menus)


def choose(menus: Sequence[Menu], room: int) -> list[Candidate]:
    """`room` is at least `smallest_nbytes(menus)`."""
    if not menus:
        return []
    menus = [_efficient(menu) for menu in menus]
    # Greed is near enough for small items. The largest may be a third of the model, so each of its
    # candidates is tried.
    largest = max(range(len(menus)), key=lambda index: menus[index][0].nbytes)
    trials = (
        [*menus[:largest], [candidate], *menus[largest + 1 :]] for candidate in menus[largest]
    )
    results = (_greedy(trial, room) for trial in trials if smallest_nbytes(trial) <= room)
    return min(results, key=lambda chosen: sum(candidate.sensitivity for candidate in chosen))
