"""Renders a conversation with a chat template, without letting the template drop any text.

Templates accept different message forms, and most print nothing, or a Python repr, for others.
So each form is first tried with a marker in place of every piece of text.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from tsquant.cli.texts.conversations import REASONING_KEYS, Conversation, Message, as_json, join

_LOST_REASONING = "the chat template leaves out the reasoning of some messages"
_MARKER = "tsquant{}marker"
# This matches the Python repr of a tool call's arguments, or of a part of a message.
_GARBLED = re.compile(r"""\{'tsquant\d+marker': |["']text["'], ["']text["']: """)


def _with_string_arguments(message: Message) -> Message:
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = as_json(call["function"]["arguments"])
    return message


def _with_calls_as_text(message: Message) -> Message:
    calls = [as_json(call["function"]) for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": join([message["content"], *calls])}


def _alternating(messages: Iterable[Message]) -> list[Message]:
    """Assigns every role but the assistant's to the user, and merges neighbours of one role."""
    turns = groupby(messages, lambda each: "assistant" if each["role"] == "assistant" else "user")
    return [
        {"role": role, "content": join(each["content"] for each in turn)} for role, turn in turns
    ]


def _string_forms(conversation: Conversation) -> Iterator[tuple[list[Message], Any]]:
    """Yields messages and tools, from the richest form to the one that every template takes."""
    messages, tools = conversation.messages, conversation.tools
    variants = [(messages, tools or None)]
    if tools:
        first, *rest = messages
        listed = join([*map(as_json, tools), first["content"]])
        variants.append(([first | {"content": listed}, *rest], None))
    for rewrite in (dict, _with_string_arguments, _with_calls_as_text):
        for messages, given_tools in variants:
            yield list(map(rewrite, messages)), given_tools
    for messages, given_tools in variants:
        yield _alternating(map(_with_calls_as_text, messages)), given_tools


def _forms(conversation: Conversation) -> Iterator[tuple[list[Message], Any]]:
    """Yields each form twice, since some templates take content only as a list of parts."""
    for messages, tools in _string_forms(conversation):
        yield messages, tools
        yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages], tools


def _marked(conversation: Conversation) -> tuple[Conversation, dict[str, str]]:
    """Returns a copy that has markers in place of text, and the text of each marker."""
    marked, names = copy.deepcopy(conversation), dict[str, str]()

    def mark(name: str) -> str:
        names[marker := _MARKER.format(len(names))] = name
        return marker

    for tool in marked.tools:
        tool["function"]["name"] = mark("the tools")
    for number, message in enumerate(marked.messages, 1):
        if message["content"].strip():
            message["content"] = mark(f"message {number}")
        for call in message.get("tool_calls", ()):
            name = f"a tool call in message {number}"
            call["function"] |= {"name": mark(name), "arguments": {mark(name): mark(name)}}
    return marked, names


def _thoughts(message: Message) -> Iterator[str]:
    yield from (message[key] for key in REASONING_KEYS if isinstance(message.get(key), str))
    yield message["content"].rpartition("</think>")[0].rpartition("<think>")[2]


def render(conversation: Conversation, tokenizer: Any) -> str:
    """Returns the text. Reasoning that the template drops, as many do, is noted as an omission."""
    if not tokenizer.chat_template:
        raise ValueError("it holds messages, but the tokenizer has no chat template")
    marked, names = _marked(conversation)
    causes = []
    for probe, form in zip(_forms(marked), _forms(conversation), strict=True):
        try:
            shown, text = (
                tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
                for messages, tools in (probe, form)
            )
        except Exception as error:  # A template is a program, which can fail in any way.
            causes.append(f"refuses it: {error}")
            continue
        if lost := [name for marker, name in names.items() if marker not in shown]:
            causes.append(f"leaves out {lost[0]}")
        elif _GARBLED.search(shown):
            causes.append("prints Python objects in place of its text")
        else:
            thoughts = (each for message in conversation.messages for each in _thoughts(message))
            if any(thought.strip() not in text for thought in thoughts):
                conversation.omissions.add(_LOST_REASONING)
            return text
    raise ValueError(f"the chat template {causes[0]}")
