"""Times a product on the GPU alone, with a cold L2 cache."""

from functools import partial

from tsquant.cli.timing import graph_seconds

# Several times the largest L2 cache.
ROTATION_BYTES = 256 << 20


def copies_of(weight, nbytes=None):
    """Returns enough copies of a tensor, or of a tuple of tensors, to overflow the L2 cache."""
    if isinstance(weight, tuple):
        nbytes = sum(each.nbytes for each in weight)
        return list(zip(*(copies_of(each, nbytes) for each in weight), strict=True))
    return [weight.clone() for _ in range(1 + ROTATION_BYTES // (nbytes or weight.nbytes))]


def microseconds(call, weights):
    return 1e6 * graph_seconds([partial(call, weight) for weight in 2 * weights])
