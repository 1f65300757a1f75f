"""Validates users' values. A check returns the value in its plain type, or raises ValueError naming it."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

MAX_NESTING = 128  # far below what templates and Python's own JSON can follow


class BadField(ValueError):
    """An error in one field of a request, such as `messages[0].role`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field = field

    def __str__(self) -> str:
        return self.args[1]


class TooLong(BadField):
    """A prompt that leaves no room for output."""


class TooDeep(BadField):
    """Lists and objects that are nested more than `MAX_NESTING` levels deep."""


def bad(name: str, problem: str) -> BadField:
    return BadField(name, f"{name} {problem}")


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Attribute any ValueError raised inside the block to `field`, as a `BadField`."""
    try:
        yield
    except BadField as error:
        error.field = field
        raise
    except ValueError as error:
        raise BadField(field, str(error)) from None


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise bad(name, f"must be an integer{_bounds(low, high)}, not {brief(value)}")


def number(name: str, value: Any, low: float, high: float) -> float:
    real: Any = value
    if isinstance(value, Real) and not isinstance(value, bool) and low <= real <= high:
        return float(value)
    raise bad(name, f"must be a number{_bounds(low, high)}, not {brief(value)}")


def boolean(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise bad(name, f"must be true or false, not {brief(value)}")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise bad(name, f"must be a string, not {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise bad(name, f"is not valid Unicode: a lone surrogate at character {error.start}") from None
    return value


def items(name: str, value: Any, most: float = math.inf) -> list[Any]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise bad(name, f"must be a list, not {brief(value)}")
    if len(value) > most:
        raise bad(name, f"has {len(value)} entries; the limit is {most}")
    return list(value)


def mapping(name: str, value: Any, most: float = math.inf) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise bad(name, f"must be an object of keys and values, not {brief(value)}")
    if len(value) > most:
        raise bad(name, f"has {len(value)} entries; the limit is {most}")
    return value


def option(name: str, value: Any, kind: type, choices: tuple[str, ...], low: float, high: float) -> None:
    """Check that an option is one of `choices`, or a number of type `kind` from `low` to `high`.

    If `kind` is not numeric and there are no choices, any instance of `kind` passes.
    """
    if isinstance(value, str) and value in choices:
        return
    allowed = [repr(choice) for choice in choices]
    if kind in (int, float):
        if type(value) in (int, kind) and low <= value <= high and value != math.inf:
            return
        allowed.append(f"{'an integer' if kind is int else 'a number'}{_bounds(low, high)}")
    elif not choices:
        if isinstance(value, kind):
            return
        allowed.append(f"a {kind.__name__}")
    raise bad(name, f"must be {' or '.join(allowed)}, not {brief(value)}")


def shallow(name: str, value: Any) -> Any:
    """Return `value`, unless it is nested more than `MAX_NESTING` levels deep."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner = [each.values() if isinstance(each, dict) else each for each in level if _is_container(each)]
        if not inner:
            return value
        level = [item for each in inner for item in each]
    raise _too_deep(name)


def json_text(name: str, source: str) -> Any:
    """Parse JSON text, within the limits on nesting and on an integer's digits."""
    try:
        return shallow(name, json.loads(source, parse_int=lambda digits: _json_integer(name, digits)))
    except json.JSONDecodeError as error:
        raise bad(name, f"is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep(name) from None


def _json_integer(name: str, digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        limit = sys.get_int_max_str_digits()
        raise bad(name, f"holds a number of {len(digits)} digits; the limit is {limit}") from None


def _is_container(value: Any) -> bool:
    return isinstance(value, (dict, list, tuple))


def _too_deep(name: str) -> TooDeep:
    return TooDeep(name, f"{name} is nested too deeply; the limit is {MAX_NESTING} levels")


def _bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
