"""From a text or JSON Lines file to windows of tokens. Only the start of a large file is read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
from jinja2 import TemplateError
from torch import Tensor

from tsquant.errors import naming

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MOST_CHARACTERS_PER_TOKEN = 32
_MAX_LINE_CHARACTERS = 1 << 24


def _text_of(record: object, tokenizer: Any) -> str:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            if not tokenizer.chat_template:
                raise ValueError("it holds messages, but the tokenizer has no chat template")
            try:
                return tokenizer.apply_chat_template(messages, tokenize=False)
            except TemplateError as error:
                raise ValueError(f"the chat template refuses it: {error}") from None
    raise ValueError(
        'expected a string, an object with "text", or one with "messages", '
        'each of which has a "role" and a "content"'
    )


def _is_message(message: object) -> bool:
    match message:
        case {"role": str(), "content": str()}:
            return True
    return False


def _documents(file: TextIO, tokenizer: Any, characters: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
        if not line.strip():
            continue
        with naming(f"line {number}"):
            if len(line) == _MAX_LINE_CHARACTERS:
                raise ValueError(f"it is longer than {_MAX_LINE_CHARACTERS:,} characters")
            try:
                text = _text_of(json.loads(line), tokenizer)
            except (json.JSONDecodeError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise ValueError(f"not valid JSON ({cause}); put one record on each line") from None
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
        text.encode()  # JSON can spell half of a character, which no tokenizer takes.
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise ValueError("it holds no text")
    return text


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before and after any text."""
    bare, framed = (tokenizer("a", add_special_tokens=add).input_ids for add in (False, True))
    start = framed.index(bare[0])
    return framed[:start], framed[start + len(bare) :]


def read_windows(path: Path, tokenizer: Any, count: int, length: int) -> Tensor:
    """Up to `count` whole windows from the start of a file. A text shorter than one is one."""
    before, after = _special_tokens(tokenizer)
    width = max(1, length - len(before) - len(after))
    with naming(str(path)):
        text = _read(path, tokenizer, count * length * _MOST_CHARACTERS_PER_TOKEN)
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if len(ids) < 2:
            raise ValueError("it holds fewer than 2 tokens")
    starts = range(0, max(1, len(ids) - width + 1), width)[:count]
    return torch.tensor([before + ids[start : start + width] + after for start in starts])
