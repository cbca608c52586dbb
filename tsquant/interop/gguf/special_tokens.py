"""What llama.cpp concludes about special tokens from their text, and from a model's name."""

import re
from collections.abc import Collection

from gguf import Keys, TokenType

from tsquant.errors import CheckpointError
from tsquant.interop.gguf.container import GgufFile

# The key of each token that has a role in Transformers.
ROLE_KEYS = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
    "sep_token": Keys.Tokenizer.SEP_ID,
    "mask_token": Keys.Tokenizer.MASK_ID,
}
# llama.cpp stops at the tokens under these keys, and has no other use for them.
SPARE_STOP_KEYS = (Keys.Tokenizer.EOM_ID, Keys.Tokenizer.FIM_PAD_ID)
# The ids that llama.cpp assumes for each kind of tokenizer, if the file does not give them.
_DEFAULT_IDS = {
    "llama": {"unk_token": 0, "bos_token": 1, "eos_token": 2},
    "bert": {"pad_token": 0, "unk_token": 100, "bos_token": 101, "sep_token": 102},
}
_STOP_TEXTS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>", "<|return|>"),
    *("<|call|>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOT>"),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
)
# In a model with such a name, llama.cpp drops the spaces after most added tokens.
PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE)
_PHI3_KEEPS_SPACES = {"<unk>", "<s>", "<|endoftext|>"}
ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


def stops_by_text(tokens: Collection[str]) -> list[str]:
    """Returns those of `tokens` at which llama.cpp stops, whatever the file says about them."""
    stops = [text for text in _STOP_TEXTS if text in tokens]
    if {"<|return|>", "<|call|>", "<|end|>"} <= set(stops):
        stops.remove("<|end|>")  # In gpt-oss it ends one message, and a reply has several.
    return stops


def stripping_in_phi3(added: Collection[str]) -> set[str] | None:
    """Returns the added tokens that strip spaces in Phi-3, or None for another vocabulary."""
    is_phi3 = all(text in added for text in (*_PHI3_KEEPS_SPACES, "</s>"))
    return set(added) - _PHI3_KEEPS_SPACES if is_phi3 else None


def _token_id(file: GgufFile, key: str, default: int | None = None) -> int | None:
    """Returns the id under `key`. Like llama.cpp, it ignores an id that no token has."""
    count = len(file.values(Keys.Tokenizer.LIST, str))
    candidates = (file.value(key, int), default)
    return next((each for each in candidates if each is not None and 0 <= each < count), None)


def read_roles(file: GgufFile) -> dict[str, int]:
    """Returns the id for each role in `ROLE_KEYS` that a token of the file has."""
    defaults = _DEFAULT_IDS.get(file.value(Keys.Tokenizer.MODEL, str), {})
    ids = {role: _token_id(file, key, defaults.get(role)) for role, key in ROLE_KEYS.items()}
    return {role: index for role, index in ids.items() if index is not None}


def read_token_types(file: GgufFile) -> list[int]:
    count = len(file.values(Keys.Tokenizer.LIST, str))
    kinds = file.values(Keys.Tokenizer.TOKEN_TYPE, int) or [TokenType.NORMAL] * count
    if len(kinds) < count:
        raise CheckpointError(f"{file.path} has {count:,} tokens, and types for {len(kinds):,}")
    return kinds[:count]


def read_stops(file: GgufFile) -> list[int]:
    """Returns the ids of the tokens that end a reply, beginning with the EOS token."""
    ids = {token: index for index, token in enumerate(file.values(Keys.Tokenizer.LIST, str))}
    stops = [
        read_roles(file).get("eos_token"),
        *(_token_id(file, key) for key in (Keys.Tokenizer.EOT_ID, *SPARE_STOP_KEYS)),
        *(ids[text] for text in stops_by_text(ids)),
    ]
    # llama.cpp stops at any "</s>", although it is a piece of HTML to Qwen and Gemma.
    if "</s>" in ids and read_token_types(file)[ids["</s>"]] == TokenType.CONTROL:
        stops.append(ids["</s>"])
    return [stop for stop in dict.fromkeys(stops) if stop is not None]
