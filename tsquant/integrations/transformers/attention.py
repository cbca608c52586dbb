"""Registers the CPU attention kernel with Transformers as `attn_implementation="tsquant"`."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tsquant.kernels import KERNELS, attention_kernel
from tsquant.kernels.cpu.ops import FLOAT_TYPES

NAME = "tsquant"
# The kernel lacks these options, so a call with any of them goes to Transformers' "sdpa".
_UNSUPPORTED = ("dropout", "position_bias", "softcap", "s_aux", "output_attentions")


def _mentions_sdpa(value: Any, seen: set[int]) -> bool:
    """Returns whether "sdpa" occurs in a constant, a function or a global that it uses."""
    if id(value) in seen:
        return False
    seen.add(id(value))
    members: Iterable[Any] = ()
    if isinstance(value, str):
        return value == "sdpa"
    if isinstance(value, tuple | list | set | frozenset):
        members = value
    elif isinstance(value, CellType):
        with suppress(ValueError):  # The cell of a variable that was never assigned is empty.
            members = [value.cell_contents]
    elif isinstance(value, CodeType):
        members = value.co_consts
    elif isinstance(value, property | cached_property | staticmethod | classmethod):
        members = [getattr(value, name, None) for name in ("fget", "func", "__func__")]
    elif isinstance(value, FunctionType):
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        # Functions of other modules are left out, since Transformers' own dispatch names "sdpa".
        own = [v for v in used if inspect.getmodule(v) is inspect.getmodule(value)]
        constants = [v for v in used if not callable(v)]
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        members = (value.__code__, *defaults, *(value.__closure__ or ()), *own, *constants)
    return any(_mentions_sdpa(member, seen) for member in members)


@cache
def _why_unsafe(kind: Any) -> str | None:
    """Says why a module may go wrong if its attention is not called "sdpa", or returns None.

    Such a module may drop a mask. The check reads bytecode, because the source may be missing.
    """
    owners = [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]
    if _mentions_sdpa([[*vars(base).values()] for base in owners], set()):
        return "acts on the name of its attention"
    # TorchScript's `forward` raises if it is looked up on the class in the usual way.
    if not isinstance(inspect.unwrap(inspect.getattr_static(kind, "forward")), FunctionType):
        return "is not Python code, and may act on the name of its attention"
    return None


@torch.compiler.assume_constant_result
def _kernel_for(kind: type) -> str:
    """Returns the attention kernel's name, or "". torch.compile keeps a string as a constant."""
    if reason := _why_unsafe(kind):
        raise ValueError(
            f'{kind.__name__} {reason}, so it cannot take "{NAME}"; use attn_implementation="sdpa"'
        )
    return kernel.name if (kernel := attention_kernel()) else ""


def _kernel_takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if not (
        query.is_cpu and query.dtype in FLOAT_TYPES and query.dtype == key.dtype == value.dtype
    ):
        return False
    if query.requires_grad or key.requires_grad or value.requires_grad:
        return False
    if query.shape[0] != key.shape[0] or torch.is_autocast_enabled("cpu"):
        return False
    return mask is None or (
        mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[3] == key.shape[2]
    )


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Computes attention with the CPU kernel, or with "sdpa" if the kernel lacks support."""
    unsupported = (options.get(name) for name in _UNSUPPORTED)
    needs_sdpa = any(isinstance(each, Tensor) or each for each in unsupported)
    kernel: Any = KERNELS.get(_kernel_for(type(module)))
    if kernel is None or needs_sdpa or not _kernel_takes(query, key, value, attention_mask):
        options.update(scaling=scaling, is_causal=is_causal)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # A single token attends to the whole KV cache, and a given mask is already causal.
    if attention_mask is not None or query.shape[2] == 1:
        is_causal = False
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    return kernel.attention(query, key, value, attention_mask, scale, bool(is_causal)), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
