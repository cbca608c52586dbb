"""Converts a checkpoint that another library has quantized, without rounding it again."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Transpose

from tsquant.errors import naming, warn
from tsquant.formats import Activations, Format, StoredWeight
from tsquant.formats.validation import check_weight
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.adopting import FLOAT_IN_SOURCE, Value
from tsquant.integrations.transformers.streaming.memory import Collector
from tsquant.integrations.transformers.streaming.quantize import plans_by_name, quantize_group
from tsquant.integrations.transformers.streaming.reader import KeyGroup, Reader, open_reader
from tsquant.integrations.transformers.streaming.restacking import restack_experts
from tsquant.integrations.transformers.streaming.writer import Destination, Writer
from tsquant.interop import Layer, ModuleInfo, find_layers, gather_rows
from tsquant.model.options import Choice, Options
from tsquant.model.report import Report
from tsquant.model.selection import WeightPlan, select
from tsquant.weights import find_weights, role_of

_PROBE_WIDTH = 3  # With two columns, a probe could not detect interleaved halves.
_NO_FORMAT = "no format holds the source's blocks at this width"


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _check_unused(reader: Reader, unused: Mapping[str, str], layers: Collection[str]) -> None:
    """Refuses an unused tensor in one of the model's modules, as it may affect the outputs."""
    quantized, foreign = set(map(_owner, layers)), []
    for key, name in sorted(unused.items()):
        if key.endswith(".masked_bias"):
            continue  # Transformers used to save this constant.
        is_in_model = _owner(name) in reader.module_names or _owner(key) in quantized
        if key in layers or not is_in_model:
            foreign.append(key)
        # GPTQ's tools give every layer a bias, of zeros where the model has none.
        elif not key.endswith(".bias") or reader.tensors.read(key).any():
            raise ValueError(
                f"{reader.source} holds {key}, which {reader.class_name} has no place for; "
                "leaving it out could change the outputs"
            )
    reader.warn_of_unused(foreign)


def _source_rows(probe: Tensor) -> Tensor | None:
    """Returns where each row of a converted probe came from, or None if rows were broken up."""
    if probe.ndim not in (2, 3) or probe.shape[-1] != _PROBE_WIDTH:
        return None
    rows = probe[..., 0] // _PROBE_WIDTH
    intact = rows[..., None] * _PROBE_WIDTH + torch.arange(_PROBE_WIDTH)
    return rows if probe.equal(intact) else None


def _lone_transpose(group: KeyGroup) -> Transpose | None:
    """Returns the operation of a converter that only swaps the last two axes of a stack."""
    match group.converter and group.converter.operations:
        case [Transpose(dim0=1, dim1=2) as operation] if len(group.keys) == 1:
            return operation
    return None


class _Converter:
    """Turns the quantized layers of a foreign checkpoint into the model's `StoredWeight`s."""

    def __init__(self, reader: Reader, layers: dict[str, Layer], activations: Activations) -> None:
        self._reader, self._layers, self._activations = reader, layers, activations
        weights = find_weights(reader.model, reader.ties)
        self._weights = {place.name: weight for weight in weights for place in weight.places}
        self._expanded: set[str] = set()  # The weights that had to become floats.

    def _is_transposed(self, name: str) -> bool:
        """Tells whether the last two axes of the model's tensor are `in, out`."""
        return name in self._weights and role_of(self._weights[name]).transposed

    def _is_stored_transposed(self, key: str, group: KeyGroup) -> bool:
        """Tells the same of a stack of experts in the checkpoint, which loading may transpose."""
        if key not in self._reader.tensors or len(shape := self._reader.tensors.shape(key)) != 3:
            return False
        operation, fits = _lone_transpose(group), shape == self._reader.state[group.name].shape
        is_turned = operation is not None and not (operation.check_dims and fits)
        return is_turned != self._is_transposed(group.name)

    def _read(self, key: str, group: KeyGroup) -> Value:
        # Experts are linear layers in a checkpoint, and bare parameters in the model.
        module = self._reader.model.get_submodule(_owner(group.name))
        kind = nn.Linear if group.converter else type(module)
        names, classes = (_owner(key), _owner(group.name)), [each.__name__ for each in kind.__mro__]
        place = ModuleInfo(names, classes, self._is_stored_transposed(key, group))
        layer = self._layers[key]
        with naming(key):
            parts = {part: self._reader.tensors.read(stored) for part, stored in layer.keys.items()}
            weight = layer.convert(parts, place)
            if isinstance(weight, StoredWeight):
                check_weight(weight)
        return weight

    def _rearranged(
        self, group: KeyGroup, weights: dict[str, StoredWeight], stack_formats: Collection[Format]
    ) -> Iterator[tuple[str, StoredWeight]]:
        """Yields a group's weights, fused or split as the model's converter does for floats.

        The converter cannot run on packed codes, so it runs on probes: narrow tensors of indices.
        Its result shows where each row goes, and whether rows stay whole.
        """
        refusal = f"{group.name} is made from its stored parts in a way that would round them again"
        if any(len(weight.shape) != 2 for weight in weights.values()):
            raise ValueError(refusal)
        heights = [weight.shape[0] for weight in weights.values()]
        indices = torch.arange(sum(heights) * _PROBE_WIDTH).view(-1, _PROBE_WIDTH)
        probes = dict(zip(weights, indices.split(heights), strict=True))
        for name, probe in group.convert(self._reader.model, probes.__getitem__).items():
            transposed = _source_rows(probe) is None
            rows = _source_rows(probe.transpose(-1, -2) if transposed else probe)
            if rows is None:
                raise ValueError(refusal)
            weight = gather_rows(name, list(weights.values()), rows, stack_formats)
            yield name, weight.with_transposed(transposed)

    def _values(
        self, group: KeyGroup, stack_formats: Collection[Format]
    ) -> Iterable[tuple[str, Value]]:
        """Reads a group's layers, and returns the model's tensors that they make up."""
        values = {key: self._read(key, group) for key in group.keys}
        key, first = next(iter(values.items()))
        is_out_by_in = not self._layers[key].has_model_shape
        transposed = is_out_by_in and self._is_transposed(group.name)
        is_whole_stack = is_out_by_in and len(first.shape) == 3 and _lone_transpose(group)
        if isinstance(first, StoredWeight) and (is_whole_stack or not group.converter):
            return [(group.name, first.with_transposed(transposed))]
        if isinstance(first, Tensor) and not group.converter:
            return [(group.name, first.mT.contiguous() if transposed else first)]
        stored = {key: v for key, v in values.items() if isinstance(v, StoredWeight)}
        floats = {key: v for key, v in values.items() if isinstance(v, Tensor)}
        if stored and floats:
            raise ValueError(f"{group.name} is one tensor in the model, but its parts differ")
        if floats:
            return group.convert(self._reader.model, floats.__getitem__).items()
        return self._rearranged(group, stored, stack_formats)

    def _tensors(
        self, group: KeyGroup, stack_formats: Collection[Format] = ()
    ) -> Iterator[tuple[str, Value]]:
        for name, value in self._values(group, stack_formats):
            self._reader.require_shape(name, value.shape, group.experts)
            if isinstance(value, Tensor):
                value = value.to(self._reader.state[name].dtype)
                self._weights[name].note_reason(_NO_FORMAT)
                self._expanded.add(name)
            elif self._activations != "auto":
                value = value._replace(format=replace(value.format, activations=self._activations))
            yield name, value

    def warn_of_expanded_weights(self) -> None:
        if self._expanded:
            warn(
                f"{len(self._expanded)} of the weights, such as {min(self._expanded)}, are held as "
                f"floats, because {_NO_FORMAT}. Their values are exact, and they take more memory."
            )

    def convert_group(
        self, group: KeyGroup, plans: Mapping[str, WeightPlan], writer: Destination
    ) -> None:
        if not any(key in self._layers for key in group.keys):
            quantize_group(self._reader, group, plans, writer)
            return
        if floats := [key for key in group.keys if key not in self._layers]:
            raise ValueError(
                f"{group.name} is one tensor in the model, but {floats[0]} is float "
                "and its other parts are quantized"
            )
        if experts := self._reader.split_by_expert(group):
            writer.add_experts(
                group.name, lambda formats: (next(self._tensors(e, formats))[1] for e in experts)
            )
            return
        for name, weight in self._tensors(group):
            writer.add(name, weight)


