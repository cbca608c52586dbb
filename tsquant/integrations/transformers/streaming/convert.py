"""Converts a checkpoint that another library has quantized."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn

from tsquant.checkpoint import Manifest
from tsquant.errors import naming
from tsquant.formats import FORMATS, Activations, Format, StoredWeight
from tsquant.formats.validation import check_weight
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.streaming.quantize import by_name, pass_floats
from tsquant.integrations.transformers.streaming.reader import Source, open_source
from tsquant.integrations.transformers.streaming.rearrange import rearrange
from tsquant.integrations.transformers.streaming.routes import Route, Routes, renamer
from tsquant.integrations.transformers.streaming.writer import Result
from tsquant.interop import Layer, Place, find_layers
from tsquant.model.options import Choice, Options
from tsquant.model.report import Report
from tsquant.model.selection import WeightPlan, select
from tsquant.tensor import QuantizedTensor
from tsquant.weights import role_of


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _check_unused(source: Source, routes: Routes, layers: Collection[str]) -> None:
    """A stray tensor in a module of the model may change what that module computes."""
    modules = {name for name, _ in source.model.named_modules(remove_duplicate=False)}
    quantized, foreign = set(map(_owner, layers)), []
    for key in source.unexpected(routes.unused):
        if key.endswith(".masked_bias"):
            continue  # A constant that Transformers used to save.
        if key in layers or (
            _owner(routes.names[key]) not in modules and _owner(key) not in quantized
        ):
            foreign.append(key)
        # GPTQ's tools give every layer a bias, of zeros where the model has none.
        elif not key.endswith(".bias") or source.tensors.read(key).any():
            raise ValueError(
                f"{source.name} holds {key}, which {type(source.model).__name__} has no place for; "
                "leaving it out could change the outputs"
            )
    source.warn_of_unused(foreign)


def _read(source: Source, key: str, layer: Layer, route: Route) -> StoredWeight:
    # Experts are linear layers in a checkpoint, and bare parameters in the model.
    module = source.model.get_submodule(_owner(route.name))
    kind = nn.Linear if route.converter else type(module)
    place = Place((_owner(key), _owner(route.name)), [each.__name__ for each in kind.__mro__])
    with naming(key):
        parts = {part: source.tensors.read(stored) for part, stored in layer.keys.items()}
        weight = layer.convert(parts, place)
        check_weight(weight)
    return weight


class _Converter:
    def __init__(
        self, source: Source, layers: Mapping[str, Layer], activations: Activations
    ) -> None:
        self._source, self._layers, self._activations = source, layers, activations
        matrices = [weight for weight in source.weights() if weight.value.ndim == 2]
        self._transposed = {p.name for w in matrices if role_of(w).transposed for p in w.places}

    def _converted(
        self, route: Route, beside: Collection[Format]
    ) -> Iterator[tuple[str, StoredWeight]]:
        weights = {key: _read(self._source, key, self._layers[key], route) for key in route.keys}
        if route.converter:
            yield from rearrange(self._source.model, route, weights, beside)
        else:
            key, weight = weights.popitem()
            turns = route.name in self._transposed and not self._layers[key].has_model_shape
            yield route.name, weight.with_transposed(turns)

    def _weights(
        self, route: Route, beside: Collection[Format] = ()
    ) -> Iterator[tuple[str, QuantizedTensor]]:
        for name, stored in self._converted(route, beside):
            self._source.require_shape(name, stored.shape, route.slices)
            if self._activations != "auto":
                stored = stored._replace(
                    format=replace(stored.format, activations=self._activations)
                )
            weight = QuantizedTensor._from_stored(stored, self._source.state[name].dtype)
            stored.components.clear()
            yield name, weight

    def pass_quantized(self, route: Route, result: Result) -> None:
        if floats := [key for key in route.keys if key not in self._layers]:
            raise ValueError(
                f"{route.name} is one tensor in the model, but {floats[0]} is float "
                "and its other parts are quantized"
            )
        if experts := route.by_expert(self._source):
            result.add_experts(
                route.name, lambda unlike: (next(self._weights(e, unlike))[1] for e in experts)
            )
            return
        for name, weight in self._weights(route):
            result.add(name, weight)


def _plan_embeddings(source: Source, options: Options) -> list[WeightPlan]:
    weights = source.weights()
    for weight in weights:
        weight.note_reason("float in the source" if weight.value.ndim > 1 else None)
    if options.embeddings is None:
        return []
    decisions = select(source.model, weights, options)
    return [decision for decision in decisions if role_of(decision.weight).is_embedding]


def _describe(manifest: Manifest, embeddings: Choice | None) -> TsQuantConfig:
    """The options that come nearest. A load goes by the manifest alone."""
    ((format, _),) = Counter(r.format for r in manifest.quantized.values()).most_common(1)
    if format.name not in FORMATS:
        return TsQuantConfig(embeddings=embeddings)
    return TsQuantConfig(
        format.name,
        group_size=format.group_size,
        zero_point=format.zero_point if FORMATS[format.name].element == "int" else None,
        activations=format.activations,
        embeddings=embeddings,
    )


def convert_checkpoint(
    name: str, dtype: str, embeddings: Choice | None, activations: Activations, folder: Path
) -> Report:
    """`embeddings` is for those that the source has as floats.

    Under `activations="auto"`, each layer rounds its inputs as the source says.
    """
    options = Options.parse(embeddings=embeddings, activations=activations)
    with open_source(name, dtype) as source:
        with naming(name):
            layers, dropped = find_layers(source.tensors, source.quantization, renamer(source))
        taken = {*dropped, *(key for layer in layers.values() for key in layer.keys.values())}
        routes = Routes(source, {*source.tensors} - taken | layers.keys())
        _check_unused(source, routes, layers)
        decisions = by_name(_plan_embeddings(source, options))
        converter, result = _Converter(source, layers, activations), Result(source, folder)
        for route in routes.follow("Converting"):
            if any(key in layers for key in route.keys):
                converter.pass_quantized(route, result)
            else:
                pass_floats(source, route, decisions, result)
        if not result.manifest.quantized:
            raise ValueError(f"none of the quantized weights in {name} belongs to its model")
        return result.finish(_describe(result.manifest, embeddings))
