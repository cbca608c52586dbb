"""Stores the temporaries between convolutions with their channels last, as the kernel reads them.

A model that was given a contiguous image would otherwise have each of them transposed twice.
"""

from collections import defaultdict
from typing import Any

from tsquant.kernels.cpu import ops
from tsquant.runtime.epilogues import BATCH_NORMS
from tsquant.runtime.graph import Buffer, Kind, Node, Value, contiguous_strides, op_name
from tsquant.runtime.loops import is_pointwise
from tsquant.runtime.sizes import Sizes

# These ops, like pointwise ones, take any strides, and their result has those of their input.
_FOLLOWERS = {
    *BATCH_NORMS,
    *("hardtanh", "leaky_relu", "hardswish", "hardsigmoid", "cat"),
    *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "convolution"),
    *("upsample_nearest2d", "upsample_bilinear2d", "constant_pad_nd"),
}


def _follows(node: Node) -> bool:
    return op_name(node) in _FOLLOWERS or is_pointwise(node)


def _takes_any_strides(node: Node) -> bool:
    return node.op in (ops.convolution, ops.linear) or op_name(node) == "mean" or _follows(node)


def _axes_of(value: Value) -> list[int] | None:
    """Returns the axis of its buffer that each axis of a value is, if it only permutes them."""
    own, whole = value.layout, value.buffer.layout
    left = dict(enumerate(zip(whole.shape, whole.strides, strict=True)))
    if value.offset != 0 or own.dtype != whole.dtype or len(own.shape) != len(left):
        return None
    axes = []
    for pair in zip(own.shape, own.strides, strict=True):
        axis = next((axis for axis, each in left.items() if each == pair), None)
        if axis is None:
            return None
        axes.append(axis)
        del left[axis]
    return axes


def with_channels_last(nodes: list[Node], outputs: list[Value], sizes: Sizes) -> list[Node]:
    """Changes the strides of what convolutions make, and of what is made from that, if it may."""
    if not any(node.op is ops.convolution for node in nodes):
        return nodes
    is_fixed = defaultdict(bool, {value.buffer: True for value in outputs})
    for node in nodes:
        for value in node.reads:
            is_fixed[value.buffer] |= not _takes_any_strides(node) or _axes_of(value) is None

    moved: dict[Buffer, Buffer] = {}
    for node in nodes:
        result = node.results[0] if node.results else None
        if result is None or is_fixed[result.buffer] or len(shape := result.layout.shape) < 3:
            continue
        sources = (x for x in node.reads if x.buffer in moved)
        has_moved_source = any(_axes_of(x) == [*range(len(shape))] for x in sources)
        # A float stem's result is copied once, so that all that follows it has its channels last.
        is_convolution = node.op is ops.convolution or op_name(node) == "convolution"
        if is_convolution or (has_moved_source and _follows(node)):
            images, *pixels, channels = contiguous_strides((shape[0], *shape[2:], shape[1]))
            layout = sizes.layout(result.layout.dtype, shape, (images, channels, *pixels))
            moved[result.buffer] = Buffer(Kind.TEMPORARY, layout, is_read=result.buffer.is_read)

    def move(value: Any) -> Any:
        if type(value) is not Value or value.buffer not in moved:
            return value
        buffer = moved[value.buffer]
        strides = [buffer.layout.strides[axis] for axis in _axes_of(value) or ()]
        return Value(buffer, sizes.layout(value.layout.dtype, value.layout.shape, strides))

    def with_flag(node: Node) -> Node:
        if node.op is not ops.convolution or (result := node.results[0]) is None:
            return node
        arguments = list(node.args)
        arguments[ops.CHANNELS_LAST_ARGUMENT] = result.layout.strides[1] == 1
        return Node(node.op, tuple(arguments), {}, node.results)

    return [with_flag(node.mapped(move)) for node in nodes]
