"""Makes Triton's interpreter several times faster, with the same results."""

from dataclasses import replace

import numpy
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
