"""Tokenizers and generation settings, on their way out of a GGUF file."""

import copy
import random
from dataclasses import replace

import gguf
import pytest
import transformers
from decoders import decoder, quantized
from llama_cpp_engine import tokens_in, vocabulary_in_llama_cpp
from vocabularies import (
    KINDS,
    SIZE,
    TEMPLATE,
    TEXT,
    export_with,
    random_texts,
    small_tokenizer,
    texts_for,
)

import tsquant
from tsquant.errors import CheckpointError
from tsquant.interop.gguf.container import open_gguf
from tsquant.interop.gguf.pretokenizers import PRE_TOKENIZERS
from tsquant.interop.gguf.sampling import read_generation_config
from tsquant.interop.gguf.tokenizer import read_tokenizer


@pytest.fixture
def model():
    return quantized(decoder())


@pytest.fixture
def file_of(model, tmp_path):
    def make(kind="gpt-2", **changes):
        """Each change names a key after "tokenizer.ggml.". None removes the key."""
        file = open_gguf(export_with(tmp_path / f"{kind}.gguf", kind, model))
        changes = {k if "." in k else f"tokenizer.ggml.{k}": v for k, v in changes.items()}
        metadata = {k: v for k, v in (file.metadata | changes).items() if v is not None}
        return replace(file, metadata=metadata)

    return make


def vocabulary_of(file):
    return {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_comes_back_and_goes_out_again_unchanged(model, file_of, tmp_path, kind):
    file, original = file_of(kind), small_tokenizer(kind)
    read_tokenizer(file).save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "saved")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    texts = texts_for(kind)
    assert tokenizer(texts).input_ids == original(texts).input_ids
    assert (len(tokenizer), tokenizer.chat_template) == (len(original), TEMPLATE)
    if kind.startswith("bert"):
        assert tokenizer("the deck", "the") == original("the deck", "the")
    else:
        assert tokenizer.decode(tokenizer.encode(TEXT), skip_special_tokens=True) == TEXT
    tsquant.export(model, tmp_path / "again.gguf", to="gguf", tokenizer=tokenizer)
    first, second = vocabulary_of(file), vocabulary_of(open_gguf(tmp_path / "again.gguf"))
    if kind in ("mixtral", "gemma", "phi-3"):  # Their "<unk>" is now known as the unknown token.
        first["tokenizer.ggml.token_type"][0] = gguf.TokenType.UNKNOWN
    assert first == second


def test_the_name_of_a_pre_tokenizer_is_kept(model, file_of, tmp_path):
    tokenizer = read_tokenizer(file_of("llama-bpe", pre="lfm2", add_bos_token=None))
    assert tokenizer.encode("the")[0] == tokenizer.bos_token_id == 1
    tsquant.export(model, tmp_path / "again.gguf", to="gguf", tokenizer=tokenizer)
    assert open_gguf(tmp_path / "again.gguf").metadata["tokenizer.ggml.pre"] == "lfm2"


def test_a_missing_pre_tokenizer_is_pointed_out(file_of):
    with pytest.warns(tsquant.TsQuantWarning, match="names no pre-tokenizer"):
        read_tokenizer(file_of(pre=None))


def test_a_role_does_not_take_a_normal_token_out_of_its_words(file_of):
    letter = small_tokenizer().convert_tokens_to_ids("e")
    tokenizer = read_tokenizer(file_of(padding_token_id=letter))
    assert tokenizer.encode(TEXT) == small_tokenizer().encode(TEXT)


def test_an_eos_that_is_marked_as_normal_stays_whole(file_of):
    tokenizer = read_tokenizer(file_of(token_type=None))
    assert tokenizer.encode("</s>") == [tokenizer.eos_token_id] == [2]


def test_several_chat_templates(file_of):
    tokenizer = read_tokenizer(file_of(**{"tokenizer.chat_template.rag": "documents"}))
    assert tokenizer.chat_template == {"default": TEMPLATE, "rag": "documents"}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt-2", {"pre": "novel"}, "the pre-tokenizer 'novel'"),
        ("gpt-2", {"model": "t5"}, "of the kind 't5'"),
        ("gpt-2", {"tokens": None}, "has no tokens"),
        ("gpt-2", {"tokens": [1, 2]}, "not a list of str"),
        ("gpt-2", {"tokens": ["a", "a"]}, "the token 'a' 2 times"),
        ("gpt-2", {"tokens": ["a" * 5000]}, "a token of 5,000 characters"),
        ("gpt-2", {"token_type": [1]}, "types for 1"),
        ("gpt-2", {"merges": None}, "has no merges"),
        ("gpt-2", {"merges": ["x q"]}, "the merge 'x q'"),
        ("gpt-2", {"add_bos_token": True, "bos_token_id": SIZE}, "needs a bos_token"),
        ("gpt-2", {"tokenizer.chat_template.../../x": ""}, "no valid name"),
        ("gemma", {"scores": [0.0]}, "lacks the scores"),
    ],
)
def test_what_cannot_be_read_is_named(file_of, kind, changes, message):
    with pytest.raises(ValueError, match=rf"{kind}\.gguf.*{message}"):
        read_tokenizer(file_of(kind, **changes))


