"""Builds a Transformers tokenizer from a GGUF file, which gives the tokens that llama.cpp does."""

import math
import re
from collections import Counter
from typing import Any

from gguf import Keys, TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import TokenizersBackend

from tsquant.errors import CheckpointError, warn
from tsquant.interop.gguf import special_tokens
from tsquant.interop.gguf.container import GgufFile
from tsquant.interop.gguf.pretokenizers import PRE_TOKENIZERS

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# llama.cpp has these keys, and the gguf package does not list them yet.
LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
# This setting of a tokenizer keeps the pre-tokenizer's name, so that an export can use it again.
PRE_TOKENIZER_SETTING = "gguf_pre_tokenizer"
_MAX_TOKEN_LENGTH = 1024


class _Vocabulary:
    """The tokens of a file, in the order of their ids, and the roles that some of them have."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.roles = file, special_tokens.read_roles(file)
        listed = file.values(Keys.Tokenizer.LIST, str)
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(listed)]
        self.kinds = special_tokens.read_token_types(file)
        if not listed:
            raise self.damaged("has no tokens")
        if (longest := max(map(len, listed))) > _MAX_TOKEN_LENGTH:
            raise self.damaged(f"has a token of {longest:,} characters")
        # Unused tokens at the end only fill the embedding, and a tokenizer does not have them.
        while len(self.tokens) - 1 > max(self.roles.values(), default=0) and self._ends_unused():
            del self.tokens[-1], self.kinds[-1]
        # Older files mark some control tokens as normal, and a chat template needs them whole.
        ids = self.ids()
        stops = [ids[text] for text in special_tokens.stops_by_text(ids)]
        for index in (*stops, *self.roles.values()):
            is_markup = re.fullmatch(r"<.+>|\[.+\]", self.tokens[index])
            if is_markup and self.kinds[index] not in special_tokens.ADDED_TYPES:
                self.kinds[index] = TokenType.CONTROL

    def _ends_unused(self) -> bool:
        is_filler = self.tokens[-1] == f"[PAD{len(self.tokens) - 1}]"
        return is_filler and self.kinds[-1] == TokenType.UNUSED

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file.path}: its tokenizer {problem}")

    def ids(self) -> dict[str, int]:
        ids = {token: index for index, token in enumerate(self.tokens)}
        if len(ids) < len(self.tokens):
            ((token, count),) = Counter(self.tokens).most_common(1)
            raise self.damaged(f"has the token {token!r} {count} times")
        return ids

    def text_of(self, role: str) -> str:
        if role not in self.roles:
            raise self.damaged(f"needs a {role}, and the file names none")
        return self.tokens[self.roles[role]]

    def added_tokens(self) -> list[AddedToken]:
        pairs = zip(self.tokens, self.kinds, strict=True)
        added = {token: kind for token, kind in pairs if kind in special_tokens.ADDED_TYPES}
        is_phi3 = special_tokens.PHI3_NAME.search(self.file.value(Keys.General.NAME, str, ""))
        stripping = (is_phi3 and special_tokens.stripping_in_phi3(added)) or ()
        return [
            AddedToken(
                token,
                rstrip=token in stripping,
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
            )
            for token, kind in added.items()
        ]

    def frame(self, adds_bos: bool) -> processors.TemplateProcessing:
        """Returns the step that puts BOS and EOS around a text, where the file asks for them."""
        ends = (
            ("bos_token", Keys.Tokenizer.ADD_BOS, adds_bos),
            ("eos_token", Keys.Tokenizer.ADD_EOS, False),
        )
        first, last = (
            [self.text_of(role)] if self.file.value(key, bool, default) else []
            for role, key, default in ends
        )
        return self.template([*first, "$A", *last], [*first, "$B", *last])

    def template(self, single: list[str], second: list[str]) -> processors.TemplateProcessing:
        named = [(self.tokens[i], i) for i in self.roles.values() if self.tokens[i] in single]
        try:
            pair = [*single, *(f"{piece}:1" for piece in second)]
            return processors.TemplateProcessing(single, pair, list(dict.fromkeys(named)))
        except ValueError as error:
            raise self.damaged(f"cannot put {single} around a text: {error}") from None


def _byte_pairs(vocabulary: _Vocabulary) -> tuple[Tokenizer, dict[str, Any]]:
    file, ids = vocabulary.file, vocabulary.ids()
    if not (name := file.value(Keys.Tokenizer.PRE, str)):
        warn(f"{file.path} names no pre-tokenizer, so texts may not be split as in training")
    if (pre := PRE_TOKENIZERS.get(name or "default")) is None:
        raise ValueError(f"{file.path} has the pre-tokenizer {name!r:.80}, which is not known here")
    merges = []
    for merge in file.values(Keys.Tokenizer.MERGES, str):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise vocabulary.damaged(f"has the merge {merge!r:.80}, and lacks a token of it")
        merges.append((left, right))
    if Keys.Tokenizer.MERGES not in file.metadata:
        raise vocabulary.damaged("has no merges")
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = vocabulary.frame(pre.adds_bos)
    return tokenizer, {PRE_TOKENIZER_SETTING: name or "default"}


def _merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """Lists every way to join two tokens into a third, in the order that SentencePiece prefers.

    Among equal scores, which runs of spaces have, SentencePiece joins the leftmost pair. Putting
    longer left halves first has the same effect.
    """
    ranked = sorted(
        (-scores[index], -cut, cut - len(token), index, token[:cut], token[cut:])
        for token, index in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    return [(left, right) for *_, left, right in ranked]


def _sentence_pieces(vocabulary: _Vocabulary) -> tuple[Tokenizer, dict[str, Any]]:
    file, ids = vocabulary.file, vocabulary.ids()
    scores = file.values(Keys.Tokenizer.SCORES, float, int) or [0.0] * len(ids)
    if len(scores) < len(ids) or any(map(math.isnan, scores)):
        raise vocabulary.damaged("lacks the scores of some tokens")
    merges, unknown = _merges_by_score(ids, scores), vocabulary.text_of("unk_token")
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.value(Keys.Tokenizer.ADD_PREFIX, bool, True):
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    tokenizer.post_processor = vocabulary.frame(adds_bos=True)
    return tokenizer, {}


def _word_pieces(vocabulary: _Vocabulary) -> tuple[Tokenizer, dict[str, Any]]:
    file, tokens, kinds = vocabulary.file, vocabulary.tokens, vocabulary.kinds
    # GGUF marks the pieces that begin a word, and WordPiece marks the others.
    for index, token in enumerate(tokens):
        if token.startswith(SPACE) and token != SPACE:
            tokens[index] = token.removeprefix(SPACE)
            kinds[index] = TokenType.NORMAL
        elif kinds[index] not in special_tokens.ADDED_TYPES:
            tokens[index] = f"##{token}"
    first, last, unknown = map(vocabulary.text_of, ("bos_token", "sep_token", "unk_token"))
    tokenizer = Tokenizer(models.WordPiece(vocabulary.ids(), unk_token=unknown))
    lowercase = file.value(LOWERCASE_KEY, bool, True)
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=file.value(STRIP_ACCENTS_KEY, bool, lowercase)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = vocabulary.template([first, "$A", last], ["$B", last])
    vocabulary.roles["cls_token"] = vocabulary.roles.pop("bos_token")
    vocabulary.roles.pop("eos_token", None)
    return tokenizer, {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}


_BUILDERS = {"gpt2": _byte_pairs, "llama": _sentence_pieces, "bert": _word_pieces}


def _chat_templates(file: GgufFile) -> str | dict[str, str] | None:
    prefix, default = (
        f"{Keys.Tokenizer.CHAT_TEMPLATE}.",
        file.value(Keys.Tokenizer.CHAT_TEMPLATE, str),
    )
    named = {
        k.removeprefix(prefix): file.value(k, str) for k in file.metadata if k.startswith(prefix)
    }
    for name in named:
        if not re.fullmatch(r"[\w-]{1,64}", name):  # Saving the tokenizer makes it a file's name.
            raise CheckpointError(f"{file.path}: {name!r} is no valid name for a chat template")
    return ({"default": default} if default else {}) | named if named else default


def has_tokenizer(file: GgufFile) -> bool:
    return file.value(Keys.Tokenizer.MODEL, str, "none") not in ("none", "no_vocab")


def read_tokenizer(file: GgufFile) -> TokenizersBackend:
    """Builds the file's tokenizer, with its special tokens and chat templates."""
    if (kind := file.value(Keys.Tokenizer.MODEL, str)) not in _BUILDERS:
        raise ValueError(
            f"{file.path} has a tokenizer of the kind {kind!r:.80}, and only "
            f"{', '.join(_BUILDERS)} can be read"
        )
    vocabulary = _Vocabulary(file)
    tokenizer, settings = _BUILDERS[kind](vocabulary)
    tokenizer.add_tokens(vocabulary.added_tokens())
    # Transformers takes a token with a role out of any text, so a normal token gets no role. The
    # roles that stay empty are spelled out, or a model's own tokenizer class would fill them.
    settings |= dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
    for role, index in vocabulary.roles.items():
        if vocabulary.kinds[index] in special_tokens.ADDED_TYPES:
            settings[role] = vocabulary.tokens[index]
    architecture = file.value(Keys.General.ARCHITECTURE, str)
    return TokenizersBackend(
        tokenizer_object=tokenizer,
        chat_template=_chat_templates(file),
        model_max_length=file.value(Keys.LLM.CONTEXT_LENGTH.format(arch=architecture), int),
        **settings,
    )
