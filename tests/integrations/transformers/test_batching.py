"""Sampling under continuous batching has the distribution of Transformers' `generate`."""

import pytest
import torch
import transformers

from tsquant.integrations.transformers.serving.batching import sample

DRAWS = 2000


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.7, 0, 1), (2, 3, 1), (1.5, 6, 0.7)])
def test_the_distribution_is_that_of_generate(temperature, top_k, top_p):
    logits = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -0.5, -torch.inf])
    scores = transformers.TopKLogitsWarper(top_k or 8)(None, logits[None] / temperature)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(0)
    draws = torch.cat([sample(logits, temperature, top_k, top_p) for _ in range(DRAWS)])
    shares = draws.bincount(minlength=8) / DRAWS
    assert (shares > 0).equal(expected > 0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.04)
