"""Picks one offer from each menu, for the least damage within a number of bytes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tsquant.formats import Format


class Candidate(NamedTuple):
    nbytes: int
    damage: float
    format: Format


Menu = Sequence[Candidate]


def _gain(cheaper: Candidate, dearer: Candidate) -> float:
    return (cheaper.damage - dearer.damage) / (dearer.nbytes - cheaper.nbytes)


def _efficient(menu: Menu) -> list[Candidate]:
    """Each is larger and better than the one before."""
    offers: list[Candidate] = []
    for offer in sorted(menu, key=lambda offer: offer[:2]):
        if not offers or offer.damage < offers[-1].damage:
            offers.append(offer)
    return offers


def _convex(offers: Menu) -> list[Candidate]:
    """Each step gains less for a byte than the one before."""
    hull: list[Candidate] = []
    for offer in offers:
        while len(hull) > 1 and _gain(hull[-2], hull[-1]) <= _gain(hull[-1], offer):
            hull.pop()
        hull.append(offer)
    return hull


def _greedy(menus: Sequence[Menu], room: int) -> list[Candidate]:
    chosen = [menu[0] for menu in menus]
    room -= sum(offer.nbytes for offer in chosen)
    # The steps off the hull come last, to use up what is left.
    for narrow in (_convex, list):
        steps = [(i, *step) for i, menu in enumerate(menus) for step in pairwise(narrow(menu))]
        for index, _, offer in sorted(steps, key=lambda step: -_gain(*step[1:])):
            extra = offer.nbytes - chosen[index].nbytes
            if 0 < extra <= room:
                chosen[index], room = offer, room - extra
    return chosen


def smallest_nbytes(menus: Sequence[Menu]) -> int:
    return sum(min(offer.nbytes for offer in menu) for menu in menus)


def choose(menus: Sequence[Menu], room: int) -> list[Candidate]:
    """`room` is at least `smallest_nbytes(menus)`."""
    if not menus:
        return []
    menus = [_efficient(menu) for menu in menus]
    # Greed is near enough for small items. The largest may be a third of the model, so each of its
    # offers is tried.
    largest = max(range(len(menus)), key=lambda index: menus[index][0].nbytes)
    trials = ([*menus[:largest], [offer], *menus[largest + 1 :]] for offer in menus[largest])
    results = (_greedy(trial, room) for trial in trials if smallest_nbytes(trial) <= room)
    return min(results, key=lambda chosen: sum(offer.damage for offer in chosen))
