"""Registers the CPU attention kernel with Transformers as `attn_implementation="tsquant"`."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tsquant.kernels import KERNELS, attention_kernel, cpu
from tsquant.kernels.cpu.ops import FLOAT_TYPES

NAME = "tsquant"
# The kernel lacks these options, so a call with any of them runs in torch.
_UNSUPPORTED = ("dropout", "position_bias", "output_attentions")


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
def _kernel_for(kind: type | None) -> str:
    """Returns the attention kernel's name, or "". torch.compile keeps a string as a constant."""
    if kind and (reason := _why_unsafe(kind)):
        raise ValueError(
            f'{kind.__name__} {reason}, so it cannot take "{NAME}"; use attn_implementation="sdpa"'
        )
    return kernel.name if (kernel := attention_kernel()) else ""


def quantize_heads(heads: Tensor, bits: int) -> Tensor:
    """Returns keys or values as quantized rows, or raises if there is no kernel for them."""
    kernel: Any = KERNELS.get(_kernel_for(None))
    if kernel is None:
        cause = cpu.UNAVAILABLE_BECAUSE or "TSQUANT_KERNEL chooses another"
        raise ValueError(f"a quantized KV cache needs the native CPU kernel, but {cause}")
    if not heads.is_cpu or heads.dtype not in FLOAT_TYPES:
        raise ValueError(f"a quantized KV cache has no kernel for {heads.dtype} on {heads.device}")
    return kernel.quantize_heads(heads.detach(), bits)


class ShiftedKeysError(ValueError):
    """Raised where keys have lost an offset, and attention needs the scores as they were."""


class QuantizedHeads:
    """The keys or the values of a quantized KV cache. Only `attend` can use them."""

    def __init__(self, rows: Tensor, bits: int, latest: Tensor, is_shifted: bool = False) -> None:
        """`latest` is the float tensor that gave the last of the rows."""
        self.rows, self.bits, self.width = rows, bits, int(latest.shape[-1])
        self.requires_grad, self.is_shifted = latest.requires_grad, is_shifted

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.rows.shape[:-1], self.width))

    def to(self, device: Any) -> "QuantizedHeads":
        """Serves the layers that share keys, which move them to their own device."""
        return self if str(device) == "cpu" else self._refuse()

    @classmethod
    def _refuse(cls, *_: Any, error: type[Exception] = TypeError, **__: Any) -> NoReturn:
        raise error(
            "the model computes with its cached keys or values, which in a quantized KV cache only "
            f'attn_implementation="{NAME}" can read. optimize_ sets that; do not change it later.'
        )

    __getitem__ = __torch_function__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse(error=AttributeError)


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        "a quantized KV cache has no gradient. Call model.train() first, or pass use_cache=False."
    )


def _needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _kernel_takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return (
        query.is_cpu
        and query.dtype in FLOAT_TYPES
        and query.dtype == key.dtype == value.dtype
        and query.shape[0] == key.shape[0]
        and not torch.is_autocast_enabled("cpu")
        and (mask is None or (mask.dtype, mask.shape[3:]) == (torch.bool, key.shape[2:3]))
    )


def _attend_in_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    is_causal: bool,
    sinks: Tensor | None,
    softcap: float,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Computes attention with sinks or soft-capping, which SDPA lacks. Also returns the weights."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).float() * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    if is_causal:
        mask = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        hidden = torch.finfo(scores.dtype).min
        scores = scores.where(mask, hidden) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3)[..., : key.shape[2]].to(value.dtype)
    weights = nn.functional.dropout(weights, dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights


def attend(
    module: nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Computes attention with the CPU kernel, or in torch if the kernel lacks support."""
    kernel: Any = KERNELS.get(_kernel_for(type(module)))
    lacking = [n for n in _UNSUPPORTED if isinstance(x := options.get(n), Tensor) or x]
    mask, sinks, softcap = attention_mask, s_aux, float(softcap or 0)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    # A single token attends to the whole KV cache, and a given mask is already causal.
    if mask is not None or query.shape[2] == 1:
        is_causal = False
    is_causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    needs_gradient = _needs_gradient(query, key, value, sinks)

    stored = {}
    if isinstance(key, QuantizedHeads):
        if lacking:
            raise ValueError(f"attention on a quantized KV cache does not support {lacking[0]}")
        if key.is_shifted and (softcap or sinks is not None):
            raise ShiftedKeysError("sinks and soft-capping cannot take a cache of shifted keys")
        stored = {"bits": (key.bits, value.bits), "value_width": value.width}
        query, key, value = query.detach(), key.rows, value.rows
        if mask is not None and mask.dtype != torch.bool:
            mask = mask.detach().to(query.dtype)
    elif lacking or needs_gradient or not (kernel and _kernel_takes(query, key, value, mask)):
        if softcap or sinks is not None:
            settings = scale, is_causal, sinks, softcap, options.get("dropout", 0.0)
            return _attend_in_steps(query, key, value, mask, *settings)
        options.update(scaling=scaling, is_causal=is_causal)
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    sinks = None if sinks is None else sinks.detach().to(query.dtype).flatten()
    output = kernel.attention(query, key, value, mask, scale, is_causal, sinks, softcap, **stored)
    if needs_gradient:
        output.requires_grad_().register_hook(_refuse_gradient)
    return output, None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
