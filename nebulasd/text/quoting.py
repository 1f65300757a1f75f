"""Keeps users' text from becoming control tokens: a prompt has only those that its template wrote.

A *guard* is a string that nobody types. Before rendering, one goes inside each control token that an input
spells, so the tokens that can still be found afterwards are the template's. Guards never reach the model.
"""

import copy
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken

from nebulasd.text.template import TemplateInputs

Encode = Callable[[Any, str], list[int]]  # (a tokenizer's backend, text) -> token ids


def _rare_characters() -> str:
    """Return random characters of CJK Extension A, which case, normalization and `repr` leave alone."""
    return "".join(chr(0x3400 + secrets.randbelow(6500)) for _ in range(4))


GUARD = _rare_characters()
_ESCAPED_GUARD = json.dumps(GUARD)[1:-1]


def unguarded(text: str) -> str:
    return text.replace(GUARD, "")


class Quoting:
    def __init__(
        self, backend: Any, special: Mapping[int, str], marks: Collection[str], unknown: Any
    ) -> None:
        """`marks` delimit reasoning and tool calls, and may be control tokens. `unknown` is <unk>'s id."""
        self._backend = backend
        self._special = special
        self._unknown = unknown
        names = set(special.values())
        self._control = _any_of(names)
        self._mark = _any_of(marks)
        self._control_or_mark = _any_of(names | set(marks))
        self._turn_mark = _any_of(names - set(marks))
        self._names_without_brackets = {part for name in names for part in (name[1:-1], name[2:-2]) if part}
        openers, closers = ({name[at] for name in names if not name[at].isalnum()} for at in (0, -1))
        self._guarded_brackets = str.maketrans(
            {each: GUARD + each for each in closers if not each.isspace()}
            | {each: each + GUARD for each in openers if not each.isspace()}
        )

    def render(self, render: Callable[[TemplateInputs], str], inputs: TemplateInputs) -> str:
        """Render a conversation, with guards inside the control tokens that its inputs spell.

        A template can also assemble a control token, as by joining two texts or deleting a word from one. A
        second rendering, with every bracket guarded, detects that. It is returned only in that case, because
        such guards also hide the tags that a template may look for.
        """
        quoted = _map_strings(inputs, self._guard_tokens)
        text = render(quoted).replace(_ESCAPED_GUARD, GUARD)
        strict = _map_strings(quoted, self._guard_brackets)
        for message in strict.messages:
            for key in ("content", "name"):
                if (
                    isinstance(value := message.get(key), str)
                    and value.strip() in self._names_without_brackets
                ):
                    message[key] = GUARD + value
        if strict == quoted:
            return text
        strict_text = render(strict).replace(_ESCAPED_GUARD, GUARD)
        return text if self._control.findall(text) == self._control.findall(strict_text) else strict_text

    def last_turn(self, text: str) -> str:
        """Return the part of a guarded text after its last control token that is not a mark."""
        return self._turn_mark.split(text)[-1]

    def encode(self, text: str, encode: Encode) -> list[int]:
        """Return the ids of a guarded text. It is encoded whole, since tokens depend on their neighbours."""
        written = self._control.findall(text)
        if len(self._control.findall(plain := unguarded(text))) == len(written):
            ids = encode(self._backend, plain)
            if sum(map(self._is_control, ids)) <= len(written):  # normalizing may add control tokens
                return ids
        backend, aliases, real_ids = self._aliased
        ids = []
        for id in encode(backend, unguarded(self._control.sub(lambda match: aliases[match[0]], text))):
            if self._is_control(id):  # BPE merges formed it from plain text, so split it into characters
                ids += [token.id for each in self._special[id] for token in backend.model.tokenize(each)]
            else:
                ids.append(real_ids.get(id, id))
        return ids

    def _is_control(self, id: int) -> bool:
        return id in self._special and id != self._unknown

    def _guard_tokens(self, text: str, by_model: bool) -> str:
        """Guard the control tokens and marks in a text. Marks that the model wrote stay unguarded."""
        pattern = self._turn_mark if by_model else self._control_or_mark
        return pattern.sub(lambda match: match[0][0] + GUARD + match[0][1:], text)

    def _guard_brackets(self, text: str, by_model: bool) -> str:
        parts = self._mark.split(text) if by_model else [text]
        parts[::2] = [part.translate(self._guarded_brackets) for part in parts[::2]]
        return "".join(parts)

    @cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """Return a backend that encodes control tokens as text, and has a secret alias for each of them.

        Also returns each control token's alias, and the real id for each alias's id.
        """
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        secret = _rare_characters()
        tokens = backend.get_added_tokens_decoder()
        aliases = {id: f"{secret}{id}{secret}" for id in self._special}
        backend.add_tokens(
            [
                AddedToken(alias, lstrip=tokens[id].lstrip, rstrip=tokens[id].rstrip, normalized=False)
                for id, alias in aliases.items()
            ]
        )
        real_ids = {backend.token_to_id(alias): id for id, alias in aliases.items()}
        return backend, {self._special[id]: alias for id, alias in aliases.items()}, real_ids


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _map_strings(inputs: TemplateInputs, change: Callable[[str, bool], str]) -> TemplateInputs:
    """Replace each string in the inputs by `change(string, whether the model wrote it)`."""

    def visit(value: Any, by_model: bool) -> Any:
        if isinstance(value, str):
            return change(value, by_model)
        if isinstance(value, dict):
            return {visit(key, by_model): visit(item, by_model) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, by_model) for item in value]
        return value

    messages = [visit(message, message["role"] == "assistant") for message in inputs.messages]
    return TemplateInputs(messages, visit(inputs.tools, False), visit(inputs.variables, False))
