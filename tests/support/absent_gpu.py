"""A driver under which Triton compiles for a GPU as it would there, and launches nothing."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tsquant.formats import component_specs
from tsquant.kernels import Packed
from tsquant.kernels.triton import layout, plans
from tsquant.kernels.triton.support import Gpu

# What a program may take: on the smallest GPUs from Ampere on, and on Hopper.
SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
_INSTRUCTION = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([A-Z][\w.]*)([^;]*);"


class Launch(NamedTuple):
    name: str
    cubin: bytes
    grid: tuple
    stream: int
    arguments: tuple

    def _dump(self, flag):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def instructions(self):
        return [name for _, name, _ in re.findall(_INSTRUCTION, self._dump("-sass"))]

    def main_loop(self):
        """Returns the instructions of the longest loop."""
        lines = re.findall(_INSTRUCTION, self._dump("-sass"))
        places = [int(address, 16) for address, _, _ in lines]
        loops = [
            lines[places.index(int(operands.split()[-1], 16)) : index + 1]
            for index, (_, name, operands) in enumerate(lines)
            if name == "BRA"
        ]
        return [name for _, name, _ in max(loops, key=len)]

    def usage(self):
        """Registers, and bytes of stack, which is where spills go."""
        return {k: int(v) for k, v in re.findall(r"(REG|STACK):(\d+)", self._dump("-res-usage"))}


@cache  # A compiled kernel keeps the launcher of the driver that it first met.
class Driver:
    def __init__(self, capability):
        self.capability, self.stream, self.launches = capability, 0, []
        self.utils = SimpleNamespace(
            load_binary=lambda name, cubin, *_: (name, (name, cubin), 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES[capability]},
            unload_module=lambda _: None,
        )

    def get_current_device(self):
        return self.capability  # Triton keeps its kernels by device.

    def get_current_stream(self, device):
        return self.stream

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        def run(x, y, z, stream, function, packed, about, on_enter, on_exit, *arguments):
            if self.launches is not None:
                self.launches.append(Launch(*function, (x, y, z), stream, arguments))

        return run


@contextmanager
def absent_gpu(capability, records=True):
    with (
        mock.patch.object(driver, "_active", Driver(capability)) as active,
        mock.patch.object(plans, "gpu_of", return_value=Gpu(capability, 132)),
    ):
        active.stream, active.launches = 0, [] if records else None
        for each in (plans._plan_decoding, plans._plan_product, plans._plan_gradient):
            each.cache_clear()
        yield active


def empty_weight(format, *shape):
    """Without memory, so that it may have any size."""
    specs = component_specs(format, shape)
    parts = {
        n: torch.empty(spec.shape, dtype=spec.dtype, device="meta") for n, spec in specs.items()
    }
    return Packed(layout.pack(parts, format, shape[-1]), format, *shape[-2:])
