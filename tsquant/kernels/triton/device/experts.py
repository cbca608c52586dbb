"""Maps a tile of tokens to its expert on the GPU, so that the host never waits for `ends`."""

import triton
import triton.language as tl


@triton.jit
def find_tokens(
    ends: tl.tensor, count: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's expert, first token and end. Each expert's tokens start a new tile.

    A spare tile gets an empty range. If EXPERTS is 0, `ends` is not read.
    """
    if EXPERTS == 0:
        expert, first, end = tl.zeros((), tl.int64), tile.to(tl.int64) * TOKENS, count.to(tl.int64)
    else:
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        # These are clamped, so that no value of `ends` leads outside a tensor.
        stops = tl.minimum(tl.load(ends + experts, experts < EXPERTS, 0).to(tl.int64), count)
        starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
        starts = tl.maximum(starts.to(tl.int64), 0)
        tiles = (tl.maximum(stops - starts, 0) + (TOKENS - 1)) // TOKENS
        index = tile - (tl.cumsum(tiles, 0) - tiles)  # Counted from each expert's first tile.
        is_mine = (index >= 0) & (index < tiles)  # At most one, so each sum below selects it.
        expert = tl.sum(tl.where(is_mine, experts, 0)).to(tl.int64)
        first = tl.sum(tl.where(is_mine, starts + index * TOKENS, 0))
        end = tl.sum(tl.where(is_mine, stops, 0))
    return expert, first, end
