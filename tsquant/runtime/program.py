"""Runs a recorded graph on the tensors of a call.

All that can be is worked out once. A call evaluates the sizes, fills in the table of numbers, and
then runs each torch call and each native stretch.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from tsquant.kernels.cpu import CpuKernel, library
from tsquant.runtime.encoding import Encoder
from tsquant.runtime.graph import Buffer, Kind, Node, Size, Value, leaves_of
from tsquant.runtime.growth import Room, Tails, leave_room, take_room
from tsquant.runtime.memory import Memory, view_of
from tsquant.runtime.planning import Stretch, plan
from tsquant.runtime.rewrites import rewrite
from tsquant.runtime.sizes import Sizes

_LINE_BYTES = 64
_ANY_CAPACITY = 1 << 30
# This takes a call's tensors and its evaluated sizes, and gives an argument or an output.
_Maker = Callable[[list[Any], Any], Any]


@dataclass
class Binding:
    """How the inputs and the symbols of a graph are found among the leaves of a call."""

    inputs: list[Buffer] = field(default_factory=list)
    counters: dict[int, Size] = field(default_factory=dict)
    # A symbol is the size of a leaf along an axis or, with no axis, the leaf itself.
    symbols: dict[Any, tuple[int, int | None]] = field(default_factory=dict)
    # A leaf that grows has its buffer, the symbol for its capacity, and the tokens that are added.
    grown: dict[int, tuple[Buffer, Size, Size]] = field(default_factory=dict)


class _Diverged(Exception):
    pass


def require_values(actual: Tensor, expected: Tensor) -> None:
    """Abandons a call in which the model would take another branch than the recorded one."""
    if not actual.equal(expected):
        raise _Diverged


class _Growth(NamedTuple):
    """Inputs that grow together."""

    leaves: list[int]
    tensors: list[int]  # Where their buffers go among the call's tensors.
    tokens: int  # Where the number of new tokens is among the evaluated sizes.
    successors: list[int]  # The outputs that end where the buffers' contents do.
    shape: int  # Where the grown shape is among the evaluated sizes.


class Program:
    """A planned graph. It keeps no state between calls, so threads can share it."""

    def __init__(
        self,
        nodes: list[Node],
        outputs: list[Any],
        binding: Binding,
        sizes: Sizes,
        kernel: CpuKernel,
    ) -> None:
        """Each of `outputs` is a `Value` or a symbolic size."""
        sizes.simplify_layouts()
        values = leaves_of(outputs, Value)
        steps = plan(nodes := rewrite(nodes, values, sizes), values, sizes)
        self.native_ops = sum(len(x.nodes) for each in steps if type(each) is list for x in each)
        self.torch_ops = Counter(_name(each.op) for each in steps if type(each) is Node)

        self._kernel = kernel
        self._sizes: dict[Any, int] = {}
        self._places: dict[Buffer, int] = {}
        self._tensors: list[Any] = []
        # A constant that is changed or returned must be a new tensor in each call.
        self._returned = {value.buffer for value in values}
        self._cloned: list[int] = []
        # torch's fake kernels are often wrong about the results that are only for a backward pass.
        self._needed = self._returned | {value.buffer for node in nodes for value in node.reads}
        self._memory, self._encoder = Memory(steps, values), Encoder(self._base_of)
        self._slots = [(self._encoder.new_entry(), self._size(x)) for x in self._memory.slot_sizes]
        self._bases: dict[Buffer, int] = {}
        self._unbound: list[tuple[int, int]] = []
        self._actions = [
            (self._action(each, place), [self._place(x) for x in self._memory.last_used[place]])
            for place, each in enumerate(steps)
        ]
        self._outputs = list(enumerate(map(self._maker, outputs)))
        self._bind(binding, outputs, sizes)
        self._table = self._encoder.table
        self._scalars = self._encoder.scalars  # The table holds only their addresses.
        del self._needed, self._memory, self._encoder, self._bases, self._places, self._returned

    def _bind(self, binding: Binding, outputs: list[Any], sizes: Sizes) -> None:
        self._symbols = list(binding.symbols.values())
        self._counters = [(leaf, self._size(size)) for leaf, size in binding.counters.items()]
        self._inputs = [
            (each.leaf, each.layout.dtype, self._size(each.layout.shape)) for each in binding.inputs
        ]
        self._used_inputs = [(x.leaf, self._places[x]) for x in binding.inputs if x in self._places]
        self._written = [each.leaf for each in binding.inputs if each.is_written]
        growths: dict[Any, _Growth] = {}
        for leaf, (buffer, capacity, tokens) in binding.grown.items():
            if buffer in self._places:
                new = _Growth([], [], self._size(tokens), [], self._size(buffer.layout.shape))
                growth = growths.setdefault(capacity, new)
                growth.leaves.append(leaf)
                growth.tensors.append(self._places[buffer])
                ends = (i for i, output in enumerate(outputs) if _ends(output, buffer, sizes))
                growth.successors.extend(list(ends)[:1])
        self._growths = list(growths.values())
        # These leaves may be `Tails`, and `run` can give `Tails` for the outputs that succeed them.
        self.whole_successors: dict[int, int] = {}
        used = {leaf for leaf, _ in self._used_inputs}
        for growth in self._growths:
            whole = [index for index in growth.successors if outputs[index].is_whole]
            if len(whole) == len(growth.leaves) and used.isdisjoint(growth.leaves):
                self.whole_successors |= zip(growth.leaves, whole, strict=True)
        deferred = set(self.whole_successors.values())
        self._undeferred = [pair for pair in self._outputs if pair[0] not in deferred]
        self._symbolic = [(i, self._size(size)) for size, i in self._encoder.symbolic.items()]
        self._evaluate = sizes.compile([*binding.symbols, *growths], list(self._sizes))

    def _size(self, size: Any) -> int:
        """Returns where a size, or a nested tuple of sizes, is among a call's evaluated sizes."""
        return self._sizes.setdefault(size, len(self._sizes))

    def _is_fixed(self, buffer: Buffer) -> bool:
        is_changed = buffer.is_written or buffer in self._returned
        return buffer.kind is Kind.WEIGHT or (buffer.kind is Kind.CONSTANT and not is_changed)

    def _place(self, buffer: Buffer) -> int:
        """Returns where a buffer is among a call's tensors."""
        if buffer not in self._places:
            self._places[buffer] = len(self._tensors)
            self._tensors.append(buffer.tensor)
            if buffer.kind is Kind.CONSTANT and not self._is_fixed(buffer):
                self._cloned.append(self._places[buffer])
        return self._places[buffer]

    def _base_of(self, buffer: Buffer) -> int:
        if buffer in self._memory.slots:
            return self._slots[self._memory.slots[buffer]][0]
        if buffer not in self._bases:
            place = self._place(buffer)
            if self._is_fixed(buffer):
                self._bases[buffer] = self._encoder.number(self._tensors[place].data_ptr())
            else:
                self._bases[buffer] = self._encoder.new_entry()
                self._unbound.append((self._bases[buffer], place))
        return self._bases[buffer]

    def _maker(self, value: Any) -> _Maker:
        if isinstance(value, sympy.Basic):
            index = self._size(value)
            return lambda tensors, sizes: sizes[index]
        if type(value) is list and leaves_of(value, Value | sympy.Basic):
            makers = list(map(self._maker, value))
            return lambda tensors, sizes: [make(tensors, sizes) for make in makers]
        if type(value) is not Value:
            return lambda tensors, sizes: value
        place, dtype = self._place(value.buffer), value.layout.dtype
        if value.is_whole and value.buffer.kind in (Kind.TEMPORARY, Kind.INPUT):
            return lambda tensors, sizes: tensors[place]
        geometry = value.layout.shape, value.layout.strides, value.offset
        if self._is_fixed(value.buffer) and not leaves_of(geometry, sympy.Basic):
            view = view_of(self._tensors[place], dtype, *geometry)
            return lambda tensors, sizes: view
        index = self._size(geometry)
        return lambda tensors, sizes: view_of(tensors[place], dtype, *sizes[index])

    def _result(self, buffer: Buffer) -> tuple[int, torch.dtype, int]:
        layout = buffer.layout
        return self._place(buffer), layout.dtype, self._size((layout.shape, layout.strides))

    def _action(self, each: Node | Stretch, place: int) -> Callable[..., None]:
        if isinstance(each, Node):
            return self._torch_call(each)
        made = list(map(self._result, self._memory.first_used[place]))
        begin, end = self._encoder.add(each)
        unbound, self._unbound = self._unbound, []
        replay, words = self._kernel.replay, self._encoder.words

        def run_stretch(tensors: list[Any], sizes: Any, table: Any) -> None:
            for index, dtype, geometry in made:
                tensors[index] = torch.empty_strided(*sizes[geometry], dtype=dtype, device="cpu")
            for entry, index in unbound:
                table[entry] = tensors[index].data_ptr()
            replay(words, begin, end, table)

        return run_stretch

    def _torch_call(self, node: Node) -> Callable[..., None]:
        op, args = node.op, list(map(self._maker, node.args))
        kwargs = {name: self._maker(value) for name, value in node.kwargs.items()}
        buffers = enumerate(value and value.buffer for value in node.results)
        results = [(i, *self._result(x)) for i, x in buffers if x and x in self._needed]

        def run_op(tensors: list[Any], sizes: Any, table: Any) -> None:
            keywords = {name: make(tensors, sizes) for name, make in kwargs.items()}
            made = op(*[make(tensors, sizes) for make in args], **keywords)
            made = [made] if type(made) is Tensor else leaves_of(made, object)
            for position, index, dtype, geometry in results:
                tensor = made[position]
                if (tensor.shape, tensor.stride()) != sizes[geometry] or tensor.dtype is not dtype:
                    tensor = _conform(op, tensor, dtype, *sizes[geometry])
                tensors[index] = tensor

        return run_op

    def run(self, leaves: Sequence[Any], defers: bool = False) -> list[Any] | None:
        """Returns the outputs. If a guard fails, it returns None and has changed nothing.

        With `defers`, the outputs in `whole_successors` are `Tails`.
        """
        try:
            symbols = [leaves[i] if x is None else leaves[i].shape[x] for i, x in self._symbols]
            sizes = self._evaluate(*symbols, *[_ANY_CAPACITY] * len(self._growths))
        except (IndexError, ZeroDivisionError):  # An input has fewer axes, or is empty.
            return None
        if sizes is False or any(leaves[leaf] != sizes[size] for leaf, size in self._counters):
            return None
        for leaf, dtype, shape in self._inputs:
            tensor = leaves[leaf]
            if tensor.dtype is not dtype or tensor.shape != sizes[shape] or not tensor.is_cpu:
                return None
        tensors = self._tensors.copy()
        for leaf, place in self._used_inputs:
            tensor = leaves[leaf]
            if tensor.layout is not torch.strided:
                return None
            tensors[place] = tensor.resolve_conj().resolve_neg().contiguous()
            # A copy would not pass on a write to this input, nor see one to its memory.
            if tensors[place] is not tensor and any(
                tensor.untyped_storage() is leaves[i].untyped_storage() for i in self._written
            ):
                return None

        taken = [take_room([leaves[i] for i in x.leaves], sizes[x.tokens]) for x in self._growths]
        for growth, (buffers, _) in zip(self._growths, taken, strict=True):
            for place, buffer in zip(growth.tensors, buffers, strict=True):
                tensors[place] = buffer
        if taken:
            sizes = self._evaluate(*symbols, *[room.capacity for _, room in taken])
        try:
            self._execute(tensors, sizes)
        except _Diverged:
            for growth, (buffers, room) in zip(self._growths, taken, strict=True):
                if buffers[0] is leaves[growth.leaves[0]]:
                    leave_room(buffers, room)
            return None

        outputs: list[Any] = [None] * len(self._outputs)
        for index, make in self._undeferred if defers else self._outputs:
            outputs[index] = make(tensors, sizes)
        for growth, (buffers, room) in zip(self._growths, taken, strict=True):
            left = Room(room.capacity, room.spare - sizes[growth.tokens])
            if defers and growth.leaves[0] in self.whole_successors:
                tails = Tails(buffers, left, sizes[growth.shape])
                for index in growth.successors:
                    outputs[index] = tails
            elif len(growth.successors) == len(growth.leaves):
                leave_room([outputs[index] for index in growth.successors], left)
        return outputs

    def _execute(self, tensors: list[Any], sizes: Any) -> None:
        if sizes is False:
            raise _Diverged
        table = self._table[:]
        for entry, size in self._symbolic:
            table[entry] = sizes[size]
        spans = [-(-sizes[size] // _LINE_BYTES) * _LINE_BYTES for _, size in self._slots]
        arena = torch.empty(sum(spans), dtype=torch.uint8, device="cpu")
        library.prefer_huge_pages(arena)
        address = arena.data_ptr()
        for (entry, _), span in zip(self._slots, spans, strict=True):
            table[entry] = address
            address += span
        for place in self._cloned:
            tensors[place] = tensors[place].clone()
        for action, finished in self._actions:
            action(tensors, sizes, table)
            for place in finished:
                tensors[place] = None


def _name(op: Any) -> str:
    return "a guard on values" if op is require_values else str(op.overloadpacket)


def _ends(output: Any, buffer: Buffer, sizes: Sizes) -> bool:
    """Returns whether an output is the last tokens of a grown buffer, or all of them."""
    if type(output) is not Value or output.buffer is not buffer:
        return False
    own, whole = output.layout, buffer.layout
    if own.strides != whole.strides or any(own.shape[i] != whole.shape[i] for i in (0, 1, 3)):
        return False
    skipped = (whole.shape[2] - own.shape[2]) * whole.shape[3] * whole.dtype.itemsize
    return sympy.expand(sizes.simplest(output.offset) - skipped) == 0


def _conform(op: Any, tensor: Tensor, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
    """Gives a result the strides that its op's fake kernel has promised."""
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise RuntimeError(
            f"{op} gave {tensor.dtype} of shape {tuple(tensor.shape)}, but its fake kernel, on "
            f"which optimize_ relies, gave {dtype} of shape {shape}"
        )
    if all(n == 1 or a == b for n, a, b in zip(shape, tensor.stride(), strides, strict=True)):
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)
