"""Converts a checkpoint that another library has quantized."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn

from tsquant.errors import naming
from tsquant.formats import Activations, Format, StoredWeight
from tsquant.formats.validation import check_weight
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.streaming.quantize import by_name, pass_floats
from tsquant.integrations.transformers.streaming.reader import Reader, open_reader
from tsquant.integrations.transformers.streaming.rearrange import rearrange
from tsquant.integrations.transformers.streaming.routes import Route, Routes, renamer
from tsquant.integrations.transformers.streaming.writer import Writer
from tsquant.interop import Layer, Place, find_layers
from tsquant.model.options import Choice, Options
from tsquant.model.report import Report
from tsquant.model.selection import WeightPlan, select
from tsquant.tensor import QuantizedTensor
from tsquant.weights import role_of


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _check_unused(reader: Reader, routes: Routes, layers: Collection[str]) -> None:
    """A stray tensor in a module of the model may change what that module computes."""
    modules = {name for name, _ in reader.model.named_modules(remove_duplicate=False)}
    quantized, foreign = set(map(_owner, layers)), []
    for key in reader.unexpected(routes.unused):
        if key.endswith(".masked_bias"):
            continue  # A constant that Transformers used to save.
        if key in layers or (
            _owner(routes.names[key]) not in modules and _owner(key) not in quantized
        ):
            foreign.append(key)
        # GPTQ's tools give every layer a bias, of zeros where the model has none.
        elif not key.endswith(".bias") or reader.tensors.read(key).any():
            raise ValueError(
                f"{reader.name} holds {key}, which {type(reader.model).__name__} has no place for; "
                "leaving it out could change the outputs"
            )
    reader.warn_of_unused(foreign)


def _read(reader: Reader, key: str, layer: Layer, route: Route) -> StoredWeight:
    # Experts are linear layers in a checkpoint, and bare parameters in the model.
    module = reader.model.get_submodule(_owner(route.name))
    kind = nn.Linear if route.converter else type(module)
    place = Place((_owner(key), _owner(route.name)), [each.__name__ for each in kind.__mro__])
    with naming(key):
        parts = {part: reader.tensors.read(stored) for part, stored in layer.keys.items()}
        weight = layer.convert(parts, place)
        check_weight(weight)
    return weight


class _Converter:
    def __init__(
        self, reader: Reader, layers: Mapping[str, Layer], activations: Activations
    ) -> None:
        self._reader, self._layers, self._activations = reader, layers, activations
        matrices = [weight for weight in reader.weights() if weight.value.ndim == 2]
        self._transposed = {p.name for w in matrices if role_of(w).transposed for p in w.places}

    def _converted(
        self, route: Route, beside: Collection[Format]
    ) -> Iterator[tuple[str, StoredWeight]]:
        weights = {key: _read(self._reader, key, self._layers[key], route) for key in route.keys}
        if route.converter:
            yield from rearrange(self._reader.model, route, weights, beside)
        else:
            key, weight = weights.popitem()
            turns = route.name in self._transposed and not self._layers[key].has_model_shape
            yield route.name, weight.with_transposed(turns)

    def _weights(
        self, route: Route, beside: Collection[Format] = ()
    ) -> Iterator[tuple[str, QuantizedTensor]]:
        for name, stored in self._converted(route, beside):
            self._reader.require_shape(name, stored.shape, route.slices)
            if self._activations != "auto":
                stored = stored._replace(
                    format=replace(stored.format, activations=self._activations)
                )
            weight = QuantizedTensor._from_stored(stored, self._reader.state[name].dtype)
            stored.components.clear()
            yield name, weight

    def pass_quantized(self, route: Route, writer: Writer) -> None:
        if floats := [key for key in route.keys if key not in self._layers]:
            raise ValueError(
                f"{route.name} is one tensor in the model, but {floats[0]} is float "
                "and its other parts are quantized"
            )
        if experts := route.by_expert(self._reader):
            writer.add_experts(
                route.name, lambda unlike: (next(self._weights(e, unlike))[1] for e in experts)
            )
            return
        for name, weight in self._weights(route):
            writer.add(name, weight)


def _plan_embeddings(reader: Reader, options: Options) -> list[WeightPlan]:
    weights = reader.weights()
    for weight in weights:
        weight.note_reason("float in the source" if weight.value.ndim > 1 else None)
    if options.embeddings is None:
        return []
    plans = select(reader.model, weights, options)
    return [plan for plan in plans if role_of(plan.weight).is_embedding]


def convert_checkpoint(
    name: str, dtype: str, embeddings: Choice | None, activations: Activations, folder: Path
) -> Report:
    """`embeddings` is for those that the source has as floats.

    Under `activations="auto"`, each layer rounds its inputs as the source says.
    """
    options = Options.parse(embeddings=embeddings, activations=activations)
    with open_reader(name, dtype) as reader:
        with naming(name):
            layers, dropped = find_layers(reader.tensors, reader.quantization, renamer(reader))
        taken = {*dropped, *(key for layer in layers.values() for key in layer.keys.values())}
        routes = Routes(reader, {*reader.tensors} - taken | layers.keys())
        _check_unused(reader, routes, layers)
        plans = by_name(_plan_embeddings(reader, options))
        converter, writer = _Converter(reader, layers, activations), Writer(reader, folder)
        for route in routes.follow("Converting"):
            if any(key in layers for key in route.keys):
                converter.pass_quantized(route, writer)
            else:
                pass_floats(reader, route, plans, writer)
        if not writer.manifest.quantized:
            raise ValueError(f"none of the quantized weights in {name} belongs to its model")
        formats = (record.format for record in writer.manifest.quantized.values())
        return writer.finish(TsQuantConfig._nearest(formats, embeddings))
