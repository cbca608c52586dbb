"""Looks up torch's private names. If a later torch drops one, only its feature is disabled."""

import pkgutil
from functools import cache
from typing import Any

import torch

from tsquant.errors import warn_once

# The private decorator differs from the public one in that it imports the compiler only when used.
disable_dynamo = getattr(torch, "_disable_dynamo", torch.compiler.disable)
_resolve = cache(pkgutil.resolve_name)


def find_private(name: str, consequence: str) -> Any:
    """Returns the object with this dotted name. If torch lacks it, warns once and returns None."""
    try:
        return _resolve(name)
    except (AttributeError, ImportError):
        warn_once(name, f"torch {torch.__version__} has no {name}, so {consequence}.")
        return None
