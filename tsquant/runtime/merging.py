"""Rewrites a traced graph, so that projections of one input, such as Q, K and V, take one call."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from tsquant.kernels.cpu import ops
from tsquant.runtime.state import operand_name

_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_OPERANDS = 5


def _source(node: Any) -> Node:
    """Returns the node behind any reshapes, since each F.linear flattens its input anew."""
    return _source(node.args[0]) if node.target in _RESHAPES else node


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _groups(graph: Graph, weights: Mapping[Node, str]) -> list[list[Node]]:
    groups: list[list[Node]] = []
    latest: dict[tuple[Any, ...], list[Node]] = {}
    for node in graph.nodes:
        if _writes(node):
            latest.clear()
        if node.target is not ops.linear or node.args[1] not in weights:
            continue
        input, _, bias, *_, columns = node.args[:9]
        key = (_source(input), input.meta["val"].ndim, columns)
        # A merged GEMM runs at its first member's position, before a computed bias may exist.
        can_join = bias is None or bias.op == "placeholder"
        if not (can_join and 0 < len(latest.get(key, ())) < len(ops.linears)):
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(node)
    return groups


def merge_projections(graph: Graph, inputs: Mapping[str, Node]) -> None:
    """Merges the graph's GEMMs in place. `inputs` has a placeholder for each tensor of a block."""
    weights: dict[Any, str] = {
        node: name.removesuffix("/panels")
        for name, node in inputs.items()
        if name.endswith("/panels")
    }
    for group in _groups(graph, weights):
        arguments = [group[0].args[0], group[0].args[8]]
        for node in group:
            _, _, bias, *_, rows, _ = node.args[:9]
            operands = (
                inputs.get(operand_name(weights[node.args[1]], i)) for i in range(_OPERANDS)
            )
            arguments += [*operands, bias, rows]
        with graph.inserting_before(group[0]):
            call = graph.call_function(ops.linears[len(group) - 1], tuple(arguments))
            for index, node in enumerate(group):
                is_single = len(group) == 1
                node.replace_all_uses_with(
                    call if is_single else graph.call_function(operator.getitem, (call, index))
                )
    graph.eliminate_dead_code()
