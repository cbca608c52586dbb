"""Tokenizers and generation settings, on their way into a GGUF file."""

import copy

import gguf
import pytest
import transformers
from decoders import decoder, quantized
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from vocabularies import KINDS, SIZE, TEMPLATE, byte_level, export_with, small_tokenizer, wrapped

import tsquant
from tsquant.interop.gguf.container import open_gguf

_NAMES = {
    "phi-4": ("gpt2", "smaug-bpe"),
    **dict.fromkeys(("mixtral", "gemma", "phi-3"), ("llama", "default")),
    **dict.fromkeys(("bert", "bert-cased"), ("bert", "default")),
}


@pytest.fixture
def model():
    return quantized(decoder())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def tokenizer():
    return copy.deepcopy(small_tokenizer())


def fields_of(path):
    metadata = open_gguf(path).metadata.items()
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata}


def export(model, path, tokenizer):
    tsquant.export(model, path, to="gguf", tokenizer=tokenizer)
    return fields_of(path)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer(model, path, kind):
    fields, vocab = fields_of(export_with(path, kind, model)), small_tokenizer(kind).get_vocab()
    assert (fields["model"], fields["pre"]) == _NAMES.get(kind, ("gpt2", kind))
    assert (fields["chat_template"], len(fields["tokens"])) == (TEMPLATE, SIZE)
    framed = ("llama-bpe", "tekken", "gpt-4o", "mixtral", "gemma", "bert", "bert-cased")
    assert fields["add_bos_token"] == (kind in framed)
    if kind.startswith("bert"):
        assert [fields["tokens"][vocab[each]] for each in ("deck", "##ck")] == ["▁deck", "ck"]
    else:
        assert all(fields["tokens"][index] == text for text, index in vocab.items())
    kinds = [fields["token_type"][i] for i in (1, vocab["<think>"], SIZE - 1)]
    assert [gguf.TokenType(each).name for each in kinds] == ["CONTROL", "USER_DEFINED", "UNUSED"]


def test_a_tokenizer_is_needed_that_llama_cpp_follows(model, path, tokenizer):
    with pytest.raises(ValueError, match="pass tokenizer="):
        tsquant.export(model, path, to="gguf")
    with pytest.raises(ValueError, match=r"Punctuation.*other tokens"):
        export(model, path, wrapped(byte_level(pre_tokenizers.Punctuation())))
    with pytest.raises(ValueError, match="a Unigram model"):
        export(model, path, wrapped(Tokenizer(models.Unigram())))
    with pytest.raises(ValueError, match="other steps before WordPiece"):
        export(model, path, transformers.BertTokenizer(tokenize_chinese_chars=False))
    tokenizer.add_tokens([f"[PAD{SIZE - 1}]"])
    with pytest.raises(ValueError, match=r"two tokens that GGUF spells as '\[PAD"):
        export(model, path, tokenizer)


def test_a_token_that_strips_spaces_is_pointed_out(model, path, tokenizer):
    tokenizer.add_tokens([AddedToken(tokenizer.eos_token, rstrip=True, special=True)], True)
    with pytest.warns(tsquant.TsQuantWarning, match="treats the text beside it"):
        export(model, path, tokenizer)


@pytest.mark.parametrize(
    ("kind", "name", "written"),
    [("phi-3", "mine", "mine (phi3)"), ("phi-3", "Phi-3", "Phi-3"), ("gemma", "Phi-3", "Phi_3")],
)
def test_the_name_tells_llama_cpp_whether_tokens_strip_spaces(model, path, kind, name, written):
    model.config.name_or_path = name
    assert fields_of(export_with(path, kind, model))["general.name"] == written


def test_a_word_that_only_ignore_merges_finds_is_pointed_out(model, path):
    tokenizer = copy.deepcopy(small_tokenizer("gpt-4o"))
    vocab = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
    tokenizer.backend_tokenizer.model = models.BPE(vocab, [], ignore_merges=True)
    with pytest.warns(tsquant.TsQuantWarning, match="ignore_merges=True.*matters for"):
        export(model, path, tokenizer)


def test_a_special_token_without_an_embedding_is_left_out(model, path, tokenizer):
    tokenizer.add_tokens([f"<filler{index}>" for index in range(len(tokenizer), SIZE)])
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    with pytest.warns(tsquant.TsQuantWarning, match="no embedding for .*'<image>'"):
        assert len(export(model, path, tokenizer)["tokens"]) == SIZE


def test_a_missing_bos_comes_from_the_config_or_else_is_the_eos(model, path, tokenizer):
    tokenizer.bos_token, model.config.bos_token_id = None, 5
    assert export(model, path, tokenizer)["bos_token_id"] == 5
    model.config.bos_token_id = model.generation_config.bos_token_id = None
    fields = export(model, path, tokenizer)
    assert (fields["bos_token_id"], fields["add_bos_token"]) == (2, False)


def test_a_turn_ends_with_the_eos_unless_the_template_has_another_stop(model, path, tokenizer):
    tokenizer.add_tokens(["<end_of_turn>"], special_tokens=True)
    other = tokenizer.convert_tokens_to_ids("<end_of_turn>")
    model.generation_config.eos_token_id = [other, 2]
    fields = export(model, path, tokenizer)
    assert (fields["eos_token_id"], fields["eot_token_id"]) == (2, 2)
    assert "eom_token_id" not in fields  # llama.cpp knows the other by its text.
    tokenizer.chat_template = TEMPLATE.replace("</s>", "<end_of_turn>")
    assert export(model, path, tokenizer)["eot_token_id"] == other


def test_stop_tokens_beyond_the_third_are_named(model, path, tokenizer):
    model.generation_config.eos_token_id = [7, 8, 2, 9, 10]
    with pytest.warns(tsquant.TsQuantWarning, match=r"lacks eos_token_id 9 \(.*, 10 \("):
        fields = export(model, path, tokenizer)
    assert [fields[f"{kind}_token_id"] for kind in ("eos", "eom", "fim_pad")] == [2, 7, 8]


def test_generation_settings_are_held_or_named(model, path, tokenizer):
    settings = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "repetition_penalty": 1.25}
    model.generation_config.update(do_sample=True, suppress_tokens=[5], **settings)
    with pytest.warns(tsquant.TsQuantWarning, match=r"settings suppress_tokens=\[5\]$"):
        fields = export(model, path, tokenizer)
    keys = ("temp", "top_k", "top_p", "penalty_repeat")
    assert [fields[f"general.sampling.{key}"] for key in keys] == list(settings.values())
    model.generation_config = transformers.GenerationConfig(do_sample=False)
    assert export(model, path, tokenizer)["general.sampling.temp"] == 0


def test_several_chat_templates(model, path, tokenizer):
    tokenizer.chat_template = {"default": TEMPLATE, "tool-use": "tools"}
    with pytest.warns(tsquant.TsQuantWarning, match="'tool-use' as 'tool_use'"):
        fields = export(model, path, tokenizer)
    assert (fields["chat_template"], fields["chat_template.tool_use"]) == (TEMPLATE, "tools")
    tokenizer.chat_template["tool_use"] = "other tools"
    with pytest.raises(ValueError, match="cannot tell the chat templates"):
        export(model, path, tokenizer)
