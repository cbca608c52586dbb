"""What every reader takes and returns. A layer's "parts" are its tensors, such as `qweight`."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.errors import warn
from tsquant.formats import StoredWeight

Settings = Mapping[str, Any]
Parts = dict[str, Tensor]
Converter = Callable[[Settings, Parts, "ModuleInfo"], StoredWeight | Tensor]


class ModuleInfo(NamedTuple):
    """The names and classes of a layer's module, by which a config gives it its own settings."""

    names: Sequence[str]  # The module's names in the checkpoint and in the model.
    classes: Sequence[str]
    # Set for a stack of experts whose float tensor the checkpoint would hold as `experts, in, out`.
    is_stored_transposed: bool = False

    def matches(self, pattern: str) -> bool:
        """Tells whether a regular expression from the config matches the start of a name."""
        try:
            return any(re.match(pattern, name) for name in self.names)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a valid pattern: {error}") from None


class Layer(NamedTuple):
    """A quantized layer that has not been read yet, with the function that converts its parts."""

    keys: dict[str, str]  # The checkpoint's key for each part.
    # This returns floats only for a layer that no format holds exactly.
    convert: Callable[[Parts, ModuleInfo], StoredWeight | Tensor]
    # Most libraries turn a Conv1D into a linear layer, and so store its transpose.
    has_model_shape: bool = False


class Found(NamedTuple):
    layers: dict[str, Layer]  # Indexed by the key that the layer's float weight would have.
    dropped: Collection[str] = ()  # Keys that the conversion leaves out on purpose.


class ForeignModel(NamedTuple):
    """A checkpoint that another library has quantized."""

    tensors: LazyTensors
    settings: Settings  # The `quantization_config` in config.json.
    model_name: Callable[[str], str]  # Renames a key as Transformers does when it loads.

    def claim_layers(
        self, markers: Sequence[str], others: Sequence[str], convert: Converter
    ) -> dict[str, Layer]:
        """Makes a layer of each module with a part in `markers`, adding its parts in `others`."""
        tensors, ends = self.tensors, [f".{marker}" for marker in markers]
        modules = [key.removesuffix(end) for key in tensors for end in ends if key.endswith(end)]
        layers = {}
        for module in modules:
            keys = {part: f"{module}.{part}" for part in (*markers, *others)}
            present = {part: key for part, key in keys.items() if key in tensors}
            if f"{module}.weight" in tensors and "weight" not in present:
                raise ValueError(f"{module} is stored both quantized and as a plain weight")
            layers[f"{module}.weight"] = Layer(present, partial(convert, self.settings))
        return layers


def take(
    parts: Parts,
    name: str,
    shape: Sequence[int | None] | None = None,
    dtypes: Sequence[torch.dtype] = (),
) -> Tensor:
    """Returns a part after checking its shape and dtype. None in `shape` allows any size."""
    if name not in parts:
        raise ValueError(f"its {name} is missing")
    tensor = parts[name]
    if dtypes and tensor.dtype not in dtypes:
        raise ValueError(f"its {name} is {tensor.dtype}, and not {' or '.join(map(str, dtypes))}")
    if shape is not None and not (
        tensor.ndim == len(shape)
        and all(n > 0 and want in (None, n) for n, want in zip(tensor.shape, shape, strict=True))
    ):
        wanted = ", ".join("any" if side is None else str(side) for side in shape)
        raise ValueError(f"its {name} has shape {tuple(tensor.shape)}, and not ({wanted})")
    return tensor


def warn_of_dropped_rounding(roundings: Collection[str]) -> None:
    """Warns that the source rounds these things at run time, and the converted model does not."""
    if roundings:
        warn(
            f"the source rounds {' and '.join(sorted(roundings))} in a way that tsquant does "
            "not. The weights convert exactly, and the result runs without that rounding."
        )


def section(settings: Settings, name: str) -> Settings:
    """Returns an object within the settings, which is empty if they lack it."""
    value = settings.get(name) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{name}={value!r:.80} is not valid; it must be a JSON object")
    return value


def positive(settings: Settings, name: str) -> int:
    value = settings.get(name)
    if type(value) is not int or value < 1:
        raise ValueError(f"{name}={value!r} is not valid; it must be a positive whole number")
    return value
