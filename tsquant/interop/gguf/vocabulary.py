"""Writes a tokenizer as GGUF metadata: its tokens, their roles and its chat templates."""

import json
import re
from collections import Counter
from typing import Any

import gguf
from gguf import TokenType

from tsquant.errors import warn
from tsquant.interop.gguf import special_tokens
from tsquant.interop.gguf.tokenizer import PRE_TOKENIZER_SETTING
from tsquant.interop.gguf.tokenizer_models import (
    Entry,
    describe_model,
    unsupported,
    warn_of_other_tokens,
)

_CLEAN_SPACES_KEY = "tokenizer.ggml.clean_spaces"


def _entries(document: dict[str, Any], size: int) -> list[Entry]:
    """Lists the text and type of the token for each of the `size` rows of the embedding."""
    entries = {index: (t, TokenType.NORMAL) for t, index in document["model"]["vocab"].items()}
    for added in document["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    beyond = [entry for index, entry in entries.items() if index >= size]
    if any(kind != TokenType.CONTROL for _, kind in beyond):
        raise ValueError(
            f"the tokenizer has {max(entries) + 1:,} tokens, and the model only {size:,}; "
            "pass the model's own tokenizer"
        )
    if beyond:  # The text-only Gemma 3 has no row for its tokenizer's image token.
        names = ", ".join(repr(token) for token, _ in beyond)
        warn(f"the model has no embedding for the special tokens {names}, so the file lacks them")
    return [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]


def _strips_like_phi3(tokenizer: Any) -> bool:
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    stripping = {text for text, token in added.items() if token.rstrip}
    return stripping == special_tokens.stripping_in_phi3(added)


def _adapt_name(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    """Adapts the model's name, from which llama.cpp concludes whether tokens strip spaces."""
    name = writer.kv_data[0][gguf.Keys.General.NAME]
    if not _strips_like_phi3(tokenizer):
        name.value = special_tokens.PHI3_NAME.sub(r"\1_3", name.value)
    elif not special_tokens.PHI3_NAME.search(name.value):
        name.value += " (phi3)"


def _warn_of_lost_settings(tokenizer: Any) -> None:
    keeps_rstrip = _strips_like_phi3(tokenizer)
    if odd := [
        repr(token.content)
        for token in tokenizer.added_tokens_decoder.values()
        if token.lstrip or token.single_word or (token.rstrip and not keeps_rstrip)
    ]:
        warn_of_other_tokens(f"how each of the tokens {', '.join(odd)} treats the text beside it")
    if tokenizer.split_special_tokens:
        warn_of_other_tokens("split_special_tokens")


def _token_ids(name: str, owners: list[Any], size: int) -> list[int]:
    """Lists the ids that tokenizers and configs have under `name`, each once and in order."""
    values = [getattr(owner, name, None) for owner in owners]
    ids = [i for value in values for i in (value if isinstance(value, list | tuple) else [value])]
    return [index for index in dict.fromkeys(ids) if index is not None and 0 <= index < size]


def _describe_roles(
    writer: gguf.GGUFWriter, tokenizer: Any, configs: list[Any], size: int, is_bert: bool
) -> None:
    """Writes the ids of BOS, EOS and the like, and which of them go around a text."""
    found = {role: _token_ids(f"{role}_id", [tokenizer], size) for role in special_tokens.ROLE_KEYS}
    if is_bert:
        found["bos_token"] = _token_ids("cls_token_id", [tokenizer], size)
        found["eos_token"] = found["sep_token"]
    # Qwen's BOS is only in its config. Left without an id, llama.cpp would take token 11.
    found["eos_token"] = found["eos_token"] + _token_ids("eos_token_id", configs, size)
    found["bos_token"] += _token_ids("bos_token_id", configs, size) + found["eos_token"]
    for role, ids in found.items():
        if ids:
            writer.add_uint32(special_tokens.ROLE_KEYS[role], ids[0])
    first, last = found["bos_token"][:1], found["eos_token"][:1]
    bare, framed = (tokenizer.encode("a", add_special_tokens=each) for each in (False, True))
    frames = {
        (adds_bos, adds_eos): [*first * adds_bos, *bare, *last * adds_eos]
        for adds_bos in (False, True)
        for adds_eos in (False, True)
        if not is_bert or (adds_bos and adds_eos)  # llama.cpp always frames a text for BERT.
    }
    if not (adds := next((adds for adds, ids in frames.items() if ids == framed), None)):
        raise unsupported("other tokens around a text than its first and last")
    writer.add_add_bos_token(adds[0])
    writer.add_add_eos_token(adds[1])


def _describe_stops(
    writer: gguf.GGUFWriter, stops: list[int], tokens: list[str], template: str
) -> None:
    """Writes the end-of-turn token, and the stop tokens that llama.cpp would not know by itself."""
    # llama.cpp closes an interrupted reply with this token. It is the EOS token, unless the chat
    # template ends its turns with another stop token, as those of Gemma and Phi-3 do.
    end_of_turn = next((stop for stop in stops if tokens[stop] in template), stops[0])
    writer.add_eot_token_id(end_of_turn)
    known = special_tokens.stops_by_text(set(tokens))
    others = [stop for stop in stops[1:] if stop != end_of_turn and tokens[stop] not in known]
    for key, stop in zip(special_tokens.SPARE_STOP_KEYS, others, strict=False):
        writer.add_uint32(key, stop)
    if lost := [f"{i} ({tokens[i]!r})" for i in others[len(special_tokens.SPARE_STOP_KEYS) :]]:
        warn(
            f"GGUF has no room for more stop tokens, so the file lacks eos_token_id "
            f"{', '.join(lost)}. Pass those to llama.cpp as stop strings."
        )


def _describe_templates(writer: gguf.GGUFWriter, templates: str | dict[str, str]) -> None:
    if isinstance(templates, str):
        writer.add_chat_template(templates)
        return
    # The gguf package replaces the other characters of a name, so two names could become one.
    stored = {name: re.sub("[^A-Za-z0-9]", "_", name) for name in templates}
    if len(set(stored.values()) - {""}) < len(stored):
        raise ValueError(
            f"GGUF cannot tell the chat templates {list(stored)} apart; name them with ASCII "
            "letters and digits"
        )
    if renamed := [f"{name!r} as {key!r}" for name, key in stored.items() if name != key]:
        warn(f"GGUF holds the chat template {', and '.join(renamed)}")
    writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, model: Any) -> None:
    """Writes the tokenizer, and refuses or warns where llama.cpp would give other tokens.

    The writer must have the model's name already.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            "a GGUF file holds its tokenizer, which must be one that has a tokenizer.json; "
            "pass tokenizer=AutoTokenizer.from_pretrained(...)"
        )
    document = json.loads(tokenizer.backend_tokenizer.to_str())
    if (kind := document["model"]["type"]) not in ("BPE", "WordPiece"):
        raise unsupported(f"a {kind} model in place of byte pairs or WordPiece")
    config, generation = model.config.get_text_config(), getattr(model, "generation_config", None)
    size, hint = config.vocab_size, tokenizer.init_kwargs.get(PRE_TOKENIZER_SETTING)
    entries = describe_model(writer, document, _entries(document, size), hint)
    tokens = [token for token, _ in entries]
    if twice := [token for token, count in Counter(tokens).items() if count > 1]:
        raise unsupported(f"two tokens that GGUF spells as {twice[0]!r}")
    writer.add_token_list(tokens)
    writer.add_token_types([kind for _, kind in entries])
    if segments := getattr(config, "type_vocab_size", None):  # BERT does not load without this.
        writer.add_token_type_count(segments)
    writer.add_bool(_CLEAN_SPACES_KEY, bool(tokenizer.clean_up_tokenization_spaces))
    _adapt_name(writer, tokenizer)
    _warn_of_lost_settings(tokenizer)
    _describe_roles(writer, tokenizer, [config, generation], size, kind == "WordPiece")
    if generation and (stops := _token_ids("eos_token_id", [tokenizer, generation], size)):
        _describe_stops(writer, stops, tokens, str(tokenizer.chat_template))
    if tokenizer.chat_template:
        _describe_templates(writer, tokenizer.chat_template)
