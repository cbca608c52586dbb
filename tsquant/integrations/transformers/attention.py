"""Registers the native attention as `attn_implementation="tsquant"`."""

import copy
import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tsquant.kernels import KERNELS, attention_kernel
from tsquant.kernels.cpu.ops import FLOAT_TYPES

NAME = "tsquant"
# Arguments that change the result, or that Transformers' own function has to refuse.
_SPECIAL = ("dropout", "position_bias", "softcap", "s_aux", "output_attentions")


@cache
def _tests_for_sdpa(kind: type) -> bool:
    """Under another name, such a module may drop a mask. Transformers reads sources too."""
    try:
        return '"sdpa"' in inspect.getsource(kind).replace("'", '"')
    except (OSError, TypeError):
        return False


@torch.compiler.assume_constant_result
def _kernel_for(kind: type) -> str:
    """Its name, which the compiler can keep."""
    if _tests_for_sdpa(kind):
        raise ValueError(
            f'{kind.__name__} acts on the name of its attention, so it cannot take "{NAME}"; '
            'use attn_implementation="sdpa"'
        )
    return kernel.name if (kernel := attention_kernel()) else ""


def _is_plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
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
    """The same as "sdpa", which also serves what the kernel does not."""
    special = (options.get(name) for name in _SPECIAL)
    is_usual = not any(isinstance(each, Tensor) or each for each in special)
    kernel: Any = KERNELS.get(_kernel_for(type(module)))
    if kernel is None or not is_usual or not _is_plain(query, key, value, attention_mask):
        return sdpa_attention_forward(
            module,
            query,
            key,
            value,
            attention_mask,
            scaling=scaling,
            is_causal=is_causal,
            **options,
        )
    # A single token sees the whole cache, and a mask has the causal order in it.
    if attention_mask is not None or query.shape[2] == 1:
        is_causal = False
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    return kernel.attention(query, key, value, attention_mask, scale, bool(is_causal)), None


def use_in(twin: nn.Module) -> nn.Module:
    """For a block that is about to be traced. The model's own config goes on saying "sdpa"."""
    if not any(map(_tests_for_sdpa, map(type, twin.modules()))):
        for fields in map(vars, twin.modules()):
            if getattr(fields.get("config"), "_attn_implementation", None) == "sdpa":
                fields["config"] = copy.copy(fields["config"])
                fields["config"]._attn_implementation_internal = NAME
    return twin


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
