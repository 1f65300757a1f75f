"""Checked reading of the simulator's JSON files. Every error is a ValueError that names the field's path."""

from collections.abc import Callable
from reprlib import repr as brief
from typing import Any, TypeVar

from nebulasd import checks

T = TypeVar("T")
REQUIRED: Any = object()


class Fields:
    """One JSON object. `prefix` starts the paths of its fields, and is by default its name and a dot."""

    def __init__(self, name: str, raw: object, prefix: str | None = None) -> None:
        self._values = checks.mapping(name, raw)
        self._prefix = f"{name}." if prefix is None else prefix

    def path(self, key: str) -> str:
        return self._prefix + key

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        value = self._values.get(key, default)
        if value is REQUIRED:
            raise ValueError(f"{self.path(key)} is missing")
        return value

    def read(self, key: str, check: Callable[..., T], *bounds: float, default: Any = REQUIRED) -> T:
        """Return `check(path, value, *bounds)`. A check is `Fields`, or a function like `checks.integer`."""
        return check(self.path(key), self.get(key, default), *bounds)

    def check_version(self, newest: int) -> None:
        """Every version from 1 to `newest` stays readable."""
        version = self.get("version")
        if version not in range(1, newest + 1):
            known = "version 1" if newest == 1 else f"versions 1 to {newest}"
            raise ValueError(f"version is {brief(version)}, and this release reads {known}")


def numbers(name: str, raw: object, low: float, high: float, whole: bool = False) -> list[Any]:
    """Check a list of numbers, or of integers if `whole`, from `low` to `high`."""
    values = checks.items(name, raw)
    check = checks.integer if whole else checks.number
    usual = (int,) if whole else (int, float)
    for i, value in enumerate(values):
        if type(value) not in usual or not low <= value <= high:  # a quick test first, as lists can be long
            check(f"{name}[{i}]", value, low, high)
    return values
