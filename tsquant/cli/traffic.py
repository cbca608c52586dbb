"""How many bytes of weights a call reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tsquant.kernels.cpu import ops
from tsquant.tensor import QuantizedTensor

_aten = torch.ops.aten
# Where each op takes its weight. A lookup reads next to nothing.
_WEIGHT_AT = {ops.linear: 1, _aten.mm.default: 1, _aten.addmm.default: 2}


class _Counting(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if QuantizedTensor in types:
            return NotImplemented  # Its kernel's ops come by next.
        if func in _WEIGHT_AT:
            self.nbytes += args[_WEIGHT_AT[func]].nbytes
        elif func is ops.grouped_linear:
            self.nbytes += args[1][0].nbytes * _count_busy(args[2])
        return func(*args, **kwargs or {})


def _count_busy(ends: Tensor) -> int:
    return int(ends.diff(prepend=ends.new_zeros(1)).count_nonzero())


@torch.no_grad()
def weight_bytes_read(call: Callable[[], object]) -> int:
    with _Counting() as counting:
        call()
    return counting.nbytes
