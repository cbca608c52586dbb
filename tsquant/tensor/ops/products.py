"""Matrix products and lookups: the ops that reach fused kernels."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tsquant.kernels import Packed
from tsquant.private import find_private
from tsquant.tensor.dispatch import HANDLERS, implements
from tsquant.tensor.ops.fallback import dequantized
from tsquant.tensor.ops.views import swap_last_axes
from tsquant.tensor.quantized import SELECTION, QuantizedTensor


def check_dtype_and_device(input: Tensor, weight: QuantizedTensor) -> None:
    if input.dtype != weight.dtype:
        raise RuntimeError(
            f"the input has dtype {input.dtype}, but the quantized weight has {weight.dtype}"
        )
    if input.device != weight.device:
        raise RuntimeError(
            f"the input is on {input.device}, but the quantized weight is on {weight.device}"
        )


def _check_operands(input: Tensor, weight: QuantizedTensor) -> None:
    check_dtype_and_device(input, weight)
    if input.shape[-1:] != weight.shape[-2:-1]:
        raise RuntimeError(
            f"shapes {tuple(input.shape)} and {tuple(weight.shape)} cannot be multiplied"
        )


def _batched_product(input: Tensor, weight: QuantizedTensor) -> Tensor:
    """Multiplies entry b of `input` by expert b, or by the b-th selected expert."""
    batch, rows, _ = input.shape
    parts, spec = weight._parts, weight._spec
    selection = parts.pop(SELECTION, None)
    experts = Packed(parts, spec.format, spec.rows, spec.columns)
    if selection is None:
        ends = torch.arange(1, batch + 1, device=input.device) * rows
        output = weight._kernel.grouped_linear(input.flatten(0, 1), experts, ends)
        return output.unflatten(0, (batch, rows))
    # Sorting the entries by expert lets the kernel read each expert's weights once.
    chosen, order = selection.sort()
    count = weight._first_part.shape[0]
    ends = torch.searchsorted(chosen, torch.arange(count, device=input.device), right=True) * rows
    output = weight._kernel.grouped_linear(input[order].flatten(0, 1), experts, ends)
    return output.unflatten(0, (batch, rows))[order.argsort()]


def _in_backward_pass() -> bool:
    task_id = find_private("torch._C._current_graph_task_id", "backward passes dequantize weights")
    return task_id is not None and task_id() != -1


def _product(input: Tensor, weight: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """Returns `input @ weight + bias`, where `bias` has one value for each output.

    Fused kernels sum over the weight's input axis, so they need a transposed weight. A product
    with an untransposed weight computes the input's gradient; any other use of it warns.
    """
    input = dequantized(input, "a product of two quantized tensors")
    _check_operands(input, weight)
    spec = weight._spec
    if spec.transposed and not spec.stacked:
        return weight._kernel.linear(weight._packed)(input, bias)
    if spec.transposed:
        output = _batched_product(input, weight)
    elif not _in_backward_pass():
        output = input @ dequantized(weight, "a product that sums over a weight's output axis")
    elif spec.stacked:
        output = input @ weight._dequantize()
    else:
        output = weight._kernel.input_gradient(input, weight._packed)
    return output if bias is None else output + bias


@implements("aten::mm", "aten::bmm")
def _mm(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[:-2] != right.shape[:-2]:
        raise RuntimeError(
            f"shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied"
        )
    if any(isinstance(x, QuantizedTensor) and x._spec.is_convolution for x in (left, right)):
        return torch.bmm(*(dequantized(each, "a product with filters") for each in (left, right)))
    if isinstance(right, QuantizedTensor):
        return _product(left, right)
    assert isinstance(left, QuantizedTensor)
    return _product(right.mT, swap_last_axes(left)).mT.contiguous()


@implements("aten::mv")
def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return _mm(matrix, vector[:, None])[:, 0]


@implements("aten::addmm", "aten::baddbmm", "aten::addmv")
def _addmm(
    addend: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    if isinstance(addend, QuantizedTensor):
        return NotImplemented
    is_bias = addend.shape == right.shape[-1:] and beta == 1 and alpha == 1
    if is_bias and isinstance(right, QuantizedTensor) and right.ndim == 2:
        return _product(left, right, addend)
    output = (_mv if right.ndim == 1 else _mm)(left, right)
    if alpha != 1:
        output *= alpha
    return output if beta == 0 else output.add_(addend, alpha=beta)


def _with_out_dtype(product: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs a product in the dtype that its last argument names. The weight is not copied."""
    *operands, dtype = args
    cast = [
        x._alias(dtype=dtype) if isinstance(x, QuantizedTensor) else x.to(dtype) for x in operands
    ]
    return product(*cast, **kwargs)


