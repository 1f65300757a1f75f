"""Text to token ids and token ids to bytes, over the model's own tokenizer and chat template."""

import codecs
import copy
import logging
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from nebulasd import checks
from nebulasd.text.quoting import Quoting, unguarded
from nebulasd.text.template import ChatTemplate

log = logging.getLogger("nebulasd")

Utf8Decoder = codecs.getincrementaldecoder("utf-8")

# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Tokenizing takes about 100 bytes of memory a character, however few tokens result. So a text is limited to
# max(_CHARS_PER_TOKEN * its token limit, _ALWAYS_ALLOWED_CHARS) characters.
_CHARS_PER_TOKEN = 8
_ALWAYS_ALLOWED_CHARS = 2**20
_WINDOW_CHARS = 8192
_SPARE_TOKENS = 256  # more than a cut through a word can change
_CUT_TOKENS = 8  # more than cutting a text in two adds on average


class ChatPrompt(list[int]):
    """The token ids of a conversation. The type tells `Output` to separate reasoning from the answer."""

    thinking = False  # whether the prompt leaves the reasoning open
    continues = False  # whether the output goes on with the last message, and starts no text of its own


class Truncation(NamedTuple):
    keep: int  # tokens
    side: str  # from which the rest is cut: left or right

    def cut(self, ids: list[int], beginning: Sequence[int] = ()) -> list[int]:
        """Truncate `ids`, and put `beginning` before them. Its tokens count towards `keep`."""
        if self.side == "right":
            return [*beginning, *ids[: self.keep]][: self.keep]
        return [*beginning, *ids[max(0, len(ids) + len(beginning) - self.keep) :]][-self.keep :]


