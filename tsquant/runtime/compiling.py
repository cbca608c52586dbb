"""Traces a block with symbolic sizes, and has Inductor compile it to one C++ function."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import LocalSource
from torch._functorch import config as autograd_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

from tsquant.runtime.inputs import Graph, Input, Measures, measures_of
from tsquant.runtime.merging import merge_projections

# A traced function takes the block's tensors by name, and the inputs of a call.
Traced = Callable[[Mapping[str, Tensor], Sequence[Tensor]], Sequence[Tensor]]
Compiled = Callable[[list[Tensor]], Sequence[Tensor]]

_OPTIONS = {
    "cpp_wrapper": True,
    # Skip Inductor's size checks: operand sizes vary by format, and the native ops check them.
    "size_asserts": False,
    # The FX graph cache loses guards on sizes that are not inputs. The C++ build cache stays on.
    "fx_graph_cache": False,
    # Starting a pool of compiler processes would take longer than building the one file.
    "compile_threads": 1,
}
# By default, Inductor would choose its threading from the sizes of the first call alone.
_SERIAL, _PARALLEL = {"cpp.threads": 1}, {"cpp.dynamic_threads": True, "cpp.min_chunk_size": 1}


def _symbolic_twins(inputs: Sequence[Input], sizes: ShapeEnv) -> list[Tensor]:
    numbers = count()

    def freed(values: Sequence[int], axes: Sequence[int]) -> list[Any]:
        # A size of 1 may broadcast, so it stays a constant.
        return [symbol(v) if axis in axes and v > 1 else v for axis, v in enumerate(values)]

    def symbol(value: int) -> Any:
        source = LocalSource(f"size{next(numbers)}")
        expression = sizes.create_symbol(value, source, DimDynamic.DYNAMIC)
        return sizes.create_symintnode(expression, hint=value, source=source)

    def twin(example: Tensor, free_axes: Sequence[int], free_strides: Sequence[int]) -> Tensor:
        shape = freed(example.shape, free_axes)
        if not free_strides:
            return torch.empty(shape, dtype=example.dtype, device="cpu")
        strides = freed(example.stride(), free_strides)
        return torch.empty_strided(shape, strides, dtype=example.dtype, device="cpu")

    return [twin(*input) for input in inputs]


def _guards(sizes: ShapeEnv, measures: Measures) -> Callable[[Measures], bool]:
    symbols: list[Any] = list(chain(*measures))
    text = sizes.produce_guards_expression(symbols, ignore_static=False)
    code, ranks = compile(text or "True", "<guards>", "eval"), list(map(len, measures))

    @lru_cache(maxsize=8)  # All blocks of a decoding step check the same sizes.
    def accepts(actual: Measures) -> bool:
        values = {f"t{index}": value for index, value in enumerate(chain(*actual))}
        return list(map(len, actual)) == ranks and eval(code, SYMPY_INTERP, {"L": values})

    return accepts


def _build(module: GraphModule, examples: list[Tensor], is_parallel: bool) -> Compiled:
    """Compiles a graph, and strips the wrappers for autograd, which cost time on each call."""
    built = []

    def keep(inner: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        counts = [len(each.graph.output_node().all_input_nodes) for each in (inner, module)]
        code: Any = compile_fx_inner(inner, inputs, **options)
        if len(inputs) == len(examples) and counts[0] == counts[1]:
            built.append(code.current_callable)
        return code

    options = _OPTIONS | (_PARALLEL if is_parallel else _SERIAL)
    with autograd_config.patch(enable_autograd_cache=False):
        wrapped: Any = compile_fx(module, examples, keep, options)
    return built[0] if built else lambda inputs: wrapped(*inputs)


@torch.inference_mode(False)
@torch.no_grad()
def compile_graph(
    function: Traced, tensors: Mapping[str, Tensor], inputs: Sequence[Input], is_parallel: bool
) -> Graph:
    """Traces and compiles `function`. The result serves all input sizes that its guards allow."""
    sizes, names = ShapeEnv(), list(tensors)
    with FakeTensorMode(shape_env=sizes):
        own = [
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cpu")
            for each in tensors.values()
        ]
        given = _symbolic_twins(inputs, sizes)

    def flat(*values: Tensor) -> tuple[Tensor, ...]:
        return tuple(function(dict(zip(names, values, strict=False)), values[len(names) :]))

    module = make_fx(flat, tracing_mode="symbolic")(*own, *given)
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    nodes = dict(zip(names, graph.find_nodes(op="placeholder"), strict=False))
    merge_projections(graph, nodes)
    used = {name: each for name, each in zip(names, own, strict=True) if nodes[name].users}
    for name in nodes.keys() - used.keys():
        graph.erase_node(nodes[name])
    run = _build(GraphModule(module, graph), [*used.values(), *given], is_parallel)
    strided = [twin for twin, input in zip(given, inputs, strict=True) if input.free_strides]
    return Graph(run, tuple(used), _guards(sizes, measures_of(given, strided)))
