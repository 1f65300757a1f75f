"""Command-line flags, generated from the fields of a dataclass of options."""

import argparse
import json
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import fields
from typing import Any, TypeVar

from nebulasd import checks
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.settings import Checked

S = TypeVar("S", bound=Checked)

MODEL_OPTIONS = (
    "target",
    "draft",
    "quantization",
    "dtype",
    "max_model_len",
    "tensor_parallel_size",
    "threads",
)
PAPER_OPTIONS = (
    "draft_workers",
    "target_workers",
    "topology",
    "cohorts",
    "kv",
    "transfer",
    "policy",
    "draft_ahead",
    "max_draft_batch",
    "max_target_batch",
    "host_kv_tokens",
    "draft_interval_ms",
    "target_interval_ms",
    "slack_ms",
)


def add_flags(
    parser: argparse.ArgumentParser,
    kind: type[Checked],
    title: str = "engine options",
    *,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
) -> None:
    """Add a group of flags to `parser`, one for each field of the dataclass `kind`."""
    group = parser.add_argument_group(title)
    specs = {spec.name: spec for spec in fields(kind)}
    for spec in [specs[name] for name in (specs if only is None else only) if name not in without]:
        meta = spec.metadata
        flag = "--" + spec.name.replace("_", "-")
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


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --target")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that a newcomer needs, which go at the top of a command's help."""
    add_flags(parser, Options, "models", only=MODEL_OPTIONS)


def add_other_engine_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Options, "more engine options", without=(*MODEL_OPTIONS, *PAPER_OPTIONS))
    add_flags(parser, Options, "worker pools and scheduling, as in the paper", only=PAPER_OPTIONS)


def options_with_model(args: argparse.Namespace) -> Options:
    if args.model is not None and getattr(args, "target", args.model) != args.model:
        # Neither value is printed, since a stray argument may be an API key.
        raise ValueError("MODEL and --target name two models; give one of them")
    return from_args(args, Options, target=args.model)


def from_args(args: argparse.Namespace, kind: type[S], **defaults: Any) -> S:
    """Build `kind` from the flags that were given, which override `defaults`. The dataclass checks them."""
    given = {spec.name: getattr(args, spec.name) for spec in fields(kind) if hasattr(args, spec.name)}
    return kind(**defaults | given)


def to_flags(options: Checked) -> list[str]:
    """Return the flags that `from_args` turns back into these options."""
    flags = []
    for spec in fields(options):
        value = getattr(options, spec.name)
        name = spec.name.replace("_", "-")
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
