"""Writes the folder that `save_pretrained` would, from tensors that arrive one at a time."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from tsquant.checkpoint import Manifest, hash_tensors, header_metadata, store
from tsquant.checkpoint.shards import ShardWriter
from tsquant.formats import Format, StoredWeight
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.adopting import Value
from tsquant.integrations.transformers.loading import require_complete
from tsquant.integrations.transformers.streaming.reader import Reader
from tsquant.interop.huggingface import declare_untied
from tsquant.model.report import Report, report_on_model
from tsquant.model.storage import float_reasons
from tsquant.tensor import QuantizedTensor

# This yields the experts of a stack one at a time, with shape [1, out, in]. If their formats
# differ, it is called again with those formats, and has to unify them.
MakeExperts = Callable[[Collection[Format]], Iterator[Value]]


class Destination(Protocol):
    """Takes a model's tensors, under its own names."""

    def add(self, name: str, value: Value) -> None: ...

    def add_experts(self, name: str, make: MakeExperts) -> None: ...


def refuse_mixed_stack(name: str, formats: Collection[Format]) -> None:
    if len(formats) > 1:
        listed = " and ".join(sorted(map(str, formats)))
        raise ValueError(f"{name} is one tensor in the model, but its parts are {listed}")


class Writer:
    """Takes the tensors of the model of `reader`. Call `finish` after the last one."""

    def __init__(self, reader: Reader, folder: Path) -> None:
        self._reader, self._folder, self._shards = reader, folder, ShardWriter(folder)
        self._tied = reader.tie_groups()
        self._never_saved = set(reader.model._keys_to_ignore_on_save or ())
        self._present: set[str] = set()
        self._written_ties: dict[str, dict[str, str]] = {}  # Each tied weight's header and hashes.
        self._report_fields: dict[str, dict[str, Any]] = {}  # For each quantized weight.
        self.manifest = Manifest({}, {})

    def _saved_names(self, name: str) -> list[str]:
        return [each for each in self._tied[name] if each not in self._never_saved]

    def _untie(self, name: str) -> None:
        """Unties a weight whose stored value differs from its tied partner's, like Transformers."""
        if self._reader.ties.pop(name, None) is None:
            first = self._tied[name][0]
            raise ValueError(f"{name} and {first} are one tensor, but are stored with two values")
        self._tied = self._reader.tie_groups()
        if not self._reader.ties:
            declare_untied(self._reader.model.config)

    def _as_tensor(self, name: str, value: Value) -> Tensor:
        if not isinstance(value, StoredWeight):
            return value
        weight = QuantizedTensor._from_stored(value, self._reader.state[name].dtype)
        value.components.clear()  # Free the components that the kernel has repacked.
        return weight

    def _store(self, name: str, value: Tensor) -> tuple[dict[str, Tensor], Manifest]:
        if isinstance(self._reader.state[name], nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        return store({name: value}, {})

    def _record(self, name: str, manifest: Manifest, value: Tensor, experts: int = 1) -> None:
        self.manifest.plain.update(manifest.plain)
        if isinstance(value, QuantizedTensor):
            record = manifest.quantized[name]
            shape = (experts * record.shape[0], *record.shape[1:])
            self.manifest.quantized[name] = replace(record, shape=shape)
            facts = {"nbytes": experts * value.nbytes, "format": value.format}
            self._report_fields[name] = facts | {"kernel": value.kernel, "reason": None}

    def add(self, name: str, value: Value) -> None:
        """Writes one tensor. A tied weight is written once, however many of its names arrive."""
        self._present.add(name)
        if not (names := self._saved_names(name)):
            return
        value = self._as_tensor(name, value)
        tensors, manifest = self._store(names[0], value)
        if len(names) > 1:
            contents = header_metadata(manifest, hash_tensors(tensors))
            if names[0] in self._written_ties:
                if contents != self._written_ties[names[0]]:
                    del tensors
                    self._untie(name)
                    self.add(name, value)
                return
            self._written_ties[names[0]] = contents
        self._shards.add(tensors)
        self._record(names[0], manifest, value)

    def _try_stack(self, name: str, experts: Iterator[Value]) -> set[Format]:
        """Writes experts as one stack, unless they differ in format. Returns their formats."""
        formats: set[Format] = set()
        keys: list[str] = []
        count = len(self._reader.state[name])
        for expert in map(partial(self._as_tensor, name), experts):
            if isinstance(expert, QuantizedTensor):
                formats.add(expert.format)
            if len(formats) > 1:
                continue
            tensors, manifest = self._store(name, expert)
            if keys:
                self._shards.extend(tensors)
            else:
                self._shards.add(tensors, count)
                self._record(name, manifest, expert, count)
                keys = list(tensors)
            del tensors, expert
        if len(formats) > 1:
            self._shards.withdraw(keys)
        return formats

    def add_experts(self, name: str, make: MakeExperts) -> None:
        """Writes a stack of experts, with one of them in memory at a time."""
        self._present.add(name)
        formats = self._try_stack(name, make(()))
        if len(formats) > 1:
            refuse_mixed_stack(name, self._try_stack(name, make(formats)))

    def _whole_manifest(self) -> Manifest:
        reasons, whole = float_reasons(self._reader.model), Manifest({}, {})
        for name in self._reader.state:
            aliases = tuple(self._saved_names(name)[1:])
            if quantized := self.manifest.quantized.get(name):
                whole.quantized[name] = replace(quantized, aliases=aliases)
            elif plain := self.manifest.plain.get(name):
                whole.plain[name] = replace(plain, aliases=aliases, reason=reasons.get(name))
        return whole

    def finish(self, config: TsQuantConfig) -> Report:
        """Writes the headers and configs, and returns the report of the model once loaded."""
        require_complete(self._reader.source, self._reader.model, self._present)
        self._shards.finish(self._whole_manifest())
        model = self._reader.model
        model.config.quantization_config = config
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(self._folder)
        if model.can_generate():
            model.generation_config.save_pretrained(self._folder)
        report, rows = report_on_model(model, self._reader.ties), []
        for row in report.rows:
            names = self._saved_names(row.name) or [row.name]
            rows.append(replace(row, **self._report_fields.get(names[0], {})))
        return replace(report, rows=tuple(rows))
