"""Continuous batching gives what Transformers' `generate` does."""

import pytest
import torch
import transformers
from decoders import decoder
from replays import pair
from samples import token_ids
from servers import needs_the_server

from tsquant.runtime.scope import tallying

pytestmark = needs_the_server
DRAWS = 2000


@pytest.fixture
def batching():
    from tsquant.integrations.transformers.serving import batching

    return batching


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.7, 0, 1), (2, 3, 1), (1.5, 6, 0.7)])
def test_the_distribution_is_that_of_generate(batching, temperature, top_k, top_p):
    logits = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -0.5, -torch.inf])
    scores = transformers.TopKLogitsWarper(top_k or 8)(None, logits[None] / temperature)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(0)
    draws = torch.cat([batching.sample(logits, temperature, top_k, top_p) for _ in range(DRAWS)])
    shares = draws.bincount(minlength=8) / DRAWS
    assert (shares > 0).equal(expected > 0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.04)


def test_steps_with_sliding_windows_are_replayed(batching, monkeypatch):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model, eager = pair(
        decoder("gemma3_text", head_dim=16, sliding_window=6, tie_word_embeddings=False, **layers)
    )
    batching.prepare(model)
    manager, tallies = model.init_continuous_batching(), []
    step = manager._generation_step

    def counted_step():
        with tallying() as tally:  # It counts on one thread, and the manager has its own.
            step()
        tallies.append(tally)

    monkeypatch.setattr(manager, "_generation_step", counted_step)
    prompts = {str(length): token_ids(1, length) for length in (3, 9, 14)}
    manager.start()
    try:
        for name, ids in prompts.items():
            manager.add_request(ids[0].tolist(), name, max_new_tokens=8, eos_token_id=-1, top_k=1)
        results = [manager.get_result(timeout=300) for _ in prompts]
    finally:
        manager.stop()
    for result in results:
        expected = eager.generate(prompts[result.request_id], max_new_tokens=8, eos_token_id=10**6)
        assert result.generated_tokens == expected[0, -8:].tolist()
    assert sum(each.replays for each in tallies) >= 8
    assert not any(each.eager_calls for each in tallies)
