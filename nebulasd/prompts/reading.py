"""Reads files of prompts: text, JSON, JSON Lines and CSV."""

import io
import json
import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path

from nebulasd.prompts.formats import FENCE, csv_entries, json_entries, text_entries
from nebulasd.prompts.records import PROMPT_KEYS, Prompt, plain_key, to_prompt

__all__ = ["FORMATS", "Prompt", "Skip", "read_prompts", "report_fault"]

Skip = Callable[[ValueError], None] | None

log = logging.getLogger("nebulasd")

_READERS = {"text": text_entries, "json": json_entries, "csv": csv_entries}
FORMATS = tuple(_READERS)
_BY_SUFFIX = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_NOT_TEXT = {
    (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz"): "is compressed or an archive; unpack it first",
    (".parquet", ".arrow", ".feather"): "is a Parquet or Arrow table; export it as JSON Lines or CSV",
    (".xlsx", ".xls", ".ods"): "is a spreadsheet; save it as CSV",
}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"]|\[\s*\d+\s*,)')
# A header that names a prompt column. In prose, a space follows a comma or a semicolon.
_LOOKS_LIKE_CSV = re.compile(rf'(?i)(.*[,;\t|])?"?({"|".join(PROMPT_KEYS)})"?([,;\t|](?! )|\n)')


def read_prompts(
    path: str,
    format: str | None = None,
    column: str | None = None,
    encoding: str | None = None,
    skip: Skip = None,
) -> list[Prompt]:
    """Read every prompt of a file, or of standard input for `-`. An error names the file and the line.

    If `skip` is given, an error that spoils only one record is passed to it, and that record is left out.
    """
    name = "standard input" if path == "-" else path
    suffix = Path(path).suffix.lower()
    for suffixes, problem in _NOT_TEXT.items():
        if suffix in suffixes and not format:
            raise ValueError(f"{name} {problem}")
    if column and format == "text":
        raise ValueError("--column needs JSON or CSV, not --format text")
    text = _read(path, name, encoding)
    stated = format or _BY_SUFFIX.get(suffix)
    format = stated or _guess(FENCE.sub("", text), column)
    if suffix == ".txt" and not stated and not column and format != "text":
        log.warning(
            "%s is read as one prompt a line; if it is %s, give --format %s", name, format.upper(), format
        )
        format = "text"
    try:
        return _prompts(name, text, format, column and plain_key(column), skip)
    except ValueError as error:
        if stated or format == "text":
            raise
        raise ValueError(f"{error}. It was taken for {format.upper()}; --format overrides that") from None


def report_fault(where: str, error: ValueError, skip: Skip) -> None:
    fault = ValueError(f"{where}: {error}")
    if skip is None:
        raise fault from None
    skip(fault)


def _prompts(name: str, text: str, format: str, column: str | None, skip: Skip) -> list[Prompt]:
    prompts = []
    for where, record in _READERS[format](name, text, column):
        try:
            if isinstance(record, ValueError):
                raise record
            prompts.append(to_prompt(where, record, column))
        except ValueError as error:
            report_fault(where, error, skip)
    if not prompts:
        raise ValueError(f"{name} holds no prompts")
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
        if b"\0" in error.object and error.encoding == "utf-8":
            raise ValueError(
                f"{name} is binary, not text; unpack it, or export it as JSON Lines or CSV"
            ) from None
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}: not {error.encoding} text; name its encoding, as in --encoding cp1252"
        ) from None
