"""Calibrates a float checkpoint that stays on disk, with about one of its blocks in memory."""

import copy
import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from tsquant.integrations.transformers.self_calibration import sample_inputs
from tsquant.integrations.transformers.streaming.reader import KeyGroup, Reader
from tsquant.model.calibration.examples import Example, read_examples
from tsquant.model.journal import keeping_journal
from tsquant.model.options import Options
from tsquant.model.paging import Pager, largest_block, resident
from tsquant.model.pipeline import plan_quantization
from tsquant.model.selection import WeightPlan
from tsquant.model.source import ModelInMemory
from tsquant.weights import assign


def _read(reader: Reader, group: KeyGroup, name: str) -> Tensor:
    return next(tensor for each, tensor in reader.read_floats(group) if each == name)


def _compute_unstored(model: Any, names: Collection[str], device: torch.device) -> None:
    """Lets the model's own code fill in its buffers and these parameters, such as sinusoids."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in names:
            values = torch.zeros_like(parameter, device=device)
            assign(model, name, nn.Parameter(values, parameter.requires_grad))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            assign(model, name, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        assign(model, name, buffer.to(device))


def _paged_model(reader: Reader, pager: Pager) -> Any:
    """Returns a copy of the reader's model that runs, with its matrices left on disk."""
    model, groups, ties = copy.deepcopy(reader.model), reader.locate(), reader.tie_groups()
    unstored = {name for name, tied in ties.items() if not groups.keys() & tied}
    _compute_unstored(model, unstored, pager.device)

    def load(name: str) -> Tensor:
        return pager.load(reader.state[name], partial(_read, reader, groups[name], name))

    for names in dict.fromkeys(tuple(each) for each in ties.values()):
        if not (stored := {name: load(name) for name in names if name in groups}):
            continue
        first = next(iter(stored.values()))
        for name in names:
            # As in Transformers, a tied weight that is stored with other values is untied.
            own = stored.get(name, first)
            is_tied = own is first or resident(own).equal(resident(first))
            assign(model, name, first if is_tied else own)
    return model.eval()


def _fingerprint(
    reader: Reader, options: Options, examples: Sequence[Example], device: torch.device
) -> str:
    """Hashes everything that the result depends on. A file counts by its path, size and time."""
    files = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
        for path in reader.tensors.paths
    ]
    versions = [version(name) for name in ("tsquant", "torch", "transformers")]
    dtypes = {name: each.dtype for name, each in reader.state.items()}
    model = reader.model.config.to_json_string(), dtypes
    digest = hashlib.sha256(repr((files, versions, model, options, device)).encode())
    leaves, structure = tree_flatten([(each.args, each.kwargs) for each in examples])
    digest.update(repr(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            digest.update(repr((leaf.shape, leaf.dtype)).encode())
            digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()[:32]


@contextmanager
def calibrating_on_disk(
    reader: Reader, options: Options, data: Any, device: torch.device
) -> Iterator[list[WeightPlan]]:
    """Yields the finished plans, whose weights have the names of those of `reader.model`.

    Until the `with` block has ended without an error, the same call resumes where this one was.
    """
    given = [] if isinstance(data, str) and data == "self" else read_examples(data)
    pager = Pager(largest_block(reader.state), device)
    source = ModelInMemory(_paged_model(reader, pager))

    def examples(plans: Sequence[WeightPlan]) -> Any:
        if given:
            return given
        if (text := journal.read("text")) is None:
            journal.write("text", text := sample_inputs(source.model, plans))
        return text

    with keeping_journal(_fingerprint(reader, options, given, device)) as journal:
        source.journal = journal
        plans = plan_quantization(source, options, None, examples)
        pager.clear()
        yield plans
