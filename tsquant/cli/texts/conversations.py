"""Converts conversations from the forms that datasets use to Transformers' chat format."""

import json
from collections.abc import Iterable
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
_MEDIA = {"image", "audio", "video", "file"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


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
    """Decodes a string as JSON, which is how datasets often save a nested value."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}: not valid JSON ({error.msg}): {excerpt(value)}") from None


def _items(value: object, name: str) -> list[Any]:
    value = _decoded(value or [], name) or []
    return value if isinstance(value, list) else [value]


def _function(entry: object, name: str) -> dict[str, Any]:
    """Returns a tool or a tool call in the nested form, with its details under "function"."""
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


class Conversation:
    """A chat whose contents are strings, and whose tool calls have dicts of arguments.

    It takes messages in OpenAI's or ShareGPT's form, and a record's tools and system prompt.
    """

    def __init__(self, entries: object, tools: object = None, system: object = None) -> None:
        self.messages: list[Message] = []
        self.tools: list[dict[str, Any]] = []
        self.omissions: set[str] = set()  # A warning for each kind of thing that is left out.
        try:
            self.tools = [_function(each, "a tool") for each in _items(tools, "tools")]
        except ValueError:  # Datasets also keep bare names or notes under this key.
            self.omissions.add('tools are left out unless each is a JSON object with a "name"')
        for number, entry in enumerate(_items(entries, "the messages"), 1):
            with naming(f"message {number}"):
                self._add_message(entry)
        if system and isinstance(system, str | list | dict) and self.messages:
            content = self._content(system, "system")
            if self.messages[0]["content"] != content:
                self.messages.insert(0, {"role": "system", "content": content})

    def _text_of_part(self, part: Any) -> str | None:
        """Returns the text in one part of a message's content, or None if it is no known part."""
        match part:
            case str():
                return part
            case {"type": str(kind)} if media := _MEDIA.intersection(kind.split("_")):
                for name in media:
                    self.omissions.add(f"{name} parts are left out, since only text is read")
                return ""
            case {"type": "text" | "input_text" | "output_text"} if "text" in part:
                return "" if part["text"] is None else self._text_of_part(part["text"])
            case {"type": "refusal", "refusal": str(text)}:
                return text
            case {"text": str(text)} if len(part) == 1:
                return text
        return None

    def _content(self, value: object, role: str) -> str:
        parts = value if isinstance(value, list) else [value]
        texts = [self._text_of_part(part) for part in parts]
        if role == "tool" and (None in texts or isinstance(value, dict)):
            return as_json(value)
        if None not in texts:
            return join(text or "" for text in texts)
        unknown = parts[texts.index(None)]
        raise ValueError(f"expected text or a text part, but got {excerpt(unknown)}")

    def _pop_calls(self, message: Message, key: str) -> list[Any]:
        value = message.pop(key, None)
        if str(value).lstrip().startswith(("[", "{")):  # It is a list or a dict, or their JSON.
            return _items(value, key)
        if value and str(value).strip().lower() not in ("none", "null"):
            self.omissions.add(f"{key} is left out unless it holds JSON objects")
        return []

    def _add_message(self, entry: Any) -> None:
        """Appends a message, unless it has no content, tool call or reasoning."""
        match entry:
            case {"role": str(role)} if entry.keys() & {"content", "tool_calls", "function_call"}:
                key = "content"
            case {"from": str(role), "value": _}:
                key = "value"
            case _:
                raise ValueError(f'expected a "role" and a "content", but got {excerpt(entry)}')
        # Drop null values: tabular datasets add them, and templates test only whether a key exists.
        message = {k: v for k, v in entry.items() if v is not None and k not in ("role", "from")}
        content = message.pop(key, message.pop("refusal", None))
        calls = self._pop_calls(message, "tool_calls") + self._pop_calls(message, "function_call")
        if role == "function_call":
            role, calls, content = "assistant", _items(content, "a tool call"), None
        if content is None and not calls and not any(map(message.get, REASONING_KEYS)):
            return
        message["role"] = role = _ROLES.get(role.strip().lower(), role)
        message["content"] = "" if content is None else self._content(content, role)
        if calls:
            message["tool_calls"] = [_call(each) for each in calls]
        self.messages.append(message)
