"""Runs Transformers' OpenAI-compatible server around one optimized model.

server      builds the application, with only the routes that generate text.
handlers    refuses requests that are malformed, or that the server would partly ignore.
engine      loads the model in the process that Transformers starts for it.
stops       cuts an answer off before its stop sequence.
batching    sets up continuous batching in that process.
pages       lets its steps be replayed.

These rely on private modules of Transformers and on the `serve` extra, so call `require_server`
before importing them.
"""

from importlib.util import find_spec

import transformers

_PACKAGES = ("fastapi", "openai", "pydantic", "uvicorn")
# The server was rewritten for this version, and earlier ones lack the classes that are used here.
_OLDEST = (5, 25)


def require_server() -> None:
    """Raises unless the requirements of the `serve` extra are installed."""
    missing = [name for name in _PACKAGES if not find_spec(name)]
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        missing.append("'transformers>={}.{}'".format(*_OLDEST))
    if missing:
        raise ImportError(f"serve needs the extra tsquant[serve]: pip install {' '.join(missing)}")
