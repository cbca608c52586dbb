"""`tsquant chat`, which talks with a language model in a terminal or through a pipe."""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from typer import Option

from tsquant.cli import common
from tsquant.integrations.transformers import sources
from tsquant.integrations.transformers.conversation import ContextFullError, Conversation
from tsquant.model.tables import printable

_CLEAR = "/clear"
_KEYS = f"Ctrl-C stops an answer, {_CLEAR} starts a new conversation, and Ctrl-D quits."
# These are the control characters but for tab and newline, and those that reorder text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MAX_TOKENS = Option(min=1, help="The longest answer.", show_default="the model's max_new_tokens")


def _note(text: str) -> None:
    common.print_text(text, sys.stderr)


def _write(text: str) -> None:
    print(_CONTROLS.sub(lambda match: printable(match[0]), text), end="", flush=True)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows lacks it, and its console edits lines by itself.
        import readline  # noqa: F401
    _note(_KEYS)
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            _note(f"\n{_KEYS}")
        except EOFError:
            print()
            return


def _messages(is_terminal: bool) -> Iterator[str]:
    """Yields each line of the standard input that is not blank."""
    encoding = None if is_terminal else "utf-8-sig"
    sys.stdin.reconfigure(encoding=encoding, errors="strict", newline=None)  # type: ignore[union-attr]
    try:
        yield from filter(None, map(str.strip, _typed_lines() if is_terminal else sys.stdin))
    except UnicodeDecodeError as error:
        raise ValueError(f"the input is not {error.encoding.upper()} text: {error}") from None


def _answer(conversation: Conversation, message: str) -> None:
    """Prints an answer. Ctrl-C raises nothing meanwhile, as that could leave a step half done."""
    previous = signal.signal(signal.SIGINT, lambda *_: conversation.interrupt())
    try:
        ending = conversation.answer(message, _write)
        print(flush=True)
        if ending == "interrupted":
            _note("[Interrupted.]")
        elif ending == "length":
            _note(f"[Stopped at {conversation.max_tokens:,} tokens. --max-tokens sets this limit.]")
        elif ending == "context":
            _note(f"[Stopped, because the context of {conversation.context:,} tokens is full.]")
    finally:
        signal.signal(signal.SIGINT, previous)


def chat(
    model: common.LanguageModelArgument,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, _MAX_TOKENS] = None,
    dtype: common.DTypeFlag = common.DType.auto,
    kv_cache: common.KvCacheFlag = None,
) -> None:
    """Talk with a language model. Each line, typed or piped, is one message."""
    sources.load_config(model)  # A wrong name raises here, and not as a missing tokenizer.
    tokenizer = sources.require_tokenizer(model)
    if not tokenizer.chat_template:
        raise ValueError(
            f"{model} has no chat template, so it cannot hold a conversation. Use its instruct "
            "version, or continue plain text with `tsquant serve` and /v1/completions."
        )
    optimized = common.load_language_model(model, dtype, kv_cache)
    conversation = Conversation(optimized, tokenizer, system, max_tokens)
    is_terminal = sys.stdin.isatty()
    for message in _messages(is_terminal):
        if message == _CLEAR:
            conversation.clear()
            continue
        try:
            _answer(conversation, message)
        except ContextFullError as error:
            advice = f"{error}. Send a shorter message, or {_CLEAR} to start anew."
            if not is_terminal:
                raise ValueError(advice) from None
            _note(f"error: {advice}")
