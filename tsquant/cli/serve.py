"""`tsquant serve`, which puts an optimized model behind Transformers' OpenAI-compatible server."""

import socket
import sys
from functools import partial
from ipaddress import ip_address
from typing import Annotated

from typer import Option

from tsquant.cli import common
from tsquant.integrations.transformers.serving import require_server

_HOST = Option(help="The address to listen on. The default admits only this machine.")
_PORT = Option(min=0, max=65535, help="The port to listen on, or 0 for any free one.")
_BATCHING = Option("--continuous-batching", help="Answer requests together, and not in turn.")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, a token could wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _announce(model: str, listener: socket.socket) -> None:
    host, port, *_ = listener.getsockname()
    if not ip_address(host).is_loopback:
        common.print_text("Anyone who reaches this address can use the model.", sys.stderr)
    host = f"[{host}]" if listener.family == socket.AF_INET6 else host
    common.print_text(f"Serving {model} at http://{host}:{port}/v1 (Ctrl-C quits)")
    sys.stdout.flush()


def serve(
    model: common.LanguageModelArgument,
    host: Annotated[str, _HOST] = "127.0.0.1",
    port: Annotated[int, _PORT] = 8000,
    continuous_batching: Annotated[bool, _BATCHING] = False,
    dtype: common.DTypeFlag = common.DType.auto,
    kv_cache: common.KvCacheFlag = None,
) -> None:
    """Serve one language model through an OpenAI-compatible API."""
    if continuous_batching and kv_cache:
        raise ValueError(
            "--continuous-batching builds its own paged cache, which --kv-cache cannot quantize. "
            "Leave out one of them."
        )
    require_server()
    from tsquant.integrations.transformers.serving.server import run_server

    load = partial(common.load_language_model, model, dtype, kv_cache)
    with _listen(host, port) as listener:  # A busy port is reported before the model loads.
        run_server(model, load, continuous_batching, listener, partial(_announce, model, listener))
