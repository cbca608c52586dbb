"""`tsquant serve` in both of its modes, beside `generate` and llama.cpp's server."""

import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import openai
import torch
import transformers
from generation import Subject, generate
from harness import (
    ROUNDS,
    SMALL_MODEL,
    at_least,
    folder_or_temporary,
    in_turns,
    print_table,
    print_targets,
    seconds_of,
)

CLIENTS, TOKENS, PATIENCE_SECONDS = (1, 8), 128, 600
DIRECT, IN_TURN, BATCHING = "`generate`", "`tsquant serve`", "`--continuous-batching`"


def prompt_of(client):
    """A model goes on counting, so every answer reaches the limit."""
    return ", ".join(str(10 * client + number) for number in range(1, 9))


@contextmanager
def running(*command):
    """Starts a server on a free port of this machine, and gives a client for it."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + PATIENCE_SECONDS
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, f"this command failed: {' '.join(command)}"
                assert time.monotonic() < deadline, "the server did not start"
                with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=1):
                    break
                time.sleep(1)
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        finally:
            process.terminate()


def served_rate(client, model, clients):
    """Returns the tokens per second of all streams together, from request to last token."""

    def stream(index):
        options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        *_, last = client.completions.create(
            model=model, prompt=prompt_of(index), max_tokens=TOKENS, **options
        )
        assert last.usage.completion_tokens == TOKENS, "an answer ended early"

    with ThreadPoolExecutor(clients) as pool:
        return clients * TOKENS / seconds_of(lambda: list(pool.map(stream, range(clients))))


def run(
    llama_cpp: Path | None = None,
    keep: Path | None = None,
    model: str = SMALL_MODEL,
    rounds: int = ROUNDS,
):
    """One streaming client and eight, on the same cores. The options are those of `generation`."""
    with folder_or_temporary(keep) as folder, ExitStack() as stack:
        subject = Subject(model, folder, llama_cpp, "bfloat16")
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        tokenizer.save_pretrained(source := subject.saved())
        serve = (sys.executable, "-m", "tsquant", "serve", source)
        commands = {
            IN_TURN: (*serve, "--kv-cache", "int8"),
            BATCHING: (*serve, "--continuous-batching"),
        }
        if llama_cpp:
            options = ("-t", torch.get_num_threads(), "-np", max(CLIENTS), "-c", 8192)
            program = llama_cpp / "build/bin/llama-server"
            commands["`llama-server`"] = (program, "-m", subject.gguf(), *options)

        ids = tokenizer.encode(prompt_of(0), return_tensors="pt")
        direct = partial(generate, subject.optimized(kv_cache="int8"), ids, TOKENS, do_sample=False)
        rates = {(DIRECT, 1): lambda: TOKENS / seconds_of(direct)}
        for who, command in commands.items():
            client = stack.enter_context(running(*command))
            rates |= {(who, n): partial(served_rate, client, str(source), n) for n in CLIENTS}
        for rate in rates.values():
            rate()  # The first call of each kind records.
        rates = in_turns(rates, rounds)
    print_table(
        [f"{Path(model).name}, tokens per second", "1 client", f"{max(CLIENTS)} clients"],
        [
            [who, *(f"{rates[who, n]:.1f}" if (who, n) in rates else "" for n in CLIENTS)]
            for who in (DIRECT, *commands)
        ],
    )
    share = rates[IN_TURN, 1] / rates[DIRECT, 1]
    print_targets([at_least("One streaming client, against `generate`", share, 0.85)])
