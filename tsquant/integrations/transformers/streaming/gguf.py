"""Converts a GGUF file to a tsquant checkpoint, or quantizes it if it is float."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.errors import CheckpointError, naming
from tsquant.formats import Activations, StoredWeight
from tsquant.formats.validation import check_weight
from tsquant.integrations.transformers import TsQuantConfig, sources
from tsquant.integrations.transformers.streaming.convert import plan_embeddings
from tsquant.integrations.transformers.streaming.quantize import (
    plans_by_name,
    quantize_group,
    quantize_reader,
)
from tsquant.integrations.transformers.streaming.reader import KeyGroup, Reader, skeleton_for
from tsquant.integrations.transformers.streaming.writer import Writer
from tsquant.model.options import Choice, Options
from tsquant.model.progress import QUICK_ELEMENTS, showing_progress
from tsquant.model.report import Report


class _GgufReader(Reader):
    """Reads a GGUF file, whose tensors come with the model's names, so each is its own group."""

    def __init__(self, source: str, dtype: str) -> None:
        file = sources.open_gguf_model(source)
        assert file is not None
        quantization = sources.quantization_of(file.config)
        model = skeleton_for(source, LazyTensors(), dtype, file.config, None)
        super().__init__(source, LazyTensors(), model, quantization)
        self._file, self.pending = file, dict[str, Any]()  # The tensor of the current group.
        if self.model.can_generate():
            self.model.generation_config = file.generation_config()

    def group_keys(self, keys: Iterable[str]) -> dict[str, str]:
        return {}

    def groups(self, description: str) -> Iterator[KeyGroup]:
        total = sum(each.numel() for name, each in self.state.items() if name not in self.ties)
        with showing_progress(description, total, total < QUICK_ELEMENTS) as advance:
            for name, value in self._file.weights():
                self.pending = {name: value}
                del value
                yield KeyGroup(name, None)
                advance(self.state[name].numel())

    def read_floats(self, group: KeyGroup) -> Iterator[tuple[str, Any]]:
        yield group.name, self.pending.pop(group.name).to(self.state[group.name].dtype)


def quantize_gguf(source: str, dtype: str, config: TsQuantConfig, folder: Path) -> Report:
    """Quantizes a float GGUF file as `quantize_checkpoint` does a float checkpoint."""
    return quantize_reader(_GgufReader(source, dtype), config, folder)


def convert_gguf(
    source: str,
    dtype: str,
    embeddings: Choice | None,
    activations: Activations,
    folder: Path,
) -> Report:
    """Converts a quantized GGUF file as `convert_checkpoint` does another library's checkpoint."""
    reader = _GgufReader(source, dtype)
    options = Options.parse(embeddings=embeddings, activations=activations)
    writer, plans = Writer(reader, folder), plans_by_name(plan_embeddings(reader, options))
    for group in reader.groups("Converting"):
        if not isinstance(value := reader.pending[group.name], StoredWeight):
            quantize_group(reader, group, plans, writer)
            continue
        if group.name in plans:
            raise ValueError(
                f"{source} has quantized {group.name}, and --embeddings would round it again. "
                "Leave that out to convert it exactly, or start from the float model."
            )
        with naming(f"{source}: {group.name}", CheckpointError):
            check_weight(value)
        if activations != "auto":
            value = value._replace(format=replace(value.format, activations=activations))
        writer.add(group.name, value)
    formats = (record.format for record in writer.manifest.quantized.values())
    return writer.finish(TsQuantConfig._nearest(formats, embeddings))
