"""Text to token ids and token ids to bytes, over the model's own tokenizer and chat template."""

import codecs
import copy
import inspect
import logging
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from nebulasd import checks
from nebulasd.text.call_formats import as_the_template_wants, call_format
from nebulasd.text.chat import check_fields, check_roles
from nebulasd.text.pieces import END_THINK, THINK

log = logging.getLogger("nebulasd")

Utf8Decoder = codecs.getincrementaldecoder("utf-8")

# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_TEMPLATE_SWITCHES = {"add_generation_prompt", "continue_final_message", "documents"}
_TOOLS = re.compile(r"""(?<![\w.'"])tools\b(?!['"])""")  # the variable, and not a message's field
_WINDOW_CHARS = 8192
_SPARE_TOKENS = 256  # more than a cut through a word can change
_CUT_TOKENS = 8  # more than cutting a text in two adds on average


class ChatPrompt(list[int]):
    """The token ids of a conversation. They tell the output that it has reasoning and an answer."""

    thinking = False  # whether the prompt leaves the reasoning open


class Truncation(NamedTuple):
    keep: int  # tokens
    side: str  # from which the rest is cut: left or right

    def cut(self, ids: list[int], beginning: Sequence[int] = ()) -> list[int]:
        """`beginning` goes before what is kept, and counts."""
        if self.side == "right":
            return [*beginning, *ids[: self.keep]][: self.keep]
        return [*beginning, *ids[max(0, len(ids) + len(beginning) - self.keep) :]][-self.keep :]


