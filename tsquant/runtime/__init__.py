"""Records the ops of a module's own `forward`, and replays them natively.

A call passes through these files, in this order:

replayer    stands in front of a module, and picks the program for each call.
snapshot    notices any change to the module's weights, settings or code.
arguments   splits a call into tensors and structure, and applies the call's effects on a KV cache.
recording   runs `forward` on placeholders, and gives a `graph` of ATen ops with symbolic `sizes`.
tracing     expands one torch function into those ops.
planning    turns the graph into native `steps` and `loops`, with torch calls between them.
encoding    writes the native steps as kernels/cpu/native/replay.h reads them.
program     lays out memory, and runs the plan.

Only `scope` may be imported at start-up, because the others rely on private names of torch.
"""
