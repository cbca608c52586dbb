"""`generate` feeds a long prompt in chunks, where that changes no result."""

import pytest
import torch
from checks import assert_near
from decoders import decoder
from replays import LOGGED, assert_same_generation, cache_of, pair, passing, replayed
from samples import token_ids
from vocabularies import small_tokenizer

from tsquant.integrations.transformers.optimizing import prefill

IDS = token_ids(2, 50)
MASK = torch.arange(50) >= torch.tensor([[20], [0]])
STEPS_AFTER = 5


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 16)


@pytest.fixture(scope="module")
def mistrals():
    torch.manual_seed(0)
    return pair(decoder("mistral", sliding_window=24, num_hidden_layers=2))


class TestOneModel:
    @pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
    def test_chunks_give_the_same_tokens(self, mistrals, options):
        with replayed() as tally:
            assert_same_generation(*mistrals, IDS, attention_mask=MASK.long(), **options)
        assert tally.replays == 4 + STEPS_AFTER

    def test_a_later_turn_is_chunked_after_its_cache(self, mistrals):
        first = mistrals[1].generate(IDS[:, :4], **LOGGED)
        ids = torch.cat([first.sequences, IDS[:, :30]], 1)
        options = LOGGED | {"attention_mask": torch.ones_like(ids)}
        with replayed() as tally:
            actual = mistrals[0].generate(ids, **options, **passing(cache_of(first)))
        assert tally.replays == 2 + STEPS_AFTER
        assert_near(actual.logits[0], mistrals[1].generate(ids, **options).logits[0], 1e-4)

    def test_stop_strings_leave_the_prompt_chunked_and_replayed(self, mistrals):
        options = {"stop_strings": ["never"], "tokenizer": small_tokenizer()}
        with replayed() as tally:
            mistrals[0].generate(IDS, **LOGGED, **options)
        assert tally.replays == 4 + STEPS_AFTER

    def test_hidden_states_cover_the_whole_prompt(self, mistrals):
        output = mistrals[0].generate(IDS, output_hidden_states=True, **LOGGED)
        assert output.hidden_states[0][-1].shape[1] == 50


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_rotary_embeddings_that_depend_on_the_length_are_not_chunked():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    models = pair(decoder(rope_parameters=rope, max_position_embeddings=20, num_hidden_layers=2))
    assert_same_generation(*models, IDS)
