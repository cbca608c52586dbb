"""Replay in real processes: without a compiler, after a fork, and under Ctrl-C."""

import os

import pytest
from checks import run_python

SCRIPT = """
import os, signal, threading, time
import torch, tsquant
from tsquant.runtime.scope import tallying

torch.set_num_threads(2)
torch.set_grad_enabled(False)
layer = torch.nn.Linear(1024, 1024)
tsquant.quantize_(layer, "int4")
model = torch.nn.Sequential(*[layer, torch.nn.Tanh()] * 200).eval()
tsquant.optimize_(model)
x = torch.randn(3, 1024)
with tallying() as tally:
    expected = model(x)
assert tally.replays == 1 and not tally.torch_ops

if not (child := os.fork()):
    signal.alarm(60)
    torch.set_num_threads(1)  # No op of torch can use OpenMP's threads after a fork.
    os._exit(not (model(x).equal(expected) and model(x[0]).shape == (1024,)))
assert os.waitpid(child, 0)[1] == 0

# This call is one native stretch of minutes, so only an early return ends it before the timeout.
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    model(torch.zeros(1, 1024).expand(100_000, -1))
except KeyboardInterrupt:
    print("interrupted", model(x).equal(expected))
"""


@pytest.mark.slow
def test_no_compiler_a_fork_and_ctrl_c():
    environment = os.environ | {"PATH": "", "CXX": "absent"}
    result = run_python("-c", SCRIPT, env=environment, timeout=120)
    assert result.stdout.split() == ["interrupted", "True"]
