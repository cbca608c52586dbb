"""What kind of model a Transformers model is."""

from typing import Any


def is_causal(model: Any) -> bool:
    takes_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    return takes_text and model.can_generate()


def longest_input(model: Any, wanted: int) -> int:
    """`wanted` tokens, or as many as the model has positions for."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(wanted, limit) if limit and limit > 0 else wanted
