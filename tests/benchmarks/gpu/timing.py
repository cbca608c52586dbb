"""Times a product on the GPU alone, with a cold L2 cache."""

from statistics import median

import torch

# Several times the largest L2 cache.
ROTATION_BYTES = 256 << 20


def copies_of(weight, nbytes=None):
    """Returns enough copies of a tensor, or of a tuple of tensors, to overflow the L2 cache."""
    if isinstance(weight, tuple):
        nbytes = sum(each.nbytes for each in weight)
        return list(zip(*(copies_of(each, nbytes) for each in weight), strict=True))
    return [weight.clone() for _ in range(1 + ROTATION_BYTES // (nbytes or weight.nbytes))]


def microseconds(call, weights):
    """Returns the time of one call, replayed from a CUDA graph to leave out launch overhead."""
    call(weights[0])
    graph, samples = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for weight in 3 * weights:
            call(weight)
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(1000 * start.elapsed_time(end) / (3 * len(weights)))
    return median(samples)
