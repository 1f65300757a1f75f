"""Text to token ids and token ids to bytes, over the model's own tokenizer and chat template."""

import codecs
import copy
import filecmp
import inspect
import re
import secrets
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from nebulasd import checks

Utf8Decoder = codecs.getincrementaldecoder("utf-8")

# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_TEMPLATE_SWITCHES = {"add_generation_prompt", "continue_final_message", "documents"}


def has_tokenizer(folder: str) -> bool:
    # Given a config alone, transformers builds an empty tokenizer rather than fail.
    return any(Path(folder, name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, name: str, folder: str) -> None:
        from transformers import AutoTokenizer  # takes seconds, so it waits until the workers are loading

        self.name = name
        self._file = Path(folder, "tokenizer.json")
        try:
            self._hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._hf.backend_tokenizer
        except Exception as error:  # the Rust parser raises plain Exception
            raise ValueError(f"cannot load the tokenizer of {name}: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        self._bytes: dict[int, bytes] = {id: token.content.encode() for id, token in added.items()}
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)

    def check_draft(self, name: str, folder: str) -> None:
        """Refuses a draft to which some token id means other text. Either may have more tokens."""
        file = Path(folder, "tokenizer.json")
        if file.is_file() and self._file.is_file() and filecmp.cmp(file, self._file, shallow=False):
            return
        draft = Tokenizer(name, folder)
        for id in range(min(self._backend.get_vocab_size(), draft._backend.get_vocab_size())):
            ours, theirs = self._backend.id_to_token(id), draft._backend.id_to_token(id)
            # Models of one family name their reserved control tokens differently.
            if ours != theirs and not (id in self._special and id in draft._special):
                raise ValueError(
                    f"the tokenizers of target {self.name} and draft {name} disagree: token {id} is {ours!r} "
                    f"in one and {theirs!r} in the other; choose a draft of the target's family, or `ngram`"
                )

    def token_bytes(self, id: int, skip_special: bool = False) -> bytes:
        """What a token adds to the text before it. The rows that pad an embedding table add nothing."""
        if skip_special and id in self._special:
            return b""
        if id not in self._bytes:
            self._bytes[id] = self._spell(self._backend.id_to_token(id))
        return self._bytes[id]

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

    def encode(self, text: str, limit: int) -> list[int]:
        """The ids of a raw prompt. Far past `limit` tokens it gives up, and returns those of a prefix."""
        return _encode(self._backend, text, limit, add_special_tokens=True)

    @property
    def template(self) -> str:
        return str(self._hf.chat_template or "")

    def encode_chat(self, messages: Any, tools: Any, variables: Any, limit: int) -> list[int]:
        """The ids of a conversation. A message that spells a control token gets that text, not the token."""
        if not self.template:
            raise ValueError(f"{self.name} has no chat template: send raw prompts (--raw, /v1/completions)")
        variables = checks.mapping("chat_template_kwargs", {} if variables is None else variables)
        reserved = inspect.signature(self._hf.apply_chat_template).parameters.keys() - _TEMPLATE_SWITCHES
        if clash := reserved & variables.keys():
            raise ValueError(f"chat_template_kwargs may not set {min(clash)}")
        if tools and "tools" not in self.template:
            raise ValueError(f"tools were given, but the chat template of {self.name} does not use them")

        guard = secrets.token_hex(8)
        inputs = _map_text(
            [messages, tools or None, variables],
            lambda text: self._control.sub(lambda match: match[0][0] + guard + match[0][1:], text),
        )
        text = checks.text("messages", self._render(*inputs))
        if guard not in text:
            return _encode(self._backend, text, limit)
        ids: list[int] = []
        for place, part in enumerate(self._control.split(text)):
            ids += _encode(self._backend if place % 2 else self._literal, part.replace(guard, ""), limit)
            if len(ids) >= limit:
                break
        return ids

    def _render(self, messages: Any, tools: Any, variables: dict[str, Any]) -> str:
        variables = {"add_generation_prompt": not variables.get("continue_final_message"), **variables}
        try:
            return self._hf.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and fails on bad input in any way
            raise ValueError(f"the chat template of {self.name} refused these messages: {error}") from error

    @cached_property
    def _control(self) -> re.Pattern[str]:
        names = sorted((name for name in self._special.values() if len(name) > 1), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    @cached_property
    def _literal(self) -> Any:
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend


def _encode(backend: Any, text: str, limit: int, add_special_tokens: bool = False) -> list[int]:
    # Megabytes take seconds to tokenize, and a prefix is enough to refuse them.
    chars = 8 * limit + 1024
    while True:
        # Only the batch form releases the interpreter lock.
        ids = backend.encode_batch_fast([text[:chars]], add_special_tokens=add_special_tokens)[0].ids
        if chars >= len(text) or len(ids) > limit + 256:  # the cut may have split a word into more tokens
            return ids
        chars *= 2


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
