"""A conversation reuses its cache where it can, and answers as if it had none."""

import inspect

import pytest
from talkers import TEMPLATE, greedy_answer, talker, tokenizer_with, user

import tsquant
from tsquant.integrations.transformers.conversation import ContextFullError, Conversation

# Like the templates that drop earlier reasoning, this one cuts the end off earlier answers.
REWRITING = TEMPLATE.replace("m.content", "m.content[:2] if m.role == 'assistant' else m.content")
MESSAGES = ("The ferry's horn sounded", "12345 lemons", "the other theme")
# No two of these letters merge, so an answer is split into the same tokens when it is read again.
UNMERGED = "BGJKQVWXY"
COUNT = 6
KINDS = {
    "full": ("llama", {}),
    "wide window": ("mistral", {"sliding_window": 200}),
    "narrow window": ("mistral", {"sliding_window": 8}),
    "recurrent": ("mamba", {"state_size": 4}),
    "hybrid": ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
}


def ignore(text):
    pass


def first_steps(model):
    """Returns a list that gains the number of tokens in each prefill."""
    lengths = []

    def note(module, arguments):
        if (length := arguments[0].shape[1]) > 1:
            lengths.append(length)

    model.get_input_embeddings().register_forward_pre_hook(note)
    return lengths


def length_of(messages, tokenizer):
    return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def assert_answers_as_without_a_cache(conversation, model, tokenizer, message):
    pieces, messages = [], [*conversation.messages, user(message)]
    assert conversation.answer(message, pieces.append) == "length"
    expected = greedy_answer(model, messages, COUNT, tokenizer)
    assert "".join(pieces) == conversation.messages[-1]["content"] == expected


@pytest.mark.parametrize("template", [TEMPLATE, REWRITING], ids=["appending", "rewriting"])
@pytest.mark.parametrize("name", KINDS)
def test_only_the_tokens_that_the_cache_lacks_are_read(name, template):
    (kind, changes), tokenizer = KINDS[name], tokenizer_with(template)
    model, reference = (talker(kind, UNMERGED, **changes) for _ in range(2))
    conversation, read = Conversation(model, tokenizer, max_tokens=COUNT), first_steps(model)
    for message in MESSAGES:
        assert_answers_as_without_a_cache(conversation, reference, tokenizer, message)
    prompts = [length_of(conversation.messages[:end], tokenizer) for end in (1, 3, 5)]
    # An older Transformers cannot resume a cache of this name.
    if template == TEMPLATE and "cache_params" not in inspect.signature(model.forward).parameters:
        kept = [0, *(length + COUNT - 1 for length in prompts[:2])]
    elif name in ("full", "wide window"):
        kept = [0, *(length + 2 for length in prompts[:2])]
    else:
        kept = [0, 0, 0]
    assert read == [length - each for length, each in zip(prompts, kept, strict=True)]


def test_an_optimized_model_goes_on_after_an_interrupt_and_after_an_error():
    model, reference, tokenizer = talker(), talker(), tokenizer_with()
    tsquant.optimize_(model)
    conversation = Conversation(model, tokenizer, "Be brief.", COUNT)
    conversation.interrupt()  # No answer is under way, so this has no effect.
    assert_answers_as_without_a_cache(conversation, reference, tokenizer, MESSAGES[0])

    assert conversation.answer(MESSAGES[1], lambda _: conversation.interrupt()) == "interrupted"
    assert len(conversation.messages[-1]["content"]) == 2
    assert_answers_as_without_a_cache(conversation, reference, tokenizer, MESSAGES[2])

    with pytest.raises(ZeroDivisionError):
        conversation.answer(MESSAGES[0], lambda _: 1 / 0)
    assert len(conversation.messages) == 7
    assert_answers_as_without_a_cache(conversation, reference, tokenizer, MESSAGES[0])


def test_the_generation_settings_end_an_answer():
    model, tokenizer = talker(), tokenizer_with()
    whole = greedy_answer(model, [user("Hi")], COUNT)

    def answer_with(**settings):
        (other := talker()).generation_config.update(**settings)
        conversation = Conversation(other, tokenizer)
        return conversation.answer("Hi", ignore), conversation.messages[-1]["content"]

    assert answer_with(max_new_tokens=3) == ("length", whole[:3])
    assert answer_with(stop_strings=[whole[:4]]) == ("finished", whole[:4])
    assert answer_with(eos_token_id=[2, *tokenizer.encode(whole[0])]) == ("finished", whole[0])


@pytest.mark.parametrize("settings", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_the_cache_is_kept_whatever_the_settings_say(settings):
    model, reference, tokenizer = talker(says=UNMERGED), talker(says=UNMERGED), tokenizer_with()
    model.generation_config.update(**settings)
    conversation, read = Conversation(model, tokenizer, max_tokens=COUNT), first_steps(model)
    for message in MESSAGES[:2]:
        assert_answers_as_without_a_cache(conversation, reference, tokenizer, message)
    assert len(read) == 2
    assert read[1] < length_of(conversation.messages[:3], tokenizer) - read[0]


def test_a_full_context_ends_the_answer_and_refuses_the_next_message():
    tokenizer = tokenizer_with()
    length = length_of([user("Hi")], tokenizer)
    # Its table of positions has no row beyond the context.
    model = talker("gpt2", max_position_embeddings=length + 3)
    conversation = Conversation(model, tokenizer)
    assert conversation.answer("Hi", ignore) == "context"
    assert len(conversation.messages[-1]["content"]) == 3
    with pytest.raises(ContextFullError, match=f"the model takes {length + 3},"):
        conversation.answer("Hi", ignore)
    assert len(conversation.messages) == 2
    conversation.clear()
    assert conversation.answer("Hi", ignore) == "context"


def test_a_refusal_by_the_template_is_passed_on():
    tokenizer = tokenizer_with("{{ raise_exception('System role not supported') }}")
    with pytest.raises(ValueError, match=r"template refuses .*: System role not supported"):
        Conversation(talker(), tokenizer, "Be brief.").answer("Hi", ignore)