class Tokenizer:
    """A model's tokenizer and chat template. Safe to use from several threads."""

    def __init__(self, name: str, folder: str, template: str | None = None) -> None:
        """`template` replaces the tokenizer's own chat template."""
        self.name = name
        try:
            self._hf = _load(folder)
            self._backend = self._hf.backend_tokenizer
        except Exception as error:  # the Rust parser raises plain Exception
            raise ValueError(f"cannot load the tokenizer of {name}: {error}") from error
        if template:
            self._hf.chat_template = template
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special = {id: token.content for id, token in added.items() if token.special}
        self._bytes: dict[int, bytes] = {}
        self._added = frozenset(added)
        self.size = max(self._backend.get_vocab_size(), max(added, default=0) + 1)
        self.byte_level = _is_byte_level(self._hf)
        self._warned = False
        self.template = ChatTemplate(name, self._hf)
        self.call_format = self.template.call_format
        self.reasoning_format = self.template.reasoning_format
        self._all_marks = {*self.reasoning_format.marks, *self.call_format.marks}
        self.marks = {id: token.content for id, token in added.items() if token.content in self._all_marks}
        self.spelled_marks = sorted(self._all_marks - set(self.marks.values()))  # marks with no token
        self.eos_id: int | None = self._hf.eos_token_id

    def shares_ids(self, other: "Tokenizer") -> bool:
        """Whether each id means the same text to both tokenizers. Either may have more tokens."""
        added = self._added | other._added  # models of one family name added tokens differently
        ids = range(min(self._backend.get_vocab_size(), other._backend.get_vocab_size()))
        return all(id in added or self.token_name(id) == other.token_name(id) for id in ids)

    def token_bytes(self, id: int, skip_special: bool = False) -> bytes:
        """Return the bytes that a token adds to the text before it. Ids that pad the embedding add none."""
        if skip_special and id in self.special:
            return b""
        if id not in self._bytes:
            self._bytes[id] = self._spell(self._backend.id_to_token(id))
        return self._bytes[id]

    def end_ids(self, model_ids: Sequence[int], vocab: int) -> tuple[int, ...]:
        """Add the tokenizer's end token to the model's, since a config may omit the one that ends a turn."""
        tokenizer_ids = [self.eos_id] if self.eos_id is not None and self.eos_id < vocab else []
        return (*model_ids, *tokenizer_ids)

    def token_name(self, id: int) -> str:
        """Return a token as the vocabulary spells it."""
        return self._backend.id_to_token(id)

    def decode(self, ids: Iterable[int], starts_text: bool = True) -> str:
        """Decode ids, with control tokens. If they start a text, SentencePiece drops a leading space."""
        if starts_text:
            return self._backend.decode(list(ids), skip_special_tokens=False)
        return self._decode_behind_a_token(*map(self.token_name, ids))

    def _decode_behind_a_token(self, *tokens: str) -> str:
        decoder = self._backend.decoder
        return (decoder.decode(["a", *tokens]) if decoder else " ".join(["a", *tokens]))[1:]

    @cached_property
    def byte_tokens(self) -> frozenset[int]:
        """The ids of SentencePiece's byte-fallback tokens, which spell characters that have no token."""
        if "ByteFallback" not in repr(self._backend.decoder):
            return frozenset()
        ids = (self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return frozenset(id for id in ids if id is not None)

    @cached_property
    def for_users(self) -> Any:
        """A copy of transformers' tokenizer, since a user's call that pads or truncates changes it."""
        return copy.deepcopy(self._hf)

    def _spell(self, token: str | None) -> bytes:
        if token is None:
            return b""
        if self.byte_level:
            return (
                bytes(map(_BYTE_OF.__getitem__, token)) if set(token) <= _BYTE_OF.keys() else token.encode()
            )
        if self.byte_tokens and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return self._decode_behind_a_token(token).encode()

    def encode(self, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of a raw prompt. Far past `limit` tokens, give up and return those of a prefix."""
        _check_length("prompt", len(text), limit)
        ids = _encode(self._backend, text, limit, add_special_tokens)
        bos = self._hf.bos_token
        if add_special_tokens and not self._warned and bos and text.startswith(bos):
            self._warn_of_two_beginnings(ids)
        return ids

    def encode_part(self, text: str, truncation: Truncation, add_special_tokens: bool) -> list[int]:
        """Return the ids of a truncated raw prompt, after the beginning token if one is to be added."""
        ids = _ids(self._backend, self._part_to_tokenize("prompt", text, truncation))
        return truncation.cut(ids, self.beginning if add_special_tokens else ())

    def _part_to_tokenize(self, field: str, text: str, truncation: Truncation) -> str:
        """Return an end of the text that covers the tokens to keep, to avoid tokenizing a long text whole."""
        size = _WINDOW_CHARS
        while size < len(text):
            part = text[:size] if truncation.side == "right" else text[-size:]
            if len(_ids(self._backend, unguarded(part))) > truncation.keep + _SPARE_TOKENS:
                return part
            size *= 2
            _check_length(field, min(size, len(text)), truncation.keep)
        return text

    @cached_property
    def beginning(self) -> list[int]:
        """The beginning (BOS) token that the tokenizer puts before a raw prompt, or an empty list."""
        return [id for id in self._backend.encode("").ids[:1] if id == self._hf.bos_token_id]

    def _warn_of_two_beginnings(self, ids: list[int]) -> None:
        if self.beginning == ids[:1]:
            self._warned = True
            log.warning(
                "a prompt starts with %s and the tokenizer adds another; leave it out, or turn off "
                "add_special_tokens (--no-add-special-tokens)",
                self._hf.bos_token,
            )

    def encode_chat(
        self,
        messages: Any,
        tools: Any,
        variables: Any,
        limit: int,
        *,
        add_special_tokens: bool = False,
        truncation: Truncation | None = None,
    ) -> ChatPrompt:
        """Return a conversation's ids. A message that spells a control token gets text, not the token."""
        if not truncation:  # before the template makes copies
            _check_length("messages", sum(len(message["content"]) for message in messages), limit)
        inputs = self.template.fit(messages, tools, variables)
        text = checks.text("messages", self._quoting.render(self.template.render, inputs))
        thinking = self.reasoning_format.is_open_after(self._quoting.last_turn(text))
        beginning = self.beginning if add_special_tokens else []
        if truncation:
            ids = self._quoting.encode(self._part_to_tokenize("messages", text, truncation), _ids)
            prompt = ChatPrompt(truncation.cut(ids, beginning))
            if truncation.side != "left" and len(beginning) + len(ids) > truncation.keep:
                thinking = False  # the end of the prompt, which opened the reasoning, was cut off
        else:
            _check_length("messages", len(text), limit)
            prompt = ChatPrompt(beginning + self._quoting.encode(text, partial(_encode, limit=limit)))
        prompt.thinking = thinking
        prompt.continues = bool(inputs.variables.get("continue_final_message"))
        return prompt

    @cached_property
    def _quoting(self) -> Quoting:
        return Quoting(self._backend, self.special, self._all_marks, self._hf.unk_token_id)


def _load(folder: str) -> Any:
    # This import takes seconds, so it waits until the workers are loading.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    labelled = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if _is_byte_level(labelled) or not Path(folder, "tokenizer.json").is_file():
        return labelled
    # The class that a checkpoint names may rebuild a byte-level tokenizer as SentencePiece, losing spaces.
    generic = PreTrainedTokenizerFast.from_pretrained(folder)
    return generic if _is_byte_level(generic) else labelled


def _is_byte_level(tokenizer: Any) -> bool:
    return "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)


def _ids(backend: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    # Only the batch form releases the interpreter lock.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _encode(backend: Any, text: str, limit: int, add_special_tokens: bool = False) -> list[int]:
    # To save memory, a long text is first counted a window at a time.
    prefix: list[int] = []
    for cuts, end in enumerate(range(_WINDOW_CHARS, len(text), _WINDOW_CHARS), 1):
        prefix += _ids(backend, text[end - _WINDOW_CHARS : end])
        if len(prefix) > limit + _SPARE_TOKENS + cuts * _CUT_TOKENS:
            return prefix[: -cuts * _CUT_TOKENS]
    return _ids(backend, text, add_special_tokens)


def _check_length(field: str, characters: int, most_tokens: int) -> None:
    if characters > (most := max(_CHARS_PER_TOKEN * most_tokens, _ALWAYS_ALLOWED_CHARS)):
        raise checks.TooLong(field, f"{field} has at least {characters} characters; the limit is {most}")
