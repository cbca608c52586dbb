"""Small tokenizers of each kind that llama.cpp has, trained on the spot."""

import json
import random
from contextlib import nullcontext
from functools import cache

import pytest
import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import tsquant

SIZE = 448
TEXT = (
    "The ferry's horn sounded at 5:45, and 12345 lemons rolled over the deck.\n\n"
    "  They'll sell for   3.50 € each; DON'T squeeze them! def count(crates):\n\treturn 2 * crates"
    " Zwölf Fähren überqueren den Fluß. 渡し船 🍋 CamelCase path/to/file  1 the other theme"
)
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FRAGMENTS = (
    *(" ", " ", "  ", " " * 7, "\n", "\n\n", "\t", "\r\n", "the", "The", "deck", "DON'T", "'ll"),
    *("12345", "7", "ü", "Fluß", "渡し船", "🍋", ".", "!/", "(", "CamelCase", "<think>", "</s>"),
)


def random_texts(count=200, extra=()):
    chooser = random.Random(0)
    pieces = (*_FRAGMENTS, *extra)
    return [
        TEXT,
        *("".join(chooser.choices(pieces, k=chooser.randint(1, 9))) for _ in range(count)),
    ]


def texts_for(kind):
    """Leaves out the texts for which the export of this kind warns of other tokens."""
    texts = random_texts(extra=["<|end|> "] * (kind == "phi-3"))
    return [t for t in texts if kind != "mixtral" or not ("<" in t or t.startswith(" "))]


def _trained(splitter, alphabet, special=(), **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE - 16,
        initial_alphabet=alphabet,
        special_tokens=[*_SPECIAL.values(), *special],
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT[:-60]], trainer)
    return tokenizer


def _parts(tokenizer):
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))} | _SPECIAL


def byte_level(*steps, use_regex=False, **options):
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    return _trained(pre_tokenizers.Sequence([*steps, last]), last.alphabet(), **options)


def wrapped(tokenizer):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL)


def _split_by(pattern, ignore_merges):
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer = byte_level(words, ignore_merges=ignore_merges)
    if ignore_merges:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return wrapped(tokenizer)


def _pieces():
    """Gives the parts of a SentencePiece model, which has every merge that makes a token."""
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    parts = _parts(_trained(pre_tokenizers.Metaspace(), [], fallbacks))
    vocab = parts["vocab"]
    for run in ("▁▁", "▁▁▁", "▁▁▁▁"):
        vocab.setdefault(run, len(vocab))
    halves = [(each[:cut], each[cut:]) for each in vocab for cut in range(1, len(each))]
    return parts | {"merges": [pair for pair in halves if set(pair) <= vocab.keys()]}


def _gemma():
    tokenizer = transformers.GemmaTokenizer(**_pieces(), add_bos_token=True)
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("▁▁", "▁▁▁", "\n\n")])
    return tokenizer


def _phi3():
    parts = _pieces()
    tokenizer = Tokenizer(models.BPE(parts["vocab"], parts["merges"], byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    tokenizer.add_special_tokens([AddedToken(each, rstrip=True) for each in ("</s>", "<|end|>")])
    tokenizer.add_tokens([AddedToken("<think>", rstrip=True, normalized=False)])
    return wrapped(tokenizer)


def _bert(lowercase):
    letters = sorted(set(TEXT + TEXT.lower()) - set(" \n\t🍋"))
    pieces = ["the", "The", "deck", "##ck", "camel", "##case", "123", "##45"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *pieces]
    tokens += [f"##{letter}" for letter in letters]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab, do_lower_case=lowercase)


def _kept_matches():
    return wrapped(byte_level(pre_tokenizers.Split(Regex(LLAMA3_WORDS), "removed", invert=True)))


# Each key is llama.cpp's name for that kind of tokenizer, or a model that has it.
KINDS = {
    "gpt-2": lambda: transformers.GPT2Tokenizer(**_parts(byte_level(use_regex=True))),
    "smollm": lambda: wrapped(byte_level(pre_tokenizers.Digits(True), use_regex=True)),
    "qwen2": lambda: transformers.Qwen2Tokenizer(**_parts(byte_level(use_regex=True))),
    "qwen35": lambda: transformers.Qwen3_5Tokenizer(**_parts(byte_level(use_regex=True))),
    "llama-bpe": lambda: _split_by(LLAMA3_WORDS, ignore_merges=True),
    "tekken": lambda: _split_by(TEKKEN_WORDS, ignore_merges=True),
    "gpt-4o": lambda: _split_by(O200K_WORDS, ignore_merges=True),
    "smaug-bpe": lambda: _split_by(LLAMA3_WORDS, ignore_merges=False),
    "phi-4": _kept_matches,
    "mixtral": lambda: transformers.LlamaTokenizer(**_pieces(), add_bos_token=True),
    "gemma": _gemma,
    "phi-3": _phi3,
    "bert": lambda: _bert(lowercase=True),
    "bert-cased": lambda: _bert(lowercase=False),
}
# What the export of each kind warns of.
LOSSES = {"qwen2": "NFC", "qwen35": "NFC", "mixtral": "prepend_scheme"}


@cache
def small_tokenizer(kind="gpt-2"):
    tokenizer = KINDS[kind]()
    if "<think>" not in tokenizer.get_vocab():
        tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def export_with(path, kind, model):
    """Exports a model with the small tokenizer of a kind, and expects that kind's warning."""
    lost = LOSSES.get(kind)
    with pytest.warns(tsquant.TsQuantWarning, match=lost) if lost else nullcontext():
        tsquant.export(model, path, to="gguf", tokenizer=small_tokenizer(kind))
    return path
