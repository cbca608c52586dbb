import sys

import pytest
from devices import KERNEL_NAMES

from tsquant.kernels import FORCING_VARIABLE

# Triton is made for Linux only. There, its absence is a failure.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def on_triton(monkeypatch):
    if "triton" not in KERNEL_NAMES:
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    monkeypatch.setenv(FORCING_VARIABLE, "triton")
