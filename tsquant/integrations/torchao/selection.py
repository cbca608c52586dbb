"""Selects the same weights as torchao would for a config and a `filter_fn`."""

import glob
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from tsquant.errors import naming
from tsquant.integrations.torchao.configs import choice_of
from tsquant.model.options import Options
from tsquant.model.selection import Filter
from tsquant.weights import Place, find_weights

_DEFAULT = "_default"


class Selection(NamedTuple):
    options: Options
    filter_fn: Filter

    def fate_of(self, place: Place) -> str:
        """Returns a key that is equal for places that are quantized in the same way."""
        name = glob.escape(place.name)
        choices = [choice for pattern, choice in self.options.overrides if pattern == name]
        return repr(choices or bool(self.filter_fn(place.module, place.module_name)))


def is_linear(module: nn.Module, name: str = "") -> bool:
    return isinstance(module, nn.Linear) and not isinstance(module, NonDynamicallyQuantizableLinear)


def _keys_for(place: Place, keys: Mapping[str, Any]) -> list[str]:
    """Lists the config's matching keys by priority. A module's name selects only its `weight`."""
    names = [place.name, place.module_name] if place.leaf == "weight" else [place.name]
    patterns = [key for key in keys if key.startswith("re:")]
    found = [name for name in names if name in keys]
    found += [key for name in names for key in patterns if re.fullmatch(key[3:], name)]
    has_default = _DEFAULT in keys and place.leaf == "weight" and is_linear(place.module)
    return [*found, _DEFAULT] if has_default else found


def _by_names(model: nn.Module, configs: Mapping[str, Any]) -> Selection:
    choices = {}
    for key, config in configs.items():
        with naming(f"{key!r}: {type(config).__name__}"):
            choices[key] = None if config is None else choice_of(config)
    overrides, unused = {}, configs.keys() - {_DEFAULT}
    for weight in find_weights(model):
        for place in weight.places:
            keys = _keys_for(place, configs)
            unused -= set(keys)
            if keys and weight.value.ndim > 1 and (choice := choices[keys[0]]):
                overrides[glob.escape(place.name)] = choice
    if idle := sorted(key for key in unused if configs[key] is not None):
        raise ValueError(f"{idle[0]!r} matches no weight, and no module that has one")
    return Selection(Options.parse(overrides=overrides), lambda module, name: False)


def translate(model: nn.Module, config: Any, filter_fn: Filter | None) -> Selection:
    """Returns the options and the filter that do what a torchao config asks for."""
    with naming(f"torchao's {type(config).__name__}"):
        if not hasattr(config, "fqn_to_config"):
            choice = choice_of(config)
            return Selection(Options.parse(**choice, embeddings=choice), filter_fn or is_linear)
        if filter_fn is not None:
            raise ValueError("it selects by itself, and takes no filter_fn")
        return _by_names(model, config.fqn_to_config)
