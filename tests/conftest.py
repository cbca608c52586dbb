import os

import pytest
import torch
from hypothesis import settings

from tsquant import errors
from tsquant.kernels import FORCING_VARIABLE, KERNELS
from tsquant.kernels.cpu import take_last_product

pytest.register_assert_rewrite("checks")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    errors._already_warned.clear()
    take_last_product()


@pytest.fixture(params=list(KERNELS))
def kernel(request, monkeypatch):
    """Forces each kernel that this machine runs, in turn."""
    monkeypatch.setenv(FORCING_VARIABLE, request.param)
    return request.param


def pytest_configure():
    # Workers share the cores, and a spinning thread of one would starve the others.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
