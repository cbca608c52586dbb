"""Small tokenizers of each kind that the Llama family uses, trained on the spot."""

import json
from functools import cache

import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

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
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    trained = _trained(pre_tokenizers.Metaspace(), [], fallbacks)
    return transformers.LlamaTokenizer(**_parts(trained), add_bos_token=True)


# Each key is llama.cpp's name for that kind of tokenizer.
KINDS = {
    "gpt-2": lambda: transformers.GPT2Tokenizer(**_parts(byte_level(use_regex=True))),
    "smollm": lambda: wrapped(byte_level(pre_tokenizers.Digits(True), use_regex=True)),
    "qwen2": lambda: transformers.Qwen2Tokenizer(**_parts(byte_level(use_regex=True))),
    "llama-bpe": lambda: _split_by(LLAMA3_WORDS, ignore_merges=True),
    "tekken": lambda: _split_by(TEKKEN_WORDS, ignore_merges=True),
    "smaug-bpe": lambda: _split_by(LLAMA3_WORDS, ignore_merges=False),
    "default": _pieces,
}


@cache
def small_tokenizer(kind="gpt-2"):
    tokenizer = KINDS[kind]()
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = TEMPLATE
    return tokenizer
