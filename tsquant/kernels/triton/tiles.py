"""The shipped configurations. docs/gpu.md says how to search for better ones."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int  # Of the weight.
    width: int  # Of its columns.
    tokens: int
    warps: int
    stages: int


# By the kind of work. A call takes the first tile that holds its tokens, or else the last.
Tiles = dict[str, list[Tile]]

# Within the 99 KB of shared memory that every GPU from Ampere on has.
_ANY: Tiles = {
    "matvec": [Tile(4, 2048, 1, 4, 1)],
    "16-bit": [*(Tile(64, 128, tokens, 4, 3) for tokens in (16, 32, 64)), Tile(128, 64, 128, 8, 3)],
    "32-bit": [Tile(64, 32, 16, 4, 2), Tile(64, 32, 64, 8, 2)],
    "8-bit": [Tile(64, 128, 16, 4, 3), Tile(64, 128, 64, 4, 3), Tile(128, 128, 128, 8, 3)],
    "gradient": [Tile(64, 64, 64, 4, 2)],
    "decode": [Tile(8, 512, 1, 4, 1)],
}
_HOPPER: Tiles = _ANY | {
    "16-bit": [*_ANY["16-bit"][:3], Tile(128, 64, 128, 8, 4)],
    "8-bit": [*_ANY["8-bit"][:2], Tile(128, 128, 128, 8, 4)],
}
SHIPPED = {80: _ANY, 90: _HOPPER}


def tiles_for(capability: int) -> Tiles:
    return SHIPPED[90 if capability == 90 else 80]