def read_template(given: str) -> str:
    """The chat template that an option holds, or whose file it names."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        is_text = "{{" in given or "{%" in given
        template = given if is_text else Path(given).expanduser().read_text("utf-8-sig")
        if "{{" not in template:
            raise ValueError("it writes nothing with {{ }}")
        render_jinja_template([], chat_template=template)  # compiles it
    except (OSError, ValueError, TemplateSyntaxError) as error:
        raise ValueError(f"chat_template {brief(given)} is no Jinja template in UTF-8: {error}") from None
    return template


class Tokenizer:
    """Safe to use from several threads."""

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
        self._bytes: dict[int, bytes] = {id: token.content.encode() for id, token in added.items()}
        self._added = frozenset(added)
        self.size = max(self._backend.get_vocab_size(), max(added, default=0) + 1)
        self._byte_level = _is_byte_level(self._hf)
        self._warned = False
        self.call_format = call_format(self.template)
        self._all_marks = {THINK, END_THINK, *self.call_format.marks}
        self.marks = {id: token.content for id, token in added.items() if token.content in self._all_marks}
        self.spelled_marks = sorted(self._all_marks - set(self.marks.values()))  # those with no token
        self.eos_id: int | None = self._hf.eos_token_id

    def shares_ids(self, other: "Tokenizer") -> bool:
        """Whether each id means the same text to both. Either may have more tokens."""
        added = self._added | other._added  # a family's models name these apart
        ids = range(min(self._backend.get_vocab_size(), other._backend.get_vocab_size()))
        return all(id in added or self.token_name(id) == other.token_name(id) for id in ids)

    def token_bytes(self, id: int, skip_special: bool = False) -> bytes:
        """What a token adds to the text before it. The rows that pad an embedding table add nothing."""
        if skip_special and id in self.special:
            return b""
        if id not in self._bytes:
            self._bytes[id] = self._spell(self._backend.id_to_token(id))
        return self._bytes[id]

    def end_ids(self, of_the_model: Sequence[int], vocab: int) -> tuple[int, ...]:
        """A checkpoint's config may leave out the token that ends a turn."""
        own = [self.eos_id] if self.eos_id is not None and self.eos_id < vocab else []
        return (*of_the_model, *own)

    def token_name(self, id: int) -> str:
        """As the vocabulary spells it."""
        return self._backend.id_to_token(id)

    def decode(self, ids: Iterable[int]) -> str:
        """With the control tokens."""
        return self._backend.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def for_users(self) -> Any:
        """transformers' tokenizer. It is a copy, since a call that pads or truncates changes it."""
        return copy.deepcopy(self._hf)

    def _spell(self, token: str | None) -> bytes:
        if token is None:
            return b""
        if self._byte_level:
            return (
                bytes(map(_BYTE_OF.__getitem__, token)) if set(token) <= _BYTE_OF.keys() else token.encode()
            )
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        # Behind another token, so that the decoder keeps a leading space.
        decoder = self._backend.decoder
        return (decoder.decode(["a", token])[1:] if decoder else " " + token).encode()

    def encode(self, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
        """The ids of a raw prompt. Far past `limit` tokens it gives up, and returns those of a prefix."""
        ids = _encode(self._backend, text, limit, add_special_tokens)
        bos = self._hf.bos_token
        if add_special_tokens and not self._warned and bos and text.startswith(bos):
            self._warn_of_two_beginnings(ids)
        return ids

    def encode_part(self, text: str, truncation: Truncation, add_special_tokens: bool) -> list[int]:
        """One end of a raw prompt, behind the beginning token if there is to be one."""
        ids = _ids(self._backend, self._enough_of(text, truncation))
        return truncation.cut(ids, self.beginning if add_special_tokens else ())

    def _enough_of(self, text: str, truncation: Truncation, guard: str = "") -> str:
        """An end of the text that holds the tokens to keep, so that a long text is not tokenized whole."""
        size = _WINDOW_CHARS
        while size < len(text):
            part = text[:size] if truncation.side == "right" else text[-size:]
            if len(_ids(self._backend, part.replace(guard, ""))) > truncation.keep + _SPARE_TOKENS:
                return part
            size *= 2
        return text

    @cached_property
    def beginning(self) -> list[int]:
        """What the tokenizer puts before a raw prompt."""
        return [id for id in self._backend.encode("").ids[:1] if id == self._hf.bos_token_id]

    def _warn_of_two_beginnings(self, ids: list[int]) -> None:
        if self.beginning == ids[:1]:
            self._warned = True
            log.warning(
                "a prompt starts with %s and the tokenizer adds another; leave it out, or turn off "
                "add_special_tokens (--no-add-special-tokens)",
                self._hf.bos_token,
            )

    @property
    def template(self) -> str:
        return str(self._hf.chat_template or "")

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
        """The ids of a conversation. A message that spells a control token gets that text, not the token."""
        # The guard goes inside each control token and mark that an input spells, so that none is found.
        guard = secrets.token_hex(8)
        text = self._guarded_text(messages, tools, variables, guard)
        turn = self._turn_mark.split(text)[-1]
        thinking = turn.rfind(THINK) > turn.rfind(END_THINK)
        for mark in self._all_marks - set(self.special.values()):  # these are ordinary words to the tokenizer
            text = text.replace(mark[0] + guard + mark[1:], mark)
        beginning = self.beginning if add_special_tokens else []
        if truncation:
            ids = self._encode_guarded(self._enough_of(text, truncation, guard), guard, sys.maxsize)
            prompt = ChatPrompt(truncation.cut(ids, beginning))
            thinking &= truncation.side == "left" or len(beginning) + len(ids) <= truncation.keep
        else:
            prompt = ChatPrompt(beginning + self._encode_guarded(text, guard, limit))
        prompt.thinking = thinking
        return prompt

    def _guarded_text(self, messages: Any, tools: Any, variables: Any, guard: str) -> str:
        if not self.template:
            raise ValueError(f"{self.name} has no chat template: send raw prompts (--raw, /v1/completions)")
        variables = checks.mapping("chat_template_kwargs", {} if variables is None else variables)
        reserved = inspect.signature(self._hf.apply_chat_template).parameters.keys() - _TEMPLATE_SWITCHES
        if clash := reserved & variables.keys():
            raise checks.bad("chat_template_kwargs", f"may not set {min(clash)}")
        if tools and not _TOOLS.search(self.template):
            raise checks.bad("tools", f"were given, but the chat template of {self.name} does not use them")
        check_fields(messages, self.template, self.name)
        messages = [as_the_template_wants(each, self.template) for each in messages]
        inputs = (
            [self._guarded(each, guard, by_model=each["role"] == "assistant") for each in messages],
            self._guarded(checks.shallow("tools", tools or None), guard),
            self._guarded(checks.shallow("chat_template_kwargs", variables), guard),
        )
        text = checks.text("messages", self._render(*inputs))
        check_roles(inputs[0], text, self.template, self.name)
        return text

    def _encode_guarded(self, text: str, guard: str, limit: int) -> list[int]:
        if guard not in text:
            return _encode(self._backend, text, limit)
        ids: list[int] = []
        for place, part in enumerate(self._control.split(text)):
            ids += _encode(self._backend if place % 2 else self._literal, part.replace(guard, ""), limit)
            if len(ids) >= limit:
                break
        return ids

    def _guarded(self, value: Any, guard: str, by_model: bool = False) -> Any:
        """The model's own marks are left for the template and the tokenizer to find."""
        pattern = self._turn_mark if by_model else self._control_or_mark

        def protect(text: str) -> str:
            return pattern.sub(lambda match: match[0][0] + guard + match[0][1:], text)

        return _map_text(value, protect)

    def _render(self, messages: Any, tools: Any, variables: dict[str, Any]) -> str:
        variables = {"add_generation_prompt": not variables.get("continue_final_message"), **variables}
        try:
            return self._hf.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and fails on bad input in any way
            problem = f"the chat template of {self.name} refused these messages: {error}"
            raise checks.BadField("messages", problem) from error

    @cached_property
    def _control(self) -> re.Pattern[str]:
        return _any_of(self.special.values())

    @cached_property
    def _control_or_mark(self) -> re.Pattern[str]:
        return _any_of({*self.special.values(), *self._all_marks})

    @cached_property
    def _turn_mark(self) -> re.Pattern[str]:
        return _any_of(set(self.special.values()) - self._all_marks)

    @cached_property
    def _literal(self) -> Any:
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend


def _load(folder: str) -> Any:
    # This import takes seconds, so it waits until the workers are loading.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    labelled = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if _is_byte_level(labelled) or not Path(folder, "tokenizer.json").is_file():
        return labelled
    # The class that a checkpoint names may rebuild a byte-level tokenizer as SentencePiece, losing spaces.
    own = PreTrainedTokenizerFast.from_pretrained(folder)
    return own if _is_byte_level(own) else labelled


def _is_byte_level(tokenizer: Any) -> bool:
    return "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)


def _ids(backend: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    # Only the batch form releases the interpreter lock.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _encode(backend: Any, text: str, limit: int, add_special_tokens: bool = False) -> list[int]:
    # Tokenizing takes over 100 bytes a character, so a long text is first counted a window at a time.
    prefix: list[int] = []
    for cuts, end in enumerate(range(_WINDOW_CHARS, len(text), _WINDOW_CHARS), 1):
        prefix += _ids(backend, text[end - _WINDOW_CHARS : end])
        if len(prefix) > limit + _SPARE_TOKENS + cuts * _CUT_TOKENS:
            return prefix[: -cuts * _CUT_TOKENS]
    return _ids(backend, text, add_special_tokens)


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((name for name in names if len(name) > 1), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
