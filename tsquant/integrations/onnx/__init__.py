"""Lets `torch.onnx.export(..., dynamo=True)` write a quantized weight as its codes and scales.

The exporter traces the model on fake copies of its weights. A call that takes one is replaced here
by ONNX ops on constants, which come from the real weight. The copy is then unused, and is dropped.
"""

from typing import Any

from tsquant.tensor.dispatch import Hook, implements


@implements(Hook.ONNX_EXPORT)
def _export(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    from tsquant.integrations.onnx.calls import translate

    return translate(func, args, kwargs)
