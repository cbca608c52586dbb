"""Reads a text or JSON dataset as windows of tokens. Only the start of a large file is read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from tsquant.cli.texts.conversations import Conversation, excerpt, is_message, join
from tsquant.cli.texts.records import read_records
from tsquant.cli.texts.templates import render
from tsquant.errors import naming, warn

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_CHARACTERS_PER_TOKEN = 32
_MAX_EMPTY_RECORDS = 100_000
_CHAT_KEYS = ("messages", "conversations", "conversation")
# Datasets keep a request and its answer under these pairs of keys.
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)


def _string(record: dict[str, Any], key: str) -> str:
    if not isinstance(value := record.get(key), str | None):
        raise ValueError(f'"{key}" is not a string: {excerpt(value)}')
    return value or ""


def _exchange(record: dict[str, Any], request: str, answer: str) -> list[dict[str, str]]:
    """Returns the messages of a record in Alpaca's form, starting with those under "history"."""
    history = record.get("history") or []
    if not (
        isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history)
    ):
        raise ValueError(f'"history" is not a list of pairs: {excerpt(history)}')
    request_keys = dict.fromkeys((request, "input", "context"))
    last = [join(_string(record, key) for key in request_keys), _string(record, answer)]
    return [
        {"role": role, "content": content}
        for pair in (*history, last)
        for role, content in zip(("user", "assistant"), pair, strict=True)
        if content
    ]


def _document(record: object, has_template: bool) -> str | Conversation:
    """Returns the text or the conversation that a record contains, which may be empty."""
    if record is None or isinstance(record, str):
        return record or ""
    if isinstance(record, list):
        return Conversation(record)
    if not isinstance(record, dict):
        raise ValueError(f"expected a string or an object, but got {excerpt(record)}")
    if isinstance(text := record.get("text"), str) and text.strip():
        return text
    tools = record.get("tools") or record.get("functions")
    system = record.get("system") or record.get("system_prompt")
    for key in _CHAT_KEYS:
        if record.get(key):
            return Conversation(record[key], tools, system)
    if record.keys() == {"prompt"} or record.keys() >= {"prompt", "completion"}:
        halves = [record[key] for key in ("prompt", "completion") if record.get(key)]
        if halves and all(isinstance(half, list) for half in halves):
            return Conversation([each for half in halves for each in half], tools, system)
        return join(_string(record, key) for key in ("system", "prompt", "completion"))
    for request, answer in _PAIRS:
        if request in record and answer in record:
            chat = Conversation(_exchange(record, request, answer), tools, system)
            is_chat = has_template or chat.tools
            return chat if is_chat else join(message["content"] for message in chat.messages)
    if record.keys() & {"text", *_CHAT_KEYS} or not any(record.values()):
        return _string(record, "text")
    raise ValueError(
        'expected a string, an object with "text" or "messages", or one with a pair such as '
        f'"prompt" and "completion", but its keys are {excerpt(list(record))}'
    )


def _text_of(record: object, tokenizer: Any) -> tuple[str, set[str]]:
    """Returns the text of a record, and a warning for each kind of thing that it leaves out."""
    document = _document(record, bool(tokenizer.chat_template))
    if isinstance(document, str):
        return document, set()
    text = render(document, tokenizer) if document.messages else ""
    has_text = any(value for m in document.messages for key, value in m.items() if key != "role")
    return text if has_text else "", document.omissions


def _documents(file: TextIO, tokenizer: Any, characters: int) -> Iterator[str]:
    reported: set[str] = set()
    empty = 0
    for place, record in read_records(file, is_message):
        with naming(place):
            try:
                text, omissions = _text_of(record, tokenizer)
                text.encode()  # Raises for a lone surrogate, which tokenizers reject.
            except UnicodeEncodeError as error:
                raise ValueError(f"{text[error.start]!a} is not UTF-8 text") from None
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            empty = 0 if text.strip() else empty + 1
            if empty > _MAX_EMPTY_RECORDS:
                raise ValueError(f"more than {_MAX_EMPTY_RECORDS:,} records in a row hold no text")
        for omission in sorted(omissions - reported):
            warn(f"{file.name}: {omission} (first on {place}).")
        reported |= omissions
        if not empty:
            yield text[:characters]
            if (characters := characters - len(text)) <= 0:
                return


def _read(path: Path, tokenizer: Any, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() in _JSON_SUFFIXES:
                text = "\n\n".join(_documents(file, tokenizer, characters))
            else:
                text = file.read(characters)
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise ValueError("it holds no text")
    return text


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the tokenizer puts before and after any text."""
    bare, framed = (tokenizer("a", add_special_tokens=add).input_ids for add in (False, True))
    start = framed.index(bare[0])
    return framed[:start], framed[start + len(bare) :]


def read_windows(path: Path, tokenizer: Any, count: int, length: int) -> Tensor:
    """Returns up to `count` rows of `length` tokens, or one shorter row if the text is short."""
    before, after = _special_tokens(tokenizer)
    width = max(1, length - len(before) - len(after))
    with naming(str(path)):
        text = _read(path, tokenizer, count * length * _MAX_CHARACTERS_PER_TOKEN)
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if len(ids) < 2:
            raise ValueError("it holds fewer than 2 tokens")
    starts = range(0, max(1, len(ids) - width + 1), width)[:count]
    return torch.tensor([before + ids[start : start + width] + after for start in starts])