def plan_embeddings(reader: Reader, options: Options) -> list[WeightPlan]:
    weights = find_weights(reader.model, reader.ties)
    for weight in weights:
        weight.note_reason(FLOAT_IN_SOURCE if weight.value.ndim > 1 else None)
    if options.embeddings is None:
        return []
    plans = select(reader.model, weights, options)
    return [plan for plan in plans if role_of(plan.weight).is_embedding]


def _find_converter(reader: Reader, activations: Activations) -> _Converter:
    """Finds the quantized layers, and assigns every key of the checkpoint to the model."""
    restack_experts(reader)
    with naming(reader.source):
        layers, dropped = find_layers(reader.tensors, reader.quantization, reader.rename)
    taken = {*dropped, *(key for layer in layers.values() for key in layer.keys.values())}
    unused = reader.group_keys({*reader.tensors} - taken | layers.keys())
    _check_unused(reader, unused, layers)
    if layers.keys().isdisjoint(reader.grouped_keys()):
        raise ValueError(f"none of the quantized weights in {reader.source} belongs to its model")
    return _Converter(reader, layers, activations)


def converted_weights(reader: Reader) -> Iterator[tuple[str, Value]]:
    """Yields the model's tensors from another library's quantized checkpoint."""
    converter, collector = _find_converter(reader, "auto"), Collector()
    for group in reader.groups("Converting"):
        converter.convert_group(group, {}, collector)
        yield from collector.drain()
    converter.warn_of_expanded_weights()


def note_expanded_weights(reader: Reader, model: nn.Module) -> None:
    """Tells the model that was made from `converted_weights` which of them had to become floats."""
    expanded = {w.name for w in find_weights(reader.model) if w.noted_reason == _NO_FORMAT}
    for weight in find_weights(model):
        if weight.name in expanded:
            weight.note_reason(_NO_FORMAT)


def convert_checkpoint(
    source: str, dtype: str, embeddings: Choice | None, activations: Activations, folder: Path
) -> Report:
    """Writes another library's quantized checkpoint to `folder` as a tsquant one.

    `embeddings` is the format for embeddings that the source stores as floats. With
    `activations="auto"`, each layer rounds its activations as the source says.
    """
    options = Options.parse(embeddings=embeddings, activations=activations)
    with open_reader(source, dtype) as reader:
        converter, writer = _find_converter(reader, activations), Writer(reader, folder)
        plans = plans_by_name(plan_embeddings(reader, options))
        for group in reader.groups("Converting"):
            converter.convert_group(group, plans, writer)
        converter.warn_of_expanded_weights()
        if not writer.manifest.quantized:
            raise ValueError(f"none of the weights in {source} can stay quantized")
        formats = (record.format for record in writer.manifest.quantized.values())
        return writer.finish(TsQuantConfig._nearest(formats, embeddings))
