"""Command-line flags, generated from the fields of a dataclass of options."""

import argparse
import json
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import fields
from typing import Any, TypeVar

from nebulasd import checks
from nebulasd.scheduler.settings import Checked

S = TypeVar("S", bound=Checked)


def add_flags(
    parser: argparse.ArgumentParser,
    kind: type[Checked],
    title: str = "engine options",
    *,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
) -> None:
    group = parser.add_argument_group(title)
    for spec in fields(kind):
        if spec.name in without or (only is not None and spec.name not in only):
            continue
        meta, flag = spec.metadata, "--" + spec.name.replace("_", "-")
        help = meta["help"] + ("" if spec.default is None else f" (default: {spec.default})")
        how: dict[str, Any]
        if meta["kind"] is bool:
            how = dict(action=argparse.BooleanOptionalAction)
        elif meta["kind"] is str:
            how = dict(choices=meta["choices"] or None)
        elif meta["kind"] is dict:
            how = dict(type=_json, metavar="JSON")
        else:
            how = dict(type=_number, metavar="|".join([*meta["choices"], "N"]))
        # A command's own --seed, for its sampling or its traffic, serves the engine too.
        with suppress(argparse.ArgumentError) if spec.name == "seed" else nullcontext():
            group.add_argument(flag, default=argparse.SUPPRESS, help=help, **how)


def from_args(args: argparse.Namespace, kind: type[S], **defaults: Any) -> S:
    """The flags that were given, over `defaults`. The dataclass checks them."""
    given = {spec.name: getattr(args, spec.name) for spec in fields(kind) if hasattr(args, spec.name)}
    return kind(**defaults | given)


def to_flags(options: Checked) -> list[str]:
    """The flags that `from_args` turns back into these options."""
    flags = []
    for spec in fields(options):
        value, name = getattr(options, spec.name), spec.name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


def _json(text: str) -> Any:
    try:
        return checks.json_text("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _number(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text
