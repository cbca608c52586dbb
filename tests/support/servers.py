"""Runs `tsquant serve` in a real process, with the real `openai` client."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
import transformers

PATIENCE_SECONDS = 300
needs_the_server = pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 25),
    reason="serve refuses this Transformers, as test_an_old_transformers_is_refused shows",
)


@contextmanager
def running(source, *flags):
    command = [sys.executable, "-m", "tsquant", "serve", source, "--port", "0", *flags]
    log = Path(source) / "log.txt" if Path(source).is_dir() else Path(f"{source}.log")
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            address = re.search(r"(http://\S+)/v1", process.stdout.readline())
            assert address, log.read_text()
            options = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE_SECONDS}
            with openai.OpenAI(base_url=address[0], **options) as client:
                children = psutil.Process(process.pid).children()
                yield SimpleNamespace(
                    client=client,
                    url=address[1],
                    name=source,
                    flags=flags,
                    process=process,
                    engine=max(children, key=lambda child: child.memory_info().rss),
                    log=log,
                )
        finally:
            process.kill()
