"""Builds Transformers' application around one model, and runs it."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import freeze_garbage_collector

from tsquant.integrations.transformers.serving.engine import OneModel
from tsquant.integrations.transformers.serving.handlers import Chats, Completions, Responses
from tsquant.model.tables import printable

# Transformers' other routes load and unload models, or need other kinds of model.
_ROUTES = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health"}
_SECONDS_TO_FINISH = 5


async def _refuse(request: Any, error: Exception) -> JSONResponse:
    """Answers a bad request in the form that OpenAI's clients read."""
    status, message = 400, str(error)
    if isinstance(error, RequestValidationError):
        message = "the body must be a JSON object, sent as application/json"
    elif isinstance(error, HTTPException):
        status, message = 400 if error.status_code == 422 else error.status_code, error.detail
    body = {"message": printable(message), "type": "invalid_request_error"}
    return JSONResponse({"error": body}, status)


def _application(manager: OneModel) -> Any:
    state = manager.generation_state
    handlers: Any = [kind(manager, state) for kind in (Chats, Completions, Responses)]
    app: Any = build_server(manager, *handlers, *[None] * 2)
    app.router.routes[:] = [route for route in app.routes if route.path in _ROUTES]
    for kind in (ValueError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    return app


def run_server(
    source: str,
    load: Callable[[], Any],
    is_batching: bool,
    listener: socket.socket,
    on_ready: Callable[[], None],
) -> None:
    """Serves until a signal ends it. `load` is pickled, and returns the model that is `source`."""
    manager = OneModel(source, load, is_batching)

    async def stop_if_the_model_died() -> None:
        server.should_exit |= manager.is_dead

    config = uvicorn.Config(
        _application(manager),
        log_level="warning",
        callback_notify=stop_if_the_model_died,
        timeout_notify=0,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    server = uvicorn.Server(config)
    freeze_garbage_collector()
    with suppress(KeyboardInterrupt):  # Uvicorn raises it again, once it has shut down.
        on_ready()
        server.run([listener])
    if manager.is_dead:
        raise OSError(f"the model's process has stopped: {manager.get_engine(None).fatal_error}")
