"""`tsquant chat`, through pipes and on a terminal."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from talkers import greedy_answer, save_talker, talker, tokenizer_with, user

CHAT = (sys.executable, "-m", "tsquant", "chat")
PATIENCE_SECONDS = 300


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def chat(run, monkeypatch):
    """Runs the command in this process. Optimizing takes seconds, so only the real ones do that."""
    monkeypatch.setattr("tsquant.cli.common.optimize_", lambda model, kv_cache: None)

    def chat(data, *arguments, **options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), newline="\n"))
        return run("chat", *arguments, **options)

    return chat


def answers(folder, texts, count, opening=()):
    model, messages = transformers.AutoModelForCausalLM.from_pretrained(folder), list(opening)
    for text in texts:
        messages.append(user(text))
        messages.append({"role": "assistant", "content": greedy_answer(model, messages, count)})
        yield messages[-1]["content"]


@pytest.mark.slow
def test_each_line_of_a_pipe_is_answered(folder):
    command = [*CHAT, folder, "--max-tokens", "8", "--system", "Be brief."]
    data = "\ufeffZwölf Fähren\r\n\r\nlemons".encode()
    result = subprocess.run(command, input=data, capture_output=True, timeout=PATIENCE_SECONDS)
    assert result.returncode == 0, result.stderr
    system = {"role": "system", "content": "Be brief."}
    expected = answers(folder, ["Zwölf Fähren", "lemons"], 8, [system])
    assert result.stdout.decode().splitlines() == list(expected)
    assert result.stderr.count(b"[Stopped at 8 tokens.") == 2
    assert b"tsquant: " not in result.stderr  # A warning would say that a module runs eagerly.


class Terminal:
    def __init__(self, *command):
        self._master, slave = pty.openpty()
        self._unread = ""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        # A background job ignores SIGINT, and the command would inherit that.
        former = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.process = subprocess.Popen(command, **streams, env=os.environ | {"TERM": "dumb"})
        signal.signal(signal.SIGINT, former)
        os.close(slave)

    def type(self, text):
        os.write(self._master, text.encode())

    def _read(self, seconds):
        if is_ready := bool(select.select([self._master], [], [], seconds)[0]):
            self._unread += os.read(self._master, 1 << 16).decode(errors="replace")
        return is_ready

    def interrupt_input(self):
        """Python's line editor misses a signal that comes just before it waits for a key."""
        for _ in range(10):
            self.process.send_signal(signal.SIGINT)
            if self._read(5):
                return
        pytest.fail("the command ignores Ctrl-C")

    def expect(self, pattern):
        while not (match := re.search(pattern, self._unread)):
            assert self._read(PATIENCE_SECONDS), self._unread
        self._unread = self._unread[match.end() :]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)


def test_ctrl_c_stops_an_answer_and_not_the_program(tmp_path, request):
    save_talker(tmp_path, says="Q ", max_position_embeddings=1 << 24)
    terminal = Terminal(*CHAT, tmp_path)
    request.addfinalizer(terminal.close)
    terminal.expect("Ctrl-D quits.\r\n> ")
    for message in ("lemons\n", "more\n"):
        terminal.type(message)
        terminal.expect("(Q *){5}")  # The answer has no end, so it must be streaming.
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect(r"\[Interrupted.\]\r\n> ")
    terminal.type("unsent")
    terminal.expect("unsent")
    terminal.interrupt_input()
    terminal.expect("Ctrl-D quits.\r\n> ")
    terminal.type("\x04")
    assert terminal.process.wait(PATIENCE_SECONDS) == 0


@pytest.mark.parametrize("data", [b"a b\nc\n", b"\xef\xbb\xbfa b\r\nc", b"\n a b \r\r\tc\n\n"])
def test_lines_are_read_however_they_were_saved(chat, folder, data):
    output = chat(data, folder, "--max-tokens", 4)
    assert output.splitlines() == list(answers(folder, ["a b", "c"], 4))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused(chat, folder, encoding):
    assert "input is not UTF-8 text" in chat("Zwölf\n".encode(encoding), folder, status=1)


def test_clear_starts_a_new_conversation(chat, folder):
    first, second, third = chat(b"a\na\n/clear\na\n", folder, "--max-tokens", 8).splitlines()
    assert first == third != second


def test_a_float_model_runs_in_the_chosen_dtype(chat, monkeypatch):
    talker().save_pretrained("plain")
    tokenizer_with().save_pretrained("plain")
    optimized = []
    monkeypatch.setattr("tsquant.cli.common.optimize_", lambda model, **_: optimized.append(model))
    assert len(chat(b"a\n", "plain", "--max-tokens", 4, "--dtype", "bfloat16")) == 5
    assert [str(model.dtype) for model in optimized] == ["torch.bfloat16"]


@pytest.mark.parametrize(
    ("character", "shown"), [("\x1b", r"\x1b"), ("\r", r"\r"), ("\x7f", r"\x7f"), ("\t", "\t")]
)
def test_control_characters_are_escaped(chat, character, shown):
    assert chat(b"a\n", save_talker("m", says=character), "--max-tokens", 2) == 2 * shown + "\n"


def test_a_full_context_fails_a_pipe(chat):
    error = chat(b"a\nb\n", save_talker("m", max_position_embeddings=32), status=1)
    assert "[Stopped, because the context of 32 tokens is full.]" in error
    assert "error: the context is full" in error


def test_a_full_context_does_not_end_a_session_on_a_terminal(chat, monkeypatch):
    lines = iter(["lemons " * 32, "a"])

    def read_line(prompt):
        if (line := next(lines, None)) is None:
            raise EOFError
        return line

    class Keyboard(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr("builtins.input", read_line)
    monkeypatch.setattr(io, "TextIOWrapper", Keyboard)
    source = save_talker("m", max_position_embeddings=32)
    assert chat(b"", source, "--max-tokens", 4).split() == list(answers(source, ["a"], 4))


def test_a_model_that_cannot_chat_is_refused(chat):
    assert "has no chat template" in chat(b"a\n", save_talker("base", template=None), status=1)
    assert "has no tokenizer" in chat(b"a\n", "float", status=1)
    assert "./absent does not exist" in chat(b"a\n", "./absent", status=1)
    talker().model.save_pretrained(headless := Path("headless"))
    tokenizer_with().save_pretrained(headless)
    assert "is a LlamaModel, not a causal language model" in chat(b"a\n", headless, status=1)