def _into_out(product: Callable[..., Any], *args: Any, out: Tensor, **kwargs: Any) -> Any:
    """Runs the `out=` form of a product or a lookup."""
    if isinstance(out, QuantizedTensor) or (result := product(*args, **kwargs)) is NotImplemented:
        return NotImplemented
    if result.dtype != out.dtype:
        raise RuntimeError(f"the result has dtype {result.dtype}, but out has {out.dtype}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


@implements("aten::addmm_", "aten::baddbmm_", "aten::addmv_")
def _addmm_(addend: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    if addend.shape != (shape := (*left.shape[:-1], *right.shape[left.ndim - 1 :])):
        raise RuntimeError(f"a product of shape {shape} cannot be added to {tuple(addend.shape)}")
    return _into_out(_addmm, addend, left, right, out=addend, **factors)


# This op arrives only in inference mode. Elsewhere torch has split it into `t` and `addmm`.
@implements("aten::linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, QuantizedTensor) or weight.ndim != 2:
        return NotImplemented
    if bias is None or bias.shape == weight.shape[:1]:
        return _product(input, swap_last_axes(weight), bias)
    return _product(input, swap_last_axes(weight)) + bias


@implements("aten::_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(
    input: Tensor,
    weight: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    if not isinstance(weight, QuantizedTensor) or not weight._spec.stacked:
        return NotImplemented
    if offs is None or input.ndim != 2 or bias is not None or out_dtype not in (None, input.dtype):
        return NotImplemented
    _check_operands(input, weight)
    if weight._spec.transposed:
        return weight._kernel.grouped_linear(input, weight._packed, offs)
    if not _in_backward_pass():
        return NotImplemented
    # This is the input's gradient. Only the experts that have rows are decoded, one at a time.
    if torch.compiler.is_compiling():
        return torch._grouped_mm(input, weight._dequantize(), offs)
    output = input.new_zeros(input.shape[0], weight.shape[-1])
    packed = weight._packed
    for index, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        if start < end:
            expert = packed.expert(index)
            output[start:end] = weight._kernel.input_gradient(input[start:end], expert)
    return output


def _is_lookup(weight: Tensor, indices: Any) -> bool:
    return (
        isinstance(weight, QuantizedTensor)
        and weight.ndim == 2
        and not weight._spec.transposed
        and isinstance(indices, Tensor)
        and indices.dtype in (torch.int64, torch.int32)
    )


@implements("aten::embedding")
def _embedding(weight: QuantizedTensor, indices: Tensor, *gradient_options: Any) -> Any:
    if not _is_lookup(weight, indices):
        return NotImplemented
    return weight._kernel.lookup(indices, weight._packed, weight.dtype)


@implements("aten::index_select")
def _index_select(weight: QuantizedTensor, dim: int, indices: Tensor) -> Any:
    return _embedding(weight, indices.flatten()) if dim % weight.ndim == 0 else NotImplemented


@implements("aten::index.Tensor")
def _index(weight: Tensor, indices: list[Tensor | None]) -> Any:
    chosen = indices[0]
    if not isinstance(weight, QuantizedTensor) or len(indices) > 1 or chosen is None:
        return NotImplemented
    picks_experts = weight._spec.stacked and chosen.ndim == 1 and chosen.dtype == torch.int64
    if not picks_experts and not _is_lookup(weight, chosen):
        return NotImplemented
    parts = weight._parts
    # Indexing a range checks the indices and resolves negative ones, exactly as torch does.
    chosen = parts.get(SELECTION, torch.arange(weight.shape[0], device=weight.device))[chosen]
    if not picks_experts:
        return _embedding(weight, chosen)
    spec = weight._spec._replace(read_only=True)
    return weight._wrap(parts | {SELECTION: chosen}, spec, (*chosen.shape, *weight.shape[1:]))


for _op in ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "linear", "index_select"):
    implements(f"aten::{_op}.out")(partial(_into_out, HANDLERS[f"aten::{_op}"]))
for _op in ("mm", "bmm", "addmm", "baddbmm"):
    _in_dtype = implements(f"aten::{_op}.dtype")(partial(_with_out_dtype, HANDLERS[f"aten::{_op}"]))
    implements(f"aten::{_op}.dtype_out")(partial(_into_out, _in_dtype))
