"""What kind of model a Transformers model is, and which batch shapes suit it."""

from typing import Any

_CALIBRATION_LENGTH = 256
_CALIBRATION_BATCH_TOKENS = 512
# Calibration takes this many tokens for each column of the widest layer, within these bounds.
_TOKENS_PER_COLUMN = 16
_MIN_TOKENS, _MAX_TOKENS = 1 << 12, 1 << 14


def is_causal(model: Any) -> bool:
    takes_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    return takes_text and model.can_generate()


def longest_input(model: Any, wanted: int) -> int:
    """Returns `wanted`, or the model's number of positions if that is smaller."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(wanted, limit) if limit and limit > 0 else wanted


def calibration_shape(model: Any) -> tuple[int, int, int]:
    """Returns the number of batches, the batch size and the sequence length to calibrate with."""
    length = longest_input(model, _CALIBRATION_LENGTH)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    width = max(side for p in model.parameters() for side in p.shape if side != vocabulary)
    tokens = min(max(_TOKENS_PER_COLUMN * width, _MIN_TOKENS), _MAX_TOKENS)
    batch_size = _CALIBRATION_BATCH_TOKENS // length
    return tokens // (batch_size * length), batch_size, length
