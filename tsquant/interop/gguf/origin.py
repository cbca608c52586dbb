"""Remembers what a model's parameters do not tell about its GGUF file, to write it alike again.

The record is the config's `gguf_origin`, so it survives `save_pretrained`. It never changes a
value: the writer follows it only where that is exact.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from tsquant.interop.gguf.blocks import FLOAT_TYPES


@dataclass(frozen=True)
class Origin:
    # The type of each float matrix, which the model holds in its own dtype.
    float_types: dict[str, str] = field(default_factory=dict)
    # The tensors that stack several others.
    stacks: list[str] = field(default_factory=list)
    # The tensors of RoPE's divisors, whose last bits depend on who computed them.
    rope: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Any) -> "Origin":
        try:
            return cls(**getattr(config, "gguf_origin", {}))
        except TypeError as error:
            raise ValueError(f"the config's gguf_origin is damaged; delete it ({error})") from None

    def note_in(self, config: Any) -> None:
        config.gguf_origin = {key: value for key, value in asdict(self).items() if value}

    def exact_dtype(self, name: str, values: Tensor) -> torch.dtype | None:
        """Returns the dtype that the tensor `name` had, if that can hold `values`."""
        dtype = FLOAT_TYPES.get(self.float_types.get(name, ""))
        return dtype if dtype and values.to(dtype).to(values.dtype).equal(values) else None

    def rope_tensors(self, computed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the file's own tensors in place of those that agree with them."""
        tensors = dict(computed)
        for name in computed.keys() & self.rope.keys():
            own = computed[name].new_tensor(self.rope[name])
            if own.shape == computed[name].shape and own.allclose(computed[name], rtol=1e-5):
                tensors[name] = own
        return tensors
