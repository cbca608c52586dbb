import os

import pytest
import torch
from devices import DEVICE, KERNEL_NAMES
from hypothesis import settings
from torch._inductor.runtime.cache_dir_utils import cache_dir

from tsquant import errors
from tsquant.kernels import FORCING_VARIABLE, cpu
from tsquant.kernels.cpu import take_last_attention, take_last_product
from tsquant.kernels.triton import take_last_path
from tsquant.kernels.triton.support import IS_INTERPRETED

pytest.register_assert_rewrite("checks", "shards")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    errors._already_warned.clear()
    take_last_product()
    take_last_attention()
    take_last_path()


@pytest.fixture(params=KERNEL_NAMES)
def kernel(request, monkeypatch):
    """Forces each kernel that this machine runs, in turn."""
    if request.param == "triton" and IS_INTERPRETED:
        # These tests compare for themselves, and the first-use check would double their time.
        monkeypatch.setattr("tsquant.kernels.triton.self_check.is_sound", lambda *about: True)
    monkeypatch.setenv(FORCING_VARIABLE, request.param)
    return request.param


@pytest.fixture(params=[kernel.name for kernel in cpu.KERNELS])
def backend(request, monkeypatch):
    """Forces each native CPU kernel in turn, and returns the name of its instruction set."""
    monkeypatch.setenv(FORCING_VARIABLE, request.param)
    return request.param.removeprefix("cpu-")


def pytest_configure():
    # Workers share the cores, and a spinning thread of one would starve the others.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ["OMP_WAIT_POLICY"] = "passive"  # For the processes that tests start.
    else:
        # Inductor would reuse loops made for another CPU's vector width, which give garbage.
        capability = torch.backends.cpu.get_cpu_capability().replace(" ", "-")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache_dir(), capability)
    if DEVICE.type != "cpu":
        torch.set_default_device(DEVICE)
    if IS_INTERPRETED:
        import interpreter

        interpreter.speed_up()
        interpreter.add_bfloat16()
