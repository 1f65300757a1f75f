"""Reading the fields of a config.json. Each error names the field."""

from collections.abc import Iterator
from contextlib import contextmanager
from reprlib import repr as brief
from typing import Any

from nebulasd import checks

Raw = dict[str, Any]

MAX_SIZE = 2**24  # of any dimension; float32 cannot tell later positions apart


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    """Re-raise an error from parsing a config as a ValueError that starts with the checkpoint's name."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{name}: config.json is damaged: {error}") from None


def read_size(raw: Raw, key: str, default: int | None = None, high: int = MAX_SIZE) -> int:
    return checks.integer(f"config.json: {key}", default if raw.get(key) is None else raw[key], 1, high)


def read_number(raw: Raw, key: str, low: float, high: float, default: float | None = None) -> float:
    return checks.number(f"config.json: {key}", default if raw.get(key) is None else raw[key], low, high)


def read_switch(raw: Raw, key: str) -> bool:
    if raw.get(key) not in (None, False, True):
        raise ValueError(f"config.json: {key} must be true or false, not {brief(raw[key])}")
    return bool(raw.get(key))
