"""Writes a tokenizer and its chat template as GGUF metadata.

llama.cpp has only a few built-in tokenizers, so each step of tokenizer.json must match one of them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import gguf
from gguf import TokenType

from tsquant.errors import warn

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each pre-tokenizer, by its splitting steps and its `ignore_merges`.
_PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((rf"{_WORDS}|\p{{N}}|{_REST}",), False): "qwen2",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_TEKKEN,), True): "tekken",
}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPACE_STEPS = (
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
)

Step = dict[str, Any]


def _unsupported(feature: str) -> ValueError:
    return ValueError(
        f"the tokenizer has {feature}, so llama.cpp would give other tokens for a text; "
        "export to 'compressed-tensors'"
    )


def _warn_of_other_tokens(feature: str) -> None:
    warn(f"GGUF cannot record {feature}, so llama.cpp gives other tokens for some texts")


def _steps(step: Step | None) -> Iterator[Step]:
    if step and step["type"] == "Sequence":
        for inner in step["pretokenizers" if "pretokenizers" in step else "normalizers"]:
            yield from _steps(inner)
    elif step:
        yield step


def _splits(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        match step:
            case {"type": "NFC"}:
                _warn_of_other_tokens("the tokenizer's Unicode normalization (NFC)")
            case {"use_regex": False, "add_prefix_space": False}:
                pass
            case {"type": "ByteLevel", "add_prefix_space": False} | {"individual_digits": True}:
                yield step["type"]
            case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                yield pattern
            case _:
                raise _unsupported(f"the step {step}")


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _describe_byte_pairs(writer: gguf.GGUFWriter, model: dict[str, Any], steps: list[Step]) -> None:
    splitter = (tuple(_splits(steps)), bool(model.get("ignore_merges")))
    if splitter not in _PRE_TOKENIZERS or all(step["type"] != "ByteLevel" for step in steps):
        raise _unsupported(f"a way to split words that is not known here, {splitter[0]}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[splitter])
    writer.add_token_merges([" ".join(pair) for pair in _merges(model)])


def _describe_pieces(
    writer: gguf.GGUFWriter, model: dict[str, Any], steps: list[Step], tokens: list[str]
) -> None:
    """Writes a SentencePiece model, whose scores are recovered from the order of the merges."""
    for step in steps:
        is_plain = step["type"] == "Metaspace" and not step["split"]
        if not is_plain and step not in _SPACE_STEPS:
            raise _unsupported(f"the step {step}")
        if step.get("prepend_scheme") == "first":
            _warn_of_other_tokens("that no space follows a special token (prepend_scheme='first')")
    if model.get("ignore_merges"):
        raise _unsupported("ignore_merges beside SentencePiece's byte pairs")
    merges = _merges(model)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(
        any(s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in steps)
    )


def _tokens(document: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    model = document["model"]
    entries = {index: (token, TokenType.NORMAL) for token, index in model["vocab"].items()}
    for added in document["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    flags = ("lstrip", "rstrip", "single_word")
    if odd := [each["content"] for each in document["added_tokens"] if any(map(each.get, flags))]:
        names = ", ".join(map(repr, odd))
        _warn_of_other_tokens(f"how each of the tokens {names} treats the text beside it")
    if max(entries) >= size:
        raise ValueError(
            f"the tokenizer has {max(entries) + 1:,} tokens, and the model only {size:,}; "
            "pass the model's own tokenizer"
        )
    for index, (token, _) in entries.items() if model.get("byte_fallback") else ():
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            entries[index] = (token, TokenType.BYTE)
        elif token == model["unk_token"]:
            entries[index] = (token, TokenType.UNKNOWN)
    listed = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [token for token, _ in listed], [kind for _, kind in listed]


def _describe_stops(writer: gguf.GGUFWriter, tokenizer: Any, stops: Any, size: int) -> None:
    """Writes the stop tokens. A chat model may have many, and GGUF has room for three."""
    listed = [tokenizer.eos_token_id, *(stops if isinstance(stops, list | tuple) else [stops])]
    stops = [stop for stop in dict.fromkeys(listed) if stop is not None and 0 <= stop < size]
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, stop in zip(adders, stops, strict=False):
        add(stop)
    if lost := [f"{i} ({tokenizer.convert_ids_to_tokens(i)!r})" for i in stops[len(adders) :]]:
        warn(
            f"GGUF has room for three stop tokens, so the file lacks eos_token_id "
            f"{', '.join(lost)}. Pass those to llama.cpp as stop strings."
        )


def _describe_templates(writer: gguf.GGUFWriter, templates: str | dict[str, str]) -> None:
    if isinstance(templates, str):
        writer.add_chat_template(templates)
        return
    # The gguf package replaces the other characters of a name, so two names could become one.
    stored = {name: re.sub("[^A-Za-z0-9]", "_", name) for name in templates}
    if len(set(stored.values()) - {""}) < len(stored):
        raise ValueError(
            f"GGUF cannot tell the chat templates {list(stored)} apart; name them with ASCII "
            "letters and digits"
        )
    if renamed := [f"{name!r} as {key!r}" for name, key in stored.items() if name != key]:
        warn(f"GGUF holds the chat template {', and '.join(renamed)}")
    writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def _describe_special_tokens(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
    for add, index in (
        (writer.add_bos_token_id, first),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        (writer.add_sep_token_id, tokenizer.sep_token_id),
        (writer.add_mask_token_id, tokenizer.mask_token_id),
    ):
        if index is not None:
            add(index)
    if tokenizer.split_special_tokens:
        _warn_of_other_tokens("split_special_tokens")
    bare, framed = (tokenizer.encode("a", add_special_tokens=each) for each in (False, True))
    if framed not in (bare, [first, *bare], [*bare, last], [first, *bare, last]):
        raise _unsupported("other tokens around a text than its first and last")
    writer.add_add_bos_token(framed[: len(bare)] != bare)
    writer.add_add_eos_token(framed[-len(bare) :] != bare)


def describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, model: Any) -> None:
    """Writes the tokenizer, and refuses or warns where llama.cpp would give other tokens."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            "a GGUF file holds its tokenizer, which must be one that has a tokenizer.json; "
            "pass tokenizer=AutoTokenizer.from_pretrained(...)"
        )
    document = json.loads(tokenizer.backend_tokenizer.to_str())
    if (kind := document["model"]["type"]) != "BPE":
        raise _unsupported(f"a {kind} model in place of byte pairs")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if value := document["model"].get(setting):
            raise _unsupported(f"{setting}={value!r}")
    tokens, kinds = _tokens(document, model.config.vocab_size)
    steps = [*_steps(document["normalizer"]), *_steps(document["pre_tokenizer"])]
    if TokenType.BYTE in kinds:
        _describe_pieces(writer, document["model"], steps, tokens)
    else:
        _describe_byte_pairs(writer, document["model"], steps)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _describe_special_tokens(writer, tokenizer)
    _describe_stops(writer, tokenizer, model.generation_config.eos_token_id, len(tokens))
    if tokenizer.chat_template:
        _describe_templates(writer, tokenizer.chat_template)
