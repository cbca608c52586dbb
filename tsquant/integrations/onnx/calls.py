"""Replaces a traced call that takes a quantized weight by ONNX ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from tsquant.integrations.onnx.weights import GraphWeight
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.wrapper import map_instances

_ALIASES = {Tensor.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_VIEWS = {Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
# These read nothing of a weight but its shape and type.
_QUESTIONS = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "stride"),
    *("element_size", "is_floating_point", "is_complex", "is_contiguous", "storage_offset"),
}
# A trace keeps its weights in this attribute, so that a tied one is stored once.
_WEIGHTS = "_tsquant_weights"


def _in_graph(fake: QuantizedTensor) -> GraphWeight:
    weights, real = vars(get_proxy_mode()).setdefault(_WEIGHTS, {}), fake._origin()
    if id(real) not in weights:
        with _disable_current_modes():
            stored = real._stored().to("cpu")
        weights[id(real)] = GraphWeight(stored)
    return weights[id(real)]


def _is_matrix(weight: Any, transposed: bool) -> bool:
    is_quantized = isinstance(weight, QuantizedTensor) and weight.ndim == 2
    return is_quantized and weight._spec.transposed == transposed


def _product(input: Any, weight: Any, bias: Any, transposed: bool) -> Any:
    if not _is_matrix(weight, transposed) or weight.format.element != "int":
        return NotImplemented
    output = _in_graph(weight).multiply(input).to(weight.dtype)
    return output if bias is None else output + bias


def _linear(input: Tensor, weight: Any, bias: Any = None) -> Any:
    return _product(input, weight, bias, transposed=False)


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    return _product(mat1, mat2, input, transposed=True) if beta == alpha == 1 else NotImplemented


def _embedding(input: Tensor, weight: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_matrix(weight, transposed=False):
        return NotImplemented
    rows = _in_graph(weight).matrices(input.flatten())
    return rows.reshape(*input.shape, weight.shape[1]).to(weight.dtype)


_TRANSLATIONS: dict[Any, Any] = {F.linear: _linear, torch.addmm: _addmm, F.embedding: _embedding}


def _floats(weight: QuantizedTensor) -> Tensor:
    return _in_graph(weight).values().to(weight.dtype).expand(weight.shape)


def translate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a call on the weight's values in the graph, unless it has a translation of its own."""
    is_question = getattr(func, "__name__", None) in _QUESTIONS and func not in _VIEWS
    if get_proxy_mode() is None or is_question or func in _ALIASES:
        return func(*args, **kwargs)
    if isinstance(func, torch._ops.OpOverload):  # The exporter is running a graph, not the model.
        raise ValueError(
            "an ExportedProgram with quantized weights cannot be written to ONNX. Pass the model "
            "itself to torch.onnx.export."
        )
    result = _TRANSLATIONS[func](*args, **kwargs) if func in _TRANSLATIONS else NotImplemented
    if result is not NotImplemented:
        return result
    args, kwargs = map_instances(QuantizedTensor, _floats, (args, kwargs))
    return func(*args, **kwargs)
