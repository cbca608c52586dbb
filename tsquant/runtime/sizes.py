"""Symbolic sizes, and the guards under which a graph that uses them is valid."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from tsquant.runtime.graph import Layout, Size


def _source(value: Any) -> str:
    if type(value) is tuple:
        return f"({''.join(f'{_source(item)}, ' for item in value)})"
    return PythonPrinter().doprint(value)


def size_of(value: Any) -> Size:
    """Returns an int, a SymInt or an expression as a `Size`."""
    if isinstance(value, torch.SymInt):
        value = value.node.expr
    return int(value) if isinstance(value, sympy.Integer) else value


class Sizes:
    """A set of symbols. torch adds a guard here whenever traced code branches on one of them."""

    def __init__(self) -> None:
        self.environment = ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self._examples: dict[sympy.Symbol, int] = {}
        self._symbols: dict[Any, sympy.Symbol] = {}
        self._layouts: dict[Any, Layout] = {}
        self.example = cache(self._example)

    def symbol(self, role: Any, example: int) -> Size:
        """Returns one symbol for all sizes of equal role and value. 0 and 1 stay constant."""
        if example < 2:
            return example
        if (role, example) not in self._symbols:
            source = LocalSource(f"size{len(self._symbols)}")
            symbol = self.environment.create_symbol(example, source, DimDynamic.DYNAMIC)
            self._symbols[role, example], self._examples[symbol] = symbol, example
        return self._symbols[role, example]

    def _example(self, size: Size) -> int:
        """Returns the value that a size has in the call that is being recorded."""
        return size if type(size) is int else int(size.xreplace(self._examples))

    def simplest(self, size: Size) -> Size:
        """Returns a size without the symbols that guards have made equal to something else."""
        return size if type(size) is int else size_of(self.environment.replace(size))

    def symint(self, size: Size) -> Any:
        if type(size := self.simplest(size)) is int:
            return size
        return self.environment.create_symintnode(size, hint=self.example(size))

    def layout(self, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any]) -> Layout:
        """Returns the one `Layout` object that has these fields."""
        key = (dtype, tuple(map(size_of, shape)), tuple(map(size_of, strides)))
        return self._layouts.get(key) or self._layouts.setdefault(key, Layout(*key))

    def simplify_layouts(self) -> None:
        """Rewrites all layouts, so that sizes which are known to be equal also compare equal."""
        simplest = cache(self.simplest)
        for layout in self._layouts.values():
            layout.shape = tuple(map(simplest, layout.shape))
            layout.strides = tuple(map(simplest, layout.strides))

    def _guards(self) -> list[Any]:
        environment = self.environment
        guards = [guard.expr for guard in environment.guards]
        guards += [e.expr for each in environment.deferred_runtime_asserts.values() for e in each]
        guards += [sympy.Eq(*pair, evaluate=False) for pair in environment.replacements.items()]
        for symbol in self._examples:
            bounds = environment.var_to_range[symbol]
            guards.append(sympy.Ge(symbol, max(2, bounds.lower), evaluate=False))
            if isinstance(bounds.upper, sympy.Integer):
                guards.append(sympy.Le(symbol, bounds.upper, evaluate=False))
        return guards

    def compile(self, symbols: Sequence[Any], results: Sequence[Any]) -> Callable[..., Any]:
        """Returns a function of `symbols` that gives `results`, or False if a guard fails.

        A result is a size or a nested tuple of sizes. Other symbols keep their example values.
        """
        guards = " and ".join(f"({_source(guard)})" for guard in self._guards()) or "True"
        source = f"lambda {', '.join(map(str, symbols))}: {guards} and {_source(tuple(results))}"
        examples = {str(symbol): example for symbol, example in self._examples.items()}
        return eval(source, {**SYMPY_INTERP, "math": math, **examples})
