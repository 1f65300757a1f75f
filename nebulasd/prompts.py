"""Reads files of prompts: text, JSON, JSON Lines and CSV."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.messages import read_messages

FORMATS = ("text", "json", "csv")
_BY_SUFFIX = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_LIST_KEYS = ("messages", "turns", "conversations")
_PROMPT_KEYS = ("prompt", "text", *_LIST_KEYS)
_ID_KEYS = ("id", "question_id", "prompt_id", "task_id", "request_id", "custom_id")
_SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"]|\[\s*\d+\s*,)')
# A header that names a prompt column. In prose, a space follows a comma or a semicolon.
_LOOKS_LIKE_CSV = re.compile(rf'(?i)(.*[,;\t|])?"?({"|".join(_PROMPT_KEYS)})"?([,;\t|](?! )|\n)')
_FENCE = re.compile(r"(?m)^ *```\w* *$")  # what copying from Markdown leaves around the content
_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined by `cat` keep their byte-order marks
_TITLE_ROWS = 20


@dataclass(frozen=True)
class Prompt:
    where: str  # for error messages
    content: str | list[int] | list[dict[str, Any]]  # text, token ids or messages
    id: Any = None
    category: str | None = None  # benchmarks report each one apart


def read_prompts(
    path: str, format: str | None = None, column: str | None = None, encoding: str | None = None
) -> list[Prompt]:
    """Every prompt of a file, or of standard input for `-`. A fault names the file and the line."""
    name = "standard input" if path == "-" else path
    text = _read(path, name, encoding)
    keys = (_key(column),) if column else _PROMPT_KEYS
    stated = format or _BY_SUFFIX.get(Path(path).suffix.lower())
    format = stated or _guess(_FENCE.sub("", text), column)
    reader = {"text": _text_records, "json": _json_records, "csv": _csv_records}[format]
    if column and format == "text":
        raise ValueError("--column needs JSON or CSV, not --format text")
    try:
        prompts = [_prompt(where, record, keys) for where, record in reader(name, text, keys)]
        if not prompts:
            raise ValueError(f"{name} holds no prompts")
    except ValueError as error:
        if stated or format == "text":
            raise
        raise ValueError(f"{error}. It was taken for {format.upper()}; --format overrides that") from None
    return prompts


def _guess(text: str, column: str | None) -> str:
    if _LOOKS_LIKE_JSON.match(text):
        return "json"
    return "csv" if column or _LOOKS_LIKE_CSV.match(text.lstrip()) else "text"


def _read(path: str, name: str, encoding: str | None) -> str:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), encoding or json.detect_encoding(data)).read()
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a known text encoding") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}: not {error.encoding} text; name its encoding, as in --encoding cp1252"
        ) from None


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _prompt(where: str, record: Any, keys: tuple[str, ...]) -> Prompt:
    try:
        if not isinstance(record, dict):
            return Prompt(where, _content(record))
        fields = {_key(key): value for key, value in record.items() if value is not None}
        named = [key for key in record if _key(key) in keys]
        chosen = _choose("keys", record, [key for key in named if record[key] is not None] or named)
        key, value = _key(chosen), record[chosen]
        if key in _LIST_KEYS and isinstance(value, str) and value.startswith("["):
            value = _list_in_cell(chosen, value)
        if key == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
            value = value[0]  # the later turns follow answers that do not exist yet
        id = next((fields[key] for key in _ID_KEYS if key in fields), None)
        return Prompt(where, _content(value), id, str(fields.get("category", "")).strip() or None)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _list_in_cell(name: str, cell: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise ValueError(f"{name} must be a list in JSON, not {brief(cell)}") from None


def _choose(noun: str, names: Iterable[str], matches: list[str]) -> str:
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(brief(name) for name in islice(names, 30))
    problem = "more than one could be the prompt" if matches else "none is known as a prompt"
    raise ValueError(f"of the {noun} {listed}, {problem}; name the right one with --column")


def _content(value: Any) -> str | list[int] | list[dict[str, Any]]:
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ValueError("the prompt is empty")
    if isinstance(value, str):
        return checks.text("the prompt", value)
    if _is_list_of(value, int):
        return value
    if not _is_list_of(value, dict):
        raise ValueError(f"a prompt is text, a list of token ids or a list of messages, not {brief(value)}")
    messages = read_messages([_message(message) for message in value])
    while messages and messages[-1]["role"] == "assistant":  # a data set's own answer
        messages.pop()
    if not messages:
        raise ValueError("the conversation has no turn for the model to answer")
    return messages


def _message(given: dict[str, Any]) -> dict[str, Any]:
    names = {"from": "role", "value": "content"}  # ShareGPT's
    message = {names.get(_key(key), _key(key)): value for key, value in given.items()}
    if isinstance(role := message.get("role"), str):
        message["role"] = _SPEAKERS.get(_key(role), _key(role))
    return message


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def _text_records(name: str, text: str, keys: tuple[str, ...]) -> Iterable[tuple[str, Any]]:
    for number, line in enumerate(_FENCE.sub("", text).split("\n"), 1):
        if line.strip():
            yield f"{name}, line {number}", line.strip()


def _json_records(name: str, text: str, keys: tuple[str, ...]) -> Iterable[tuple[str, Any]]:
    values = list(_json_values(name, _FENCE.sub("", text)))
    for line, value in values:
        where = f"{name}, line {line}" if len(values) > 1 else name
        if isinstance(value, dict) and len(values) == 1 and not any(_key(key) in keys for key in value):
            lists = [item for key, item in value.items() if _key(key) == "prompts" or _is_list_of(item, dict)]
            value = lists[0] if len(lists) == 1 else value
        is_chat = _is_list_of(value, dict) and {"role", "content"} <= _message(value[0]).keys()
        if isinstance(value, list) and not is_chat and not _is_list_of(value, int):
            yield from ((f"{where}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value


def _json_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """The values of a document and the lines they start on: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _CONTENT.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            detail = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise ValueError(
                f"{name}, line {line}: the JSON that starts here is damaged ({detail})"
            ) from None
        except RecursionError:
            raise ValueError(f"{name}, line {line}: the JSON is nested too deeply") from None
        yield line, value


