"""The ways in which llama.cpp splits a text into words before it merges byte pairs.

A file gives only the name of one. The patterns here are spelled as in the models' tokenizer.json,
so that reading can build a tokenizer from them, and writing can recognize one.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each one splits the pieces that the one before has left.
    ignore_merges: bool = False  # Whether a word that is in the vocabulary is taken whole.
    adds_bos: bool = False  # What llama.cpp assumes if the file does not say.


# These two are what the steps ByteLevel and Digits of a tokenizer.json split by.
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_DIGITS = r"\p{N}{1,3}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _whole_words(digits: str, letter: str = r"\p{L}", no_symbol: str = r"\s\p{L}\p{N}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{digits}| ?[^{no_symbol}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = _whole_words(_DIGITS)
_QWEN35 = _whole_words(DIGIT, r"[\p{L}\p{M}]", r"\s\p{L}\p{M}\p{N}")
_CHINESE_AND_KOREAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# The names that llama.cpp has for each pre-tokenizer. The first is the one that is written.
_NAMES = {
    PreTokenizer((GPT2_WORDS,)): "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion a.x-4.0 "
    "exaone4 granite-docling",
    PreTokenizer((DIGIT, GPT2_WORDS)): "smollm starcoder refact command-r codeshell exaone "
    "minerva-7b mellum2",
    PreTokenizer((_whole_words(DIGIT),)): "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo "
    "solar-open",
    PreTokenizer((_QWEN35,)): "qwen35",
    PreTokenizer((_LLAMA3,), True, True): "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 "
    "midm-2.0",
    PreTokenizer((_LLAMA3,)): "smaug-bpe dbrx chatglm-bpe",
    PreTokenizer((_cased_words(DIGIT),), True, True): "tekken",
    PreTokenizer((_cased_words(_DIGITS, f"{_CONTRACTION}?"),)): "gpt-4o llama4 kanana2 minimax-m2",
    PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CHINESE_AND_KOREAN, DIGIT)
    ): "deepseek-coder",
    PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")): "default",
}
PRE_TOKENIZERS = {name: each for each, names in _NAMES.items() for name in names.split()}
