"""Brings conversations, as datasets save them, into the form that Transformers documents."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tsquant.errors import naming

Message = dict[str, Any]

# The standard roles, and their names in ShareGPT and in OpenAI's older format.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
}
_MEDIA = ("image", "audio", "video", "file")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass
class Conversation:
    """Every content is a string, and the arguments of every tool call are a dict."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    # The kinds of parts that were left out because they are not text.
    media: set[str] = field(default_factory=set)
    has_unread_tools: bool = False


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def excerpt(value: object) -> str:
    text = as_json(value)
    return text if len(text) <= 80 else f"{text[:80]}…"


def join(pieces: Iterable[str]) -> str:
    """Concatenates pieces of text, with a line break where two words would run together."""
    joined: list[str] = []
    for piece in filter(None, pieces):
        if joined and not (joined[-1][-1].isspace() or piece[0].isspace()):
            joined.append("\n")
        joined.append(piece)
    return "".join(joined)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and (
        {"role", "content"} <= value.keys() or {"from", "value"} <= value.keys()
    )


def _decoded(value: object, name: str) -> Any:
    """Datasets often save a nested value as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}: not valid JSON ({error.msg}): {excerpt(value)}") from None


def _items(value: object, name: str) -> list[Any]:
    value = _decoded(value or [], name) or []
    return value if isinstance(value, list) else [value]


def _function(entry: object, name: str) -> dict[str, Any]:
    """A tool or a call of one, with its function under "function"."""
    match _decoded(entry, name):
        case {"function": {"name": str()}} as nested:
            return {"type": "function"} | {k: v for k, v in nested.items() if v is not None}
        case {"name": str()} as flat:
            outer = {key: flat.pop(key) for key in ("id", "type") if key in flat}
            return outer | {"type": "function", "function": flat}
    raise ValueError(f'{name} has no "name": {excerpt(entry)}')


def _call(entry: object) -> dict[str, Any]:
    call = _function(entry, "a tool call")
    function = call["function"]
    given = function.pop("parameters", None) or function.get("arguments") or {}
    function["arguments"] = _decoded(given, "the arguments of a tool call")
    if not isinstance(function["arguments"], dict):
        raise ValueError(f"the arguments of a tool call are not an object: {excerpt(given)}")
    return call


def _text_of_part(part: Any, media: set[str]) -> str | None:
    """Gives None for a value that is no part of a message."""
    match part:
        case str():
            return part
        case {"type": str(kind)} if found := [each for each in _MEDIA if each in kind.split("_")]:
            media.update(found)
            return ""
        case {"type": "text" | "input_text" | "output_text"} if "text" in part:
            return "" if part["text"] is None else _text_of_part(part["text"], media)
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"text": str(text)} if len(part) == 1:
            return text
    return None


def _content(value: object, role: str, media: set[str]) -> str:
    parts = value if isinstance(value, list) else [value]
    texts = [_text_of_part(part, media) for part in parts]
    if role == "tool" and (None in texts or isinstance(value, dict)):
        return as_json(value)
    if None not in texts:
        return join(text or "" for text in texts)
    raise ValueError(f"expected text or a text part, but got {excerpt(parts[texts.index(None)])}")


def _message(entry: Any, media: set[str]) -> Message | None:
    """Gives None for a message whose content is null, and which has nothing else to say."""
    match entry:
        case {"role": str(role)} if entry.keys() & {"content", "tool_calls", "function_call"}:
            key = "content"
        case {"from": str(role), "value": _}:
            key = "value"
        case _:
            raise ValueError(f'expected a "role" and a "content", but got {excerpt(entry)}')
    # Templates ask whether a key is there, and tables fill the keys that a row lacks with null.
    message = {k: v for k, v in entry.items() if v is not None and k not in ("role", "from")}
    content = message.pop(key, message.pop("refusal", None))
    calls = _items(message.pop("tool_calls", None), "tool_calls")
    calls += _items(message.pop("function_call", None), "function_call")
    if role == "function_call":
        role, calls, content = "assistant", _items(content, "a tool call"), None
    if content is None and not calls and not any(map(message.get, REASONING_KEYS)):
        return None
    message["role"] = role = _ROLES.get(role.strip().lower(), role)
    message["content"] = "" if content is None else _content(content, role, media)
    return message | ({"tool_calls": [_call(each) for each in calls]} if calls else {})


def read_conversation(entries: object, tools: object = None, system: object = None) -> Conversation:
    """Takes messages in OpenAI's or ShareGPT's form, and the record's tools and system prompt."""
    conversation = Conversation([])
    try:
        conversation.tools = [_function(each, "a tool") for each in _items(tools, "tools")]
    except ValueError:  # Datasets also keep bare names or notes under this key.
        conversation.has_unread_tools = True
    for number, entry in enumerate(_items(entries, "the messages"), 1):
        with naming(f"message {number}"):
            if message := _message(entry, conversation.media):
                conversation.messages.append(message)
    if system and isinstance(system, str | list | dict) and conversation.messages:
        content = _content(system, "system", conversation.media)
        if conversation.messages[0]["content"] != content:
            conversation.messages.insert(0, {"role": "system", "content": content})
    return conversation
