"""Splits the text of a prompt file into entries, with one reader for each format.

An entry is (location, record). A damaged record is replaced by its ValueError. If damage hides where the next
record starts, the error is raised instead.
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from nebulasd import checks
from nebulasd.prompts.records import (
    BESIDE_KEYS,
    OTHER_KEYS,
    choose,
    holds_prompt,
    is_conversation,
    is_list_of,
    plain_key,
)

Entry = tuple[str, Any]

FENCE = re.compile(r"(?m)^ *```\w* *$")  # what copying from Markdown leaves around the content
_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined by `cat` keep their byte-order marks
_MEMBER = re.compile(r"[^\s,:]")
_OUTLINE = json.JSONDecoder(parse_int=len)  # converts no integer, so a huge one spoils only its record
_TITLE_ROWS = 20
_LISTS = (
    "prompts",
    "data",
    "items",
    "records",
    "rows",
    "examples",
    "questions",
    "requests",
    "samples",
    "instances",
)


def text_entries(name: str, text: str, column: str | None) -> Iterator[Entry]:
    for number, line in enumerate(FENCE.sub("", text).split("\n"), 1):
        if line.strip():
            yield f"{name}, line {number}", line.strip()


class _Value(NamedTuple):
    """A JSON value, with its first line, its source text, and its parse by `_OUTLINE`."""

    line: int
    source: str
    outline: Any


class _Damage(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def json_entries(name: str, text: str, column: str | None) -> Iterator[Entry]:
    values = _json_values(name, FENCE.sub("", text))
    for value in values:
        if isinstance(value, _Damage):
            yield f"{name}, line {value.line}", value
            continue
        value, shared = _unwrapped(value, column) if len(values) == 1 else (value, {})
        outline = value.outline
        if isinstance(outline, list) and not is_conversation(outline) and not is_list_of(outline, int):
            for number, item in enumerate(_members(value), 1):
                yield (
                    f"{name}, line {item.line}, item {number}",
                    _with_shared_fields(shared, _record(item), column),
                )
        else:
            yield f"{name}, line {value.line}", _with_shared_fields(shared, _record(value), column)


def _json_values(name: str, text: str) -> list[_Value | _Damage]:
    """Return a file's top-level values: one for JSON, and one a line for JSON Lines."""
    try:
        return list(_scan(text, 1))
    except _Damage as damage:
        first = damage
    values: list[_Value | _Damage] = []
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            values += list(_scan(line, number))
        except _Damage as damage:
            values.append(damage.with_traceback(None))
    whole = sum(isinstance(value, _Value) and not lines[value.line - 1][0].isspace() for value in values)
    if 2 * whole < len(values):  # the lines are parts of a larger value
        raise ValueError(f"{name}, line {first.line}: {first}")
    return values


def _scan(text: str, first_line: int) -> Iterator[_Value]:
    line, start, end = first_line, 0, 0
    while found := _CONTENT.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            outline, end = _OUTLINE.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}, column {error.colno}"
            detail = f"{error.msg.removesuffix(' at')} at {place}"
            raise _Damage(line, f"the JSON that starts here is damaged ({detail})") from None
        except RecursionError:
            raise _Damage(line, "the JSON is nested too deeply") from None
        yield _Value(line, text[start:end], outline)


def _members(whole: _Value) -> Iterator[_Value]:
    """Yield a list's items, or an object's keys and values alternately."""
    line, start, end = whole.line, 0, 1
    while found := _MEMBER.search(whole.source, end, len(whole.source) - 1):
        line += whole.source.count("\n", start, found.start())
        start = found.start()
        outline, end = _OUTLINE.raw_decode(whole.source, start)
        yield _Value(line, whole.source[start:end], outline)


def _unwrapped(value: _Value, column: str | None) -> tuple[_Value, dict[str, Any]]:
    """Return the list inside a document such as `{"prompts": [...]}`, and the fields its records share."""
    outline = value.outline
    if not isinstance(outline, dict) or any(holds_prompt(key, column) for key in outline):
        return value, {}
    members = _members(value)
    fields = {plain_key(key.outline): item for key, item in zip(members, members)}
    lists = [
        item
        for key, item in fields.items()
        if key == "prompts" or (is_list_of(item.outline, dict) and (key in _LISTS or len(fields) == 1))
    ]
    if len(lists) != 1:
        return value, {}
    return lists[0], {
        key: _record(item) for key, item in fields.items() if key in BESIDE_KEYS and item is not lists[0]
    }


