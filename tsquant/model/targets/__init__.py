"""The limits of each export. `target=` keeps within them, and `export` checks them."""

from tsquant.model.targets.base import Obstacle, Target
from tsquant.model.targets.compressed_tensors import CompressedTensors
from tsquant.model.targets.gguf import Gguf

TARGETS: dict[str, Target] = {target.name: target for target in (Gguf(), CompressedTensors())}


def find_target(option: str, name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"{option}={name!r} is not valid; use {' or '.join(map(repr, TARGETS))}")
    return TARGETS[name]


__all__ = ["TARGETS", "Obstacle", "Target", "find_target"]
