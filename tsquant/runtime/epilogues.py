"""Folds what follows a convolution into it: a batch normalization, a sum and an activation."""

import math
from collections import defaultdict
from typing import Any

from tsquant.kernels.cpu import ops
from tsquant.kernels.cpu.ops import Activation, Epilogue
from tsquant.runtime.graph import Buffer, Node, Value, is_same_view, op_name
from tsquant.runtime.sizes import Sizes

BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit_no_training")
_FIRST = ops.CHANNELS_LAST_ARGUMENT + 1


def _clamp(low: Any = None, high: Any = None) -> tuple[Any, ...]:
    return Activation.CLAMP, -math.inf if low is None else low, math.inf if high is None else high


# Each takes the arguments of an op after its input, and gives the activation and its numbers.
_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda: _clamp(0),
    "hardtanh": lambda min_val=-1, max_val=1: _clamp(min_val, max_val),
    "clamp": lambda min=None, max=None: _clamp(min, max),
    "leaky_relu": lambda negative_slope=0.01: (Activation.LEAKY_RELU, negative_slope),
    "hardswish": lambda: (Activation.HARDSWISH,),
    "silu": lambda: (Activation.SILU,),
    "gelu": lambda approximate="none": (
        Activation.GELU if approximate == "none" else Activation.GELU_TANH,
    ),
}


def _is_float(value: Any) -> bool:
    return type(value) is Value and value.layout.dtype in ops.FLOAT_TYPES


def _with_operand(epilogue: Epilogue, node: Node, result: Value, sizes: Sizes) -> Epilogue | None:
    """Takes in a sum or a product with a tensor that has a value for each channel or element."""
    others = [each for each in node.args if not is_same_view(each, result)]
    if len(others) != 1 or not _is_float(other := others[0]) or node.kwargs.get("alpha", 1) != 1:
        return None
    shape, whole = ([*map(sizes.example, x.layout.shape)] for x in (other, result))
    per_channel = [whole[1], *[1] * (len(whole) - 2)]
    is_sum, is_normalized = op_name(node) == "add", epilogue.shift or epilogue.mean
    if shape == whole and is_sum:
        return epilogue._replace(addend=other)
    if shape not in (per_channel, [1, *per_channel]) or is_normalized:
        return None
    if is_sum:
        return epilogue._replace(shift=other)
    return None if epilogue.gain else epilogue._replace(gain=other)


def _extended(epilogue: Epilogue, node: Node, result: Value, sizes: Sizes) -> Epilogue | None:
    """Returns the epilogue with `node` as its last part, or None if it has no room for that."""
    name = op_name(node)
    if epilogue.activation or node.is_fence or "out" in node.kwargs:
        return None
    if name in ("add", "mul") and len(node.args) == 2:
        return None if epilogue.addend else _with_operand(epilogue, node, result, sizes)
    if not node.args or not is_same_view(node.args[0], result):
        return None
    if name in _ACTIVATIONS:
        kind, *numbers = _ACTIVATIONS[name](*node.args[1:], **node.kwargs)
        if not all(type(each) in (int, float) and not math.isnan(each) for each in numbers):
            return None
        low, high = map(float, (*numbers, 0, 0)[:2])
        return epilogue._replace(activation=kind.value, low=low, high=high)
    if name in BATCH_NORMS and epilogue == Epilogue():
        _, gain, shift, mean, variance, *_, epsilon = node.args
        is_known = all(map(_is_float, (mean, variance, *filter(None, (gain, shift)))))
        has_other_uses = any(each and each.buffer.is_read for each in node.results[1:])
        if is_known and not has_other_uses:
            return Epilogue(mean, variance, gain, shift, epsilon)
    return None


def _is_undisturbed(fused: Node, between: list[Node]) -> bool:
    """Tells whether a convolution may run after these nodes, and still read the same values."""
    read = {value.buffer for value in fused.reads}
    return not any(
        node.is_fence or any(value.buffer in read for value in node.writes) for node in between
    )


def fold_epilogues(nodes: list[Node], outputs: list[Value], sizes: Sizes) -> list[Node]:
    """Returns the nodes, with each convolution in the place of the last op that it has taken in."""
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for place, node in enumerate(nodes):
        for buffer in {value.buffer for value in node.reads}:
            readers[buffer].append(place)
    returned, replaced = {value.buffer for value in outputs}, dict[int, Node | None]()

    for place, fused in enumerate(nodes):
        while fused.op is ops.convolution and (result := fused.results[0]):
            later = [each for each in readers[result.buffer] if each > place]
            if not later or later[0] in replaced:
                break
            node = nodes[later[0]]
            epilogue = _extended(Epilogue(*fused.args[_FIRST:]), node, result, sizes)
            if epilogue is None or not _is_undisturbed(fused, nodes[place + 1 : later[0]]):
                break
            # An op that is not in place must be the only one that wants the convolution's result.
            new = (node.writes or node.results)[0]
            is_only_use = len(later) == 1 and result.buffer not in returned
            if new is None or not (is_same_view(new, result) if node.writes else is_only_use):
                break
            kinds = {(each.layout.dtype, len(each.layout.shape)) for each in (new, result)}
            if len(kinds) > 1 or sum(each.buffer is result.buffer for each in node.reads) > 1:
                break
            arguments = *fused.args[:_FIRST], *epilogue
            fused = Node(fused.op, arguments, {}, [result if node.writes else new])
            replaced[place], place = None, later[0]
            replaced[place] = fused
    return [kept for place, node in enumerate(nodes) if (kept := replaced.get(place, node))]
