"""Lets `generate` stop at strings without handing it a tokenizer."""

from collections.abc import Callable
from typing import Any

from transformers import StoppingCriteriaList, StopStringCriteria


def generate_until_stop(
    generate: Callable[..., Any], tokenizer: Any, stop_strings: Any, **options: Any
) -> Any:
    """Calls `generate`, with `stop_strings` turned into a stopping criterion.

    Transformers would pass a tokenizer on to `forward`, which then could not be replayed.
    """
    criteria = StoppingCriteriaList(options.pop("stopping_criteria", ()))
    if stop_strings:
        criteria.append(StopStringCriteria(tokenizer, stop_strings))
    return generate(**options, stop_strings=None, stopping_criteria=criteria)
