"""Makes Triton's interpreter several times faster, and gives it arithmetic in bfloat16."""

from dataclasses import replace

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # It would compute each integer result again in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It would replace Triton's builtins again for each function that a kernel calls.
    nested_call = interpreter.InterpretedFunction.__call__

    def call(self, *arguments, **options):
        if self.fn.__module__.startswith("tsquant"):
            return self.rewrite()(*arguments, **options)
        return nested_call(self, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call
    numpy.seterr(all="ignore")  # A GPU overflows in silence too.


def _widened(value):
    if not isinstance(value, interpreter.TensorHandle) or value.dtype.scalar != tl.bfloat16:
        return value
    bits = value.data.astype(numpy.uint32) << 16
    return interpreter.TensorHandle(bits.view(numpy.float32), tl.float32)


def _narrowed(floats):
    bits = torch.tensor(floats, dtype=torch.float32).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)


def add_bfloat16():
    """The interpreter keeps a bfloat16 as a uint16, and would compute with that integer."""
    builder = interpreter.interpreter_builder
    cast, dot = builder.cast_impl, builder.create_dot

    def in_float32(operation):
        def compute(first, *others):
            result = operation(_widened(first), *map(_widened, others))
            return _narrowed(result.data) if first.dtype.scalar == tl.bfloat16 else result

        return compute

    def convert(value, dtype):
        value = _widened(value)
        return _narrowed(value.data) if dtype.scalar == tl.bfloat16 else cast(value, dtype)

    builder.cast_impl, builder.get_bf16 = convert, lambda value: _narrowed([value])
    builder.create_dot = lambda *operands: dot(*map(_widened, operands))
    builder.create_fmul, builder.create_fma = map(
        in_float32, (builder.create_fmul, builder.create_fma)
    )