@pytest.mark.parametrize("kind", ["gpt-2", "gemma", "bert"])
def test_any_damaged_value_works_or_is_refused(file_of, kind):
    file, chooser, refused = file_of(kind), random.Random(0), 0
    odd = [-1, 0, 7, 2**40, 0.5, True, "", "a b:c", "$", [], [""], ["$A", "a:b", " "], [-3], [0.5]]
    for _ in range(100):
        changes = {k: chooser.choice(odd) for k in chooser.sample(sorted(vocabulary_of(file)), 2)}
        changes.pop("tokenizer.ggml.pre", None)
        damaged = replace(file, metadata=file.metadata | changes)
        try:
            read_generation_config(damaged)
            read_tokenizer(damaged).encode(TEXT, verbose=False)
        except ValueError as error:
            refused += str(file.path) in str(error) or pytest.fail(f"{changes}: {error}")
    assert 50 < refused < 100


def test_generation_settings_come_back(model, file_of):
    settings = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    model.generation_config.update(do_sample=True, eos_token_id=[2, 7, 8], **settings)
    config = read_generation_config(file_of())
    assert {name: getattr(config, name) for name in settings} == settings
    assert (config.do_sample, config.bos_token_id, config.eos_token_id) == (True, 1, [2, 7, 8])
    config = read_generation_config(file_of(**{"general.sampling.temp": 0.0}))
    assert (config.do_sample, config.top_k, config.repetition_penalty) == (False, None, 1.05)
    with pytest.warns(tsquant.TsQuantWarning, match="no sampler for general.sampling.mirostat"):
        read_generation_config(file_of(**{"general.sampling.mirostat": 2}))
    with pytest.raises(CheckpointError, match="temp is nan"):
        read_generation_config(file_of(**{"general.sampling.temp": float("nan")}))


@pytest.fixture
def with_stops(model, tmp_path):
    def export(added, stops):
        tokenizer = copy.deepcopy(small_tokenizer())
        tokenizer.add_tokens(added, special_tokens=True)
        ids = tokenizer.convert_tokens_to_ids(stops)
        model.generation_config.eos_token_id = ids
        tsquant.export(model, tmp_path / "stops.gguf", to="gguf", tokenizer=tokenizer)
        return tmp_path / "stops.gguf", {2, *ids}

    return export


STOPS = [
    (["<|im_end|>", "<|endoftext|>", "<a>", "<b>"],) * 2,
    (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
    (["<|end|>", "<|user|>"], ["<|end|>"]),
]


@pytest.mark.parametrize(("added", "stops"), STOPS)
def test_stop_tokens_come_back(with_stops, added, stops):
    path, expected = with_stops(added, stops)
    assert set(read_generation_config(open_gguf(path)).eos_token_id) == expected


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_same_tokens(file_of, kind):
    file, original, texts = file_of(kind), small_tokenizer(kind), texts_for(kind)
    engine = vocabulary_in_llama_cpp(file.path)
    assert tokens_in(engine, texts) == original(texts).input_ids
    assert tokens_in(engine, random_texts()) == read_tokenizer(file)(random_texts()).input_ids
    if not kind.startswith("bert"):
        assert engine.detokenize(original.encode(TEXT)).decode().lstrip() == TEXT


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_in_llama_cpp(tmp_path, name):
    """Every two bytes merge here, and every three are a token, so that any other split shows."""
    texts = random_texts()
    whole = small_tokenizer("llama-bpe").backend_tokenizer.pre_tokenizer[1]
    spelled = [whole.pre_tokenize_str(text)[0][0] for text in texts]
    pairs, triples = (
        sorted({text[i : i + n] for text in spelled for i in range(len(text) - n + 1)})
        for n in (2, 3)
    )
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(["<bos>", *sorted(whole.alphabet()), *pairs, *triples])
    writer.add_token_merges([" ".join(pair) for pair in pairs])
    writer.add_bos_token_id(0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    texts = [text for text in texts if "</s>" not in text]
    tokenizer = read_tokenizer(open_gguf(writer.path))
    assert tokens_in(vocabulary_in_llama_cpp(writer.path), texts) == tokenizer(texts).input_ids


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("added", "stops"), STOPS)
def test_llama_cpp_stops_where_the_model_does(with_stops, added, stops):
    import llama_cpp

    path, expected = with_stops(added, stops)
    engine = vocabulary_in_llama_cpp(path)
    vocab = llama_cpp.llama_model_get_vocab(engine.model)
    assert {i for i in range(SIZE) if llama_cpp.llama_vocab_is_eog(vocab, i)} == expected
    assert llama_cpp.llama_vocab_eot(vocab) == 2
