"""The configurations of our own engine that a benchmark can compare."""

import argparse
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from nebulasd.bench.common.flags import proposers
from nebulasd.runtime.setup.flags import add_flags
from nebulasd.runtime.setup.options import Options

# What each built-in system changes in the engine options.
OURS: dict[str, dict[str, Any]] = {
    "engine": {},
    "plain": dict(draft="none", draft_config=None, lookup="none", depth=0, draft_workers=None, trace=None)
    | dict(verifier="exact"),
    "paired": dict(topology="paired", policy=None, trace=None),
    "colocated": dict(topology="colocated", policy=None, cohorts=1, trace=None),
    "ray": dict(executor="ray", ray_address="local", trace=None),
}
FIXED = ("target", "load_format")  # every system runs the same weights


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def add_variant_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="NAME=FLAGS",
        help="also run the engine with these flags on top, as in 'fixed=--depth 4'; repeatable",
    )


def describe_variants(systems: Mapping[str, Options]) -> str:
    """Name each `--variant`'s proposers, for the end of a title."""
    return "".join(
        f"; {name} has {proposers(options)}" for name, options in systems.items() if name not in OURS
    )


def parse_variants(flags: Sequence[str], base: Options, taken: Collection[str]) -> dict[str, Options]:
    """Parse each `--variant NAME=FLAGS`, and return the `base` options with those flags applied."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    add_flags(parser, Options, without=FIXED)
    variants: dict[str, Options] = {}
    for flag in flags:
        name, equals, arguments = (part.strip() for part in flag.partition("="))
        if not name or not equals:
            raise ValueError(f"--variant takes NAME=FLAGS, as in 'fixed=--depth 4', not {flag!r}")
        if name in variants or name in taken:
            raise ValueError(f"--variant: the name {name!r} is taken")
        try:
            changes: dict[str, Any] = dict(trace=None) | vars(parser.parse_args(shlex.split(arguments)))
            if changes.get("draft", base.draft) != base.draft:  # the base draft_config is for another class
                changes.setdefault("draft_config", None)
            variants[name] = replace(base, **changes)
        except ValueError as error:
            raise ValueError(f"--variant {name}: {error}") from None
    return variants
