"""Checks of users' values. Each returns the value in its plain type, or raises ValueError naming it."""

import math
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise ValueError(f"{name} must be an integer{_bounds(low, high)}, not {brief(value)}")


def number(name: str, value: Any, low: float, high: float) -> float:
    real: Any = value
    if isinstance(value, Real) and not isinstance(value, bool) and low <= real <= high:
        return float(value)
    raise ValueError(f"{name} must be a number{_bounds(low, high)}, not {brief(value)}")


def boolean(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise ValueError(f"{name} must be true or false, not {brief(value)}")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} is not valid Unicode: a lone surrogate at character {error.start}"
        ) from None
    return value


def items(name: str, value: Any, most: float = math.inf) -> list[Any]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError(f"{name} must be a list, not {brief(value)}")
    if len(value) > most:
        raise ValueError(f"{name} has {len(value)} entries; the limit is {most}")
    return list(value)


def mapping(name: str, value: Any, most: float = math.inf) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object of keys and values, not {brief(value)}")
    if len(value) > most:
        raise ValueError(f"{name} has {len(value)} entries; the limit is {most}")
    return value


def _bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
