"""Fills a model on the meta device with the tensors that another library's loader hands over."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tsquant.checkpoint import Checkpoint
from tsquant.errors import CheckpointError, naming
from tsquant.model.options import Options
from tsquant.model.paging import Pager, largest_block, release_free_memory
from tsquant.model.pipeline import plan_quantization
from tsquant.model.selection import WeightPlan
from tsquant.model.source import ModelInMemory
from tsquant.model.storage import load_tensor, require_fit, restore_reasons
from tsquant.tensor import QuantizedTensor
from tsquant.weights import assign, find_weights, group_ties


class Filler(ABC):
    """Takes over some of a model's tensors from the loader, which assigns the others itself."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._skeleton = model, model.state_dict(keep_vars=True)

    @abstractmethod
    def quantized_names(self) -> Collection[str]: ...

    @abstractmethod
    def takes(self, name: str) -> bool: ...

    @abstractmethod
    def fill(self, name: str, value: Tensor, device: torch.device) -> None:
        """Puts a tensor into the model, given the value that the file has under its name."""

    def finish(self) -> None:
        """Raises if a weight that should be quantized was loaded as a float."""
        state = self._model.state_dict(keep_vars=True)
        for name in self.quantized_names():
            if not isinstance(state[name], QuantizedTensor):
                raise CheckpointError(
                    f"{name} was not loaded as a quantized weight. Options such as "
                    "offload_state_dict and ignore_mismatched_sizes cannot go with tsquant."
                )


class Restoring(Filler):
    """Takes every tensor of a tsquant checkpoint."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        super().__init__(model)
        self._checkpoint, self._records = checkpoint, dict(checkpoint.manifest.records())
        with naming(f"the checkpoint does not fit {type(model).__name__}", CheckpointError):
            require_fit(checkpoint, self._skeleton)

    def quantized_names(self) -> Collection[str]:
        return self._checkpoint.manifest.quantized

    def takes(self, name: str) -> bool:
        return name in self._records

    def fill(self, name: str, value: Tensor, device: torch.device) -> None:
        like = self._skeleton[name]
        tensor = load_tensor(self._checkpoint, name, like, device)
        tensor.requires_grad_(like.requires_grad and not isinstance(tensor, QuantizedTensor))
        for each in (name, *self._records[name].aliases):
            assign(self._model, each, tensor)

    def finish(self) -> None:
        super().finish()
        restore_reasons(self._model, self._checkpoint.manifest)


def _paged_copy(model: nn.Module, state: Mapping[str, Tensor], pager: Pager) -> nn.Module:
    """Returns a copy of an empty model that runs, and reads its matrices from `state` on demand."""
    # `weight_norm` keeps a computed weight as an attribute, which deepcopy would refuse.
    attributes = (each for module in model.modules() for each in vars(module).values())
    memo = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    paged, skeleton = copy.deepcopy(model, memo), model.state_dict(keep_vars=True)
    for names in group_ties(skeleton):
        like, stored = skeleton[names[0]], next((state[n] for n in names if n in state), None)
        if stored is None and like.is_meta:
            raise CheckpointError(f"the checkpoint lacks {names[0]}")
        if stored is None:
            continue
        if stored.shape != like.shape:
            raise CheckpointError(
                f"{names[0]} has shape {tuple(stored.shape)} in the checkpoint, but the model "
                f"needs {tuple(like.shape)}"
            )
        value = pager.load(like, partial(stored.to, like.dtype))
        for name in names:
            assign(paged, name, value)
    for name, buffer in list(paged.named_buffers(remove_duplicate=False)):
        assign(paged, name, buffer.to(pager.device))
    return paged.eval()


class Quantizing(Filler):
    """Fills a model with float parameters, and quantizes those that the options select.

    `state` holds all of the checkpoint's tensors, memory-mapped, to make the plan from.
    """

    def __init__(
        self,
        model: nn.Module,
        state: Mapping[str, Tensor],
        options: Options,
        examples: Callable[[Sequence[WeightPlan]], Iterable[Any]] | None,
        device: torch.device,
    ) -> None:
        super().__init__(model)
        pager = Pager(largest_block(self._skeleton) if examples else 0, device)
        source = ModelInMemory(_paged_copy(model, state, pager))
        plans = plan_quantization(source, options, None, examples)
        pager.clear()
        self._plans = {place.name: plan for plan in plans for place in plan.weight.places}

    def quantized_names(self) -> Collection[str]:
        return [name for name, plan in self._plans.items() if plan.format]

    def takes(self, name: str) -> bool:
        return name in self._plans

    def fill(self, name: str, value: Tensor, device: torch.device) -> None:
        plan, like = self._plans[name], self._skeleton[name]
        # A float is copied, because a view of a file may be misaligned, which changes a GEMM.
        value = value.to(device, like.dtype, copy=not plan.format)
        with naming(name):
            value = plan.round(value) if plan.format else value
        parameter = nn.Parameter(value, like.requires_grad and not plan.format)
        for place in plan.weight.places:
            assign(self._model, place.name, parameter)
        if plan.format:
            release_free_memory()

    def finish(self) -> None:
        super().finish()
        for weight in find_weights(self._model):
            weight.note_reason(self._plans[weight.name].reason)
