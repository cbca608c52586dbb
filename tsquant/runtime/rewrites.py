"""Rewrites a recorded graph so that more of it has a native form, and drops what is unused."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tsquant.kernels.cpu import ops
from tsquant.kernels.cpu.descriptor import needs_energies, padded_columns
from tsquant.runtime.channels_last import with_channels_last
from tsquant.runtime.elementwise import term_of
from tsquant.runtime.epilogues import fold_epilogues
from tsquant.runtime.graph import Buffer, Kind, Node, Size, Value, contiguous_strides
from tsquant.runtime.loops import loop_of, times
from tsquant.runtime.sizes import Sizes, size_of

aten = torch.ops.aten


def _without_dead_nodes(nodes: list[Node], outputs: Iterable[Value]) -> list[Node]:
    live, kept = {value.buffer for value in outputs}, []
    for node in reversed(nodes):
        if node.is_fence or not live.isdisjoint(node.changed_buffers()):
            live.update(value.buffer for value in node.reads)
            kept.append(node)
    return kept[::-1]


def _unrepeated(
    heads: Value, last_change: dict[Buffer, int], nodes: list[Node], sizes: Sizes
) -> Value | None:
    """Returns the KV heads from which `heads` was made by repeating each, or None."""
    place = last_change.get(heads.buffer)
    if place is None or nodes[place].op is not aten.clone.default or heads.offset != 0:
        return None
    source, copy = nodes[place].args[0], heads.buffer.layout
    shape, strides = source.layout.shape, source.layout.strides
    if len(shape) != 5 or strides[2] != 0 or strides[4] != 1:
        return None
    batch, count, length, width = heads.layout.shape
    is_merged = (batch, count, width) == (shape[0], times(*shape[1:3]), shape[4]) and (
        heads.layout.strides[1:] == copy.strides[2:] and copy.strides[3:] == (width, 1)
    )
    if not is_merged or last_change.get(source.buffer, -1) > place:
        return None
    layout = sizes.layout(copy.dtype, (*shape[:2], length, width), (*strides[:2], *strides[3:]))
    return Value(source.buffer, layout, source.offset)


def _share_kv_heads(nodes: list[Node], sizes: Sizes) -> Iterator[Node]:
    """Makes attention read grouped KV heads, which the model has copied for each query head."""
    last_change: dict[Buffer, int] = {}
    for place, node in enumerate(nodes):
        last_change |= dict.fromkeys(node.changed_buffers(), place)
        if node.op is ops.attention:
            query, *heads, mask = node.args[:4]
            key, value = (_unrepeated(each, last_change, nodes, sizes) for each in heads)
            if key and value and key.layout.shape[1] == value.layout.shape[1]:
                node = Node(node.op, (query, key, value, mask, *node.args[4:]), {}, node.results)
        yield node


def _with_contiguous_rows(nodes: list[Node], outputs: list[Value], sizes: Sizes) -> list[Node]:
    """Stores a transposed sum row by row, if only elementwise ops and a norm read it.

    torch gives a sum the strides of its first term. So one transposed tensor, such as the output of
    a speech model's convolutions, would make the whole residual stream transposed.
    """
    readers: dict[Buffer, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in node.reads:
            readers[value.buffer].append(node)
    returned, moved = {value.buffer for value in outputs}, {}
    for node in nodes:
        result = node.results[0] if node.op is aten.add.Tensor else None
        if not result or result.layout.strides[-1:] in ((), (1,)) or result.buffer in returned:
            continue
        users, old = readers[result.buffer], result.layout
        uses = [value for user in users for value in user.reads if value.buffer is result.buffer]
        if (
            any(user.op is aten.native_layer_norm.default for user in users)
            and all(term_of(user) and not user.writes for user in users)
            and all((x.layout.shape, x.layout.strides) == (old.shape, old.strides) for x in uses)
        ):
            layout = sizes.layout(old.dtype, old.shape, contiguous_strides(old.shape))
            moved[result.buffer] = Value(Buffer(Kind.TEMPORARY, layout), layout)

    def move(value: Any) -> Any:
        return moved.get(value.buffer, value) if type(value) is Value else value

    return [node.mapped(move) for node in nodes] if moved else nodes


def _cat_as_copies(node: Node, sizes: Sizes) -> list[Node]:
    """Returns a copy into the result for each piece, or the `cat` if one has no native form."""
    (result,), pieces = node.results, node.args[0]
    if result is None:
        return [node]
    axis, layout, copies = node.args[1] if len(node.args) > 1 else 0, result.layout, []
    start: Size = 0
    for piece in pieces:
        if 0 not in piece.layout.shape:
            part = sizes.layout(layout.dtype, piece.layout.shape, layout.strides)
            offset = times(start, layout.strides[axis], layout.dtype.itemsize)
            target = Value(result.buffer, part, size_of(offset))
            copies.append(Node(aten.copy_.default, (target, piece), {}, [], [target]))
            start += piece.layout.shape[axis]
    return copies if copies and all(loop_of(each, sizes.example) for each in copies) else [node]


def _with_energies(node: Node, sizes: Sizes) -> list[Node]:
    """Measures a weight's column energies before its product, if the weight stores none."""
    packed, layout = node.args[1], node.args[5:9]
    stored, shape = (*node.args, None)[9], (1, padded_columns(layout[3]))
    if not needs_energies(layout[1]) or (stored and times(*stored.layout.shape) == shape[1]):
        return [node]
    measured = sizes.layout(torch.uint8, shape, (shape[1], 1))
    energies = Value(Buffer(Kind.TEMPORARY, measured), measured)
    product = Node(node.op, (*node.args[:9], energies), {}, node.results)
    return [Node(ops.energies, (packed, *layout), {}, [energies]), product]


def rewrite(nodes: list[Node], outputs: list[Value], sizes: Sizes) -> list[Node]:
    nodes = with_channels_last(fold_epilogues(nodes, outputs, sizes), outputs, sizes)
    nodes, rewritten = _with_contiguous_rows(nodes, outputs, sizes), []
    for node in _without_dead_nodes(list(_share_kv_heads(nodes, sizes)), outputs):
        if node.op is aten.cat.default:
            rewritten += _cat_as_copies(node, sizes)
        elif node.op is ops.linear:
            rewritten += _with_energies(node, sizes)
        else:
            rewritten.append(node)
    return rewritten
