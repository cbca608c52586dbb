"""Attention in float64, and masks to test the kernel with."""

import pytest
import torch

from tsquant.kernels import cpu

each_kernel = pytest.mark.parametrize("native", cpu.KERNELS, ids=lambda kernel: kernel.name)


def expected(query, key, value, mask, scale, is_causal, sinks=None, softcap=0.0):
    key, value = (
        x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
    )
    scores = query.double() @ key.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    mask = torch.ones(scores.shape[2:]).tril().bool() if is_causal else mask
    if mask is not None:
        scores = scores + (mask.double().log() if mask.dtype == torch.bool else mask)
    total = scores.logsumexp(3, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.double().view(-1, 1, 1))
    return ((scores - total).exp().nan_to_num() @ value).transpose(1, 2)


def masks(query, length):
    batch, heads, tokens, _ = query.shape
    return {
        "random": torch.rand(batch, 1, tokens, length) < 0.5,
        "heads": torch.rand(1, heads, 1, length) < 0.5,
        "window": (torch.arange(length) - 100).abs().lt(20).expand(batch, 1, tokens, length),
        "bias": torch.rand(batch, 1, tokens, length).sub(0.2).relu().log().to(query.dtype),
    }
