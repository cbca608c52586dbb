"""Runs a kernel's single-matrix methods over a matrix or a stack of experts."""

from collections.abc import Callable

from torch import Tensor

from tsquant.formats import StoredWeight
from tsquant.kernels import Kernel, Packed


def for_each_matrix(
    kernel: Kernel, convert: Callable[[Packed], dict[str, Tensor]], weight: Packed, stacked: bool
) -> dict[str, Tensor]:
    """Applies `convert` to a matrix, or to each expert of a stack and stacks the results."""
    if not stacked:
        return convert(weight)
    # Fill the results in place, because torch.stack would double the peak memory.
    count = next(iter(weight.parts.values())).shape[0]
    results: dict[str, Tensor] = {}
    for index in range(count):
        for name, tensor in convert(weight.expert(index)).items():
            if index == 0:
                results[name] = kernel.new_part(tensor, (count, *tensor.shape), tensor.device)
            results[name][index] = tensor
    return results


def pack(kernel: Kernel, weight: StoredWeight) -> Packed:
    *experts, rows, columns = weight.matrix_shape
    stored = Packed(weight.components, weight.format, rows, columns)
    parts = for_each_matrix(kernel, lambda m: kernel.pack(*m).parts, stored, bool(experts))
    return stored._replace(parts=parts)
