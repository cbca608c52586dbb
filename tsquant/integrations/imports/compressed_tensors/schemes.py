"""What the config of a compressed-tensors checkpoint says about each layer."""

import re

from tsquant.errors import warn
from tsquant.formats import Activations
from tsquant.integrations.imports.layers import Place, Settings

_FUSED_LOCATIONS = ("weight_input", "weight_output")
_MODES: dict[object, Activations] = {"int": "int8", "float": "fp8"}


def _schemes(settings: Settings) -> list[Settings]:
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
        raise ValueError("its config_groups must spell out each scheme")
    return list(groups.values())


def _matches(target: str, name: str) -> bool:
    if not target.startswith("re:"):
        return target == name
    try:
        return bool(re.match(target.removeprefix("re:"), name))
    except re.error as error:
        raise ValueError(f"the target {target!r} is not a valid pattern: {error}") from None


def scheme_of(settings: Settings, place: Place) -> Settings:
    """As in the library: an exact name wins, then a pattern, then a class."""
    schemes = [scheme for scheme in _schemes(settings) if isinstance(scheme.get("weights"), dict)]
    if len(schemes) == 1:
        return schemes[0]
    by_target = {target: scheme for scheme in schemes for target in scheme.get("targets") or ()}
    targets = sorted(by_target, key=lambda target: ("re:" in target, target))
    named = [t for t in targets if any(_matches(t, name) for name in place.names)]
    for target in named or [t for t in targets if t in place.classes]:
        return by_target[target]
    raise ValueError("it is quantized, but none of the config_groups targets it")


def activations(scheme: Settings) -> Activations:
    """Only rounding each token to 8 bits has an equivalent."""
    inputs = scheme.get("input_activations") or {}
    how = (inputs.get("strategy"), inputs.get("dynamic"), inputs.get("num_bits"))
    if how == ("token", True, 8) and inputs.get("symmetric", True):
        return _MODES.get(inputs.get("type"), "auto")
    return "auto"


def rounds_at_run_time(settings: Settings) -> bool:
    return bool(settings.get("kv_cache_scheme")) or any(
        scheme.get("input_activations") or scheme.get("output_activations")
        for scheme in _schemes(settings)
    )


def check(settings: Settings) -> None:
    """Refuses what would change the outputs, and warns of rounding that the result leaves out."""
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise ValueError(f"its weights are stored as {sparsity!r}, and only dense ones convert")
    for name, group in (
        (settings.get("transform_config") or {}).get("config_groups") or {}
    ).items():
        if any(use.get("location") not in _FUSED_LOCATIONS for use in group.get("apply", ())):
            raise ValueError(f"its transform {name!r} runs with the model, which tsquant cannot do")
    unmatched = ["the key-value cache"] * bool(settings.get("kv_cache_scheme"))
    for scheme in _schemes(settings):
        is_kept = scheme.get("weights") and activations(scheme) != "auto"
        unmatched += ["inputs"] * bool(scheme.get("input_activations") and not is_kept)
        unmatched += ["outputs"] * bool(scheme.get("output_activations"))
    if unmatched:
        warn(
            f"the source rounds {' and '.join(sorted(set(unmatched)))} in a way that tsquant does "
            "not. The weights convert exactly, and the result runs without that rounding."
        )