def _with_shared_fields(shared: dict[str, Any], record: Any, column: str | None) -> Any:
    if not shared or isinstance(record, ValueError):
        return record
    record = record if isinstance(record, dict) else {column or "prompt": record}
    record_keys = {plain_key(key) for key, value in record.items() if value is not None}
    return record | {key: value for key, value in shared.items() if key not in record_keys}


def _record(value: _Value) -> Any:
    try:
        return checks.json_text("the record", value.source)
    except ValueError as error:
        return error


class _Row(NamedTuple):
    number: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        return max(place for place, cell in enumerate(self.cells, 1) if cell)  # an index column has no name

    @property
    def is_prose(self) -> bool:
        return any(cell.startswith(" ") for cell in self.cells[1:])


def _headers(rows: list[_Row], column: str | None) -> list[_Row]:
    """Find the header row, and return it once for each delimiter that fits it.

    `rows` has the file's first rows, split by every delimiter. The header is the first row that names a
    prompt column and follows at most a title. If there is none, the widest row is returned.
    """

    def is_header(row: _Row) -> bool:
        named = {cell for cell in row.cells if holds_prompt(cell, column)}
        above = [other for other in rows if other.number < row.number and not other.is_prose]
        is_plain = not row.is_prose and all(other.width < max(row.width, 2) for other in above)
        is_known = any(plain_key(cell) in OTHER_KEYS for cell in set(row.cells) - named)
        return bool(named) and (row.number == numbers[0] or is_plain or is_known)

    numbers = sorted({row.number for row in rows})
    headers = sorted(filter(is_header, rows), key=lambda row: (row.number, -row.width))
    if not headers:
        return [max(rows, key=lambda row: (not row.is_prose, row.width, -row.number))]
    best = headers[0]
    next_number = next((number for number in numbers if number > best.number), None)
    below = [row for row in headers if row.number == next_number]
    if below and below[0].width > 1 and not below[0].is_prose:
        shape = below[0].number, best.delimiter, best.width
        is_its_row = any((row.number, row.delimiter, row.width) == shape for row in rows)
        if best.width == 1 or (best.is_prose and not is_its_row):  # a title: "Prompt", or "Text, and more"
            best = below[0]
    return [row for row in headers if (row.number, row.width) == (best.number, best.width)]


def csv_entries(name: str, text: str, column: str | None) -> list[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    rows = [
        _Row(number, delimiter, cells)
        for delimiter in ",;\t|"
        for number, cells in enumerate(islice(csv.reader(lines, delimiter=delimiter), _TITLE_ROWS), 1)
        if "".join(cells).strip() and not FENCE.fullmatch("".join(cells).strip())
    ]
    if not rows:
        return []
    headers = _headers(rows, column)
    number, _, header = headers[0]
    try:
        choose("columns", header, [cell for cell in header if holds_prompt(cell, column)])
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    used = {
        cell: place
        for place, cell in enumerate(header)
        if holds_prompt(cell, column) or plain_key(cell) in OTHER_KEYS
    }
    # A header of one column shows no delimiter, so the rows decide.
    readings, errors = [], []
    for _, delimiter, _ in headers:
        try:
            readings.append(list(_csv_rows(name, lines, delimiter, number, len(header), used)))
        except ValueError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    return min(readings, key=lambda entries: sum(isinstance(record, ValueError) for _, record in entries))


def _csv_rows(
    name: str, lines: list[str], delimiter: str, skip: int, width: int, used: dict[str, int]
) -> Iterator[Entry]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    done = 0  # lines read so far
    try:
        for number, row in enumerate(reader):
            where = f"{name}, line {done + 1}"
            source = "".join(lines[done : reader.line_num])
            done = reader.line_num
            content = "".join(row).strip()
            if number < skip or not content or FENCE.fullmatch(content):
                continue
            if any(row[width:]):
                problem = f"{len(row)} cells under {width} columns; quote cells with {delimiter!r}"
                yield where, ValueError(f"damaged CSV ({problem})")
            else:
                yield where, {key: _cell(row, place, source) for key, place in used.items()}
    except csv.Error as error:
        raise ValueError(f"{name}, line {done + 1}: damaged CSV ({error})") from None


def _cell(row: list[str], place: int, source: str) -> str:
    """Return a cell's text. White space around it is stripped as padding, unless it is inside quotes."""
    cell = row[place] if place < len(row) else ""
    quoted = '"' + cell.replace('"', '""') + '"'
    return cell if cell.strip() and quoted in source else cell.strip()