def _csv_records(name: str, text: str, keys: tuple[str, ...]) -> Iterable[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def rank(candidate: tuple[str, int, list[str]]) -> tuple[bool, int, int]:
        """The header is the widest early row that names a prompt column, under whichever delimiter."""
        _, number, row = candidate
        width = max(place for place, cell in enumerate(row) if cell)  # an index column has no name
        return any(_key(cell) in keys for cell in row), width, -number

    candidates = [
        (delimiter, number, row)
        for delimiter in ",;\t|"
        for number, row in enumerate(
            islice(csv.reader(io.StringIO(text), delimiter=delimiter), _TITLE_ROWS), 1
        )
        if any(row)
    ]
    if not candidates:
        return []
    best = max(candidates, key=rank)
    _, number, header = best
    try:
        _choose("columns", header, [cell for cell in header if _key(cell) in keys])
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    errors = []
    # A header of one column shows no delimiter, so the rows decide.
    for delimiter in (candidate[0] for candidate in candidates if rank(candidate) == rank(best)):
        try:
            return _csv_rows(name, text, delimiter, header, skip=number)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _csv_rows(name: str, text: str, delimiter: str, header: list[str], skip: int) -> list[tuple[str, Any]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    records, line = [], 1
    try:
        for number, row in enumerate(reader):
            content = "".join(row).strip()
            if number >= skip and content and not _FENCE.fullmatch(content):
                if any(row[len(header) :]):
                    raise csv.Error(
                        f"{len(row)} cells under {len(header)} columns; quote cells with {delimiter!r}"
                    )
                cells = [cell.strip() for cell in row] + [""] * len(header)
                records.append((f"{name}, line {line}", dict(zip(header, cells))))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{name}, line {line}: damaged CSV ({error})") from None
    return records
