"""Writes the rules by which a tokenizer splits a text: byte pairs, SentencePiece or WordPiece.

llama.cpp has only a few built-in tokenizers, so each step of tokenizer.json must match one of them.
"""

import re
from collections.abc import Iterator
from typing import Any

import gguf
from gguf import TokenType
from tokenizers.models import BPE

from tsquant.errors import warn
from tsquant.interop.gguf.pretokenizers import DIGIT, GPT2_WORDS, PRE_TOKENIZERS
from tsquant.interop.gguf.tokenizer import LOWERCASE_KEY, SPACE, STRIP_ACCENTS_KEY

Step = dict[str, Any]
Entry = tuple[str, TokenType]

_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def unsupported(feature: str) -> ValueError:
    return ValueError(
        f"the tokenizer has {feature}, so llama.cpp would give other tokens for a text; "
        "export to 'compressed-tensors'"
    )


def warn_of_other_tokens(feature: str) -> None:
    warn(f"GGUF cannot record {feature}, so llama.cpp gives other tokens for some texts")


def _steps(step: Step | None) -> Iterator[Step]:
    if step and step["type"] == "Sequence":
        for inner in step["pretokenizers" if "pretokenizers" in step else "normalizers"]:
            yield from _steps(inner)
    elif step:
        yield step


def _patterns(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        match step:
            case {"type": "NFC"}:
                warn_of_other_tokens("the tokenizer's Unicode normalization (NFC)")
            case {"use_regex": False, "add_prefix_space": False}:
                pass
            case {"type": "ByteLevel", "add_prefix_space": False}:
                yield GPT2_WORDS
            case {"individual_digits": True}:
                yield DIGIT
            case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                yield pattern.replace("\r", r"\r").replace("\n", r"\n")
            # Beside ByteLevel alone, each known pattern matches all of a text, and removes nothing.
            case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True} if (
                pattern.endswith(r"|\s+")
            ):
                yield pattern
            case _:
                raise unsupported(f"the step {step}")


def _merges(model: dict[str, Any]) -> list[Any]:
    return [tuple(each.split(" ") if isinstance(each, str) else each) for each in model["merges"]]


def _warn_if_merges_miss_a_word(model: dict[str, Any], entries: list[Entry]) -> None:
    """Warns if `ignore_merges` matters, which is when the merges alone miss some token."""
    merging = BPE(model["vocab"], _merges(model))
    words = (token for token, kind in entries if kind == TokenType.NORMAL)
    if missed := next((word for word in words if len(merging.tokenize(word)) > 1), None):
        setting = f"ignore_merges={bool(model.get('ignore_merges'))}"
        warn_of_other_tokens(f"{setting} for this pre-tokenizer, which matters for {missed!r}")


def _describe_byte_pairs(
    writer: gguf.GGUFWriter,
    model: dict[str, Any],
    steps: list[Step],
    entries: list[Entry],
    hint: str | None,
) -> None:
    patterns, ignores = tuple(_patterns(steps)), bool(model.get("ignore_merges"))
    names = [name for name, each in PRE_TOKENIZERS.items() if each.patterns == patterns]
    if not names or all(step["type"] != "ByteLevel" for step in steps):
        raise unsupported(f"a way to split words that is not known here, {patterns}")
    if not (exact := [name for name in names if PRE_TOKENIZERS[name].ignore_merges == ignores]):
        _warn_if_merges_miss_a_word(model, entries)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(hint if hint in exact else (exact or names)[0])
    writer.add_token_merges([" ".join(pair) for pair in _merges(model)])


def _check_sentence_piece_steps(steps: list[Step]) -> None:
    for index, step in enumerate(steps):
        match step:
            case {"type": "Metaspace", "split": False, "replacement": space} if space == SPACE:
                if step["prepend_scheme"] == "first":
                    warn_of_other_tokens(
                        "that no space follows a special token (prepend_scheme='first')"
                    )
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if (
                _REPLACE_SPACES in steps[:index]
            ):
                pass  # Gemma splits at spaces when none are left.
            case _ if step not in (_PREPEND_SPACE, _REPLACE_SPACES):
                raise unsupported(f"the step {step}")


def _describe_sentence_pieces(
    writer: gguf.GGUFWriter, model: dict[str, Any], steps: list[Step], entries: list[Entry]
) -> list[Entry]:
    """Writes a SentencePiece model, whose scores are recovered from the order of the merges."""
    _check_sentence_piece_steps(steps)
    if model.get("ignore_merges"):
        raise unsupported("ignore_merges beside SentencePiece's byte pairs")
    merges = _merges(model)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token, _ in entries])
    writer.add_add_space_prefix(
        any(s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in steps)
    )

    def respell(token: str, kind: TokenType) -> Entry:
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return token, TokenType.BYTE
        if token == model["unk_token"]:
            return token, TokenType.UNKNOWN
        # llama.cpp finds and prints a user-defined token as it is spelled, so its spaces must be
        # real ones. Gemma's runs of spaces are also what merges give, and so can be normal tokens.
        if kind == TokenType.USER_DEFINED and SPACE in token:
            return (
                (token, TokenType.NORMAL) if token in ranks else (token.replace(SPACE, " "), kind)
            )
        return token, kind

    return [respell(*entry) for entry in entries]


def _describe_word_pieces(
    writer: gguf.GGUFWriter, model: dict[str, Any], steps: list[Step], entries: list[Entry]
) -> list[Entry]:
    match steps:
        case [
            {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True} as step,
            {"type": "BertPreTokenizer"},
        ]:
            lowercase, strips = step["lowercase"], step["strip_accents"]
        case _:
            raise unsupported(f"other steps before WordPiece than BERT's, {steps}")
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    writer.add_bool(LOWERCASE_KEY, lowercase)
    writer.add_bool(STRIP_ACCENTS_KEY, lowercase if strips is None else strips)
    prefix = model["continuing_subword_prefix"]

    def respell(token: str) -> str:
        # GGUF marks the pieces that begin a word, and WordPiece marks the others.
        continues = token.startswith(prefix) and token != prefix
        return token.removeprefix(prefix) if continues else SPACE + token

    return [(respell(t) if kind == TokenType.NORMAL else t, kind) for t, kind in entries]


def describe_model(
    writer: gguf.GGUFWriter, document: dict[str, Any], entries: list[Entry], hint: str | None
) -> list[Entry]:
    """Writes the rules of a tokenizer.json, and returns its tokens as llama.cpp spells them.

    llama.cpp has many names for some pre-tokenizers, and `hint` is the one to prefer.
    """
    model = document["model"]
    steps = [*_steps(document["normalizer"]), *_steps(document["pre_tokenizer"])]
    if model["type"] == "WordPiece":
        return _describe_word_pieces(writer, model, steps, entries)
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if value := model.get(setting):
            raise unsupported(f"{setting}={value!r}")
    if model.get("byte_fallback") and "<0x00>" in model["vocab"]:
        return _describe_sentence_pieces(writer, model, steps, entries)
    _describe_byte_pairs(writer, model, steps, entries, hint)
    return entries
