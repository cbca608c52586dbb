"""Records the ops of a module's own `forward`, and replays them natively.

A call passes through these files, in this order:

replayer    stands in front of a module, and picks the program for each call.
snapshot    notices any change to the module's `dependencies`: its weights, settings and code.
arguments   splits the call into tensors and structure.
capture     records a call of a new kind, on a `twin` of the module.
recording   runs `forward` on placeholders, and gives a `graph` of ATen ops with symbolic `sizes`.
tracing     expands one torch function into those ops.
planning    orders the ops, after some `rewrites`, into native stretches and torch calls.
epilogues   folds the ops that follow a convolution into it, and `channels_last` lays them out.
loops       fuses the `elementwise` ops.
encoding    writes the native steps as kernels/cpu/native/replay.h reads them.
program     runs the plan, in the `memory` that it needs, and with `growth` for a KV cache.
effects     builds the result, and updates the objects among the arguments.

`chain` is a shortcut through these for the steps of a token loop. Only `scope` may be imported at
start-up, because the others rely on private names of torch.
"""
