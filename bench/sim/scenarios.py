"""What `simulate`, `plan` and `bench paper` share: profile files, flags, and the metrics of a run."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from nebulasd.bench.sim.estimate import CARDS, NAMED, estimate, find_card, named_profile
from nebulasd.runtime.setup.flags import from_args
from nebulasd.scheduler.records.metrics import Metrics, Timing, latencies, steady_window, summarize
from nebulasd.scheduler.records.stats import Record
from nebulasd.scheduler.sim.profile import PAPER, Profile
from nebulasd.scheduler.sim.recording import Recording
from nebulasd.scheduler.sim.scenario import Conditions, Scenario, Traffic
from nebulasd.scheduler.sim.simulator import Outcome

Window = tuple[float, float]
T = TypeVar("T")

PAPER_WINDOW = (1.0, 2.5)  # appendix H
MAX_GPUS = 1024
PAPER_SETTING = "the paper's times for Qwen3-8B with its slow Qwen3-0.6B, on an RTX 4090"
SMOLLM2 = Path(__file__).with_name("smollm2-rounds.json")  # a recording without its text


def read_profile(source: str) -> Profile:
    """Return the profile with a built-in name, or read a file that `bench stages` wrote."""
    if source == "paper":
        return PAPER
    if source in NAMED:
        return named_profile(source)
    hint = f"give paper, {', '.join(NAMED)}, or the profile.json of `nebulasd bench stages --out DIR`"
    return _read("profile", source, Profile.from_dict, hint)


def read_recording(source: str) -> Recording:
    hint = "give smollm2, or the rounds.json of `nebulasd bench throughput --out DIR`"
    return _read("replay", str(SMOLLM2) if source == "smollm2" else source, Recording.from_dict, hint)


def _read(flag: str, source: str, parse: Callable[[object], T], hint: str) -> T:
    try:
        return parse(json.loads(Path(source).read_bytes(), parse_int=_integer))
    except OSError as error:
        raise ValueError(f"{flag} {source}: {error.strerror}; {hint}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{flag} {source} is not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{flag} {source}: {error}") from None


def _integer(digits: str) -> float:
    """Parse a huge integer as a float, so that its field's range check refuses it by name."""
    return int(digits) if len(digits) < 100 else float(digits)


def add_machine_flags(parser: argparse.ArgumentParser, gpus_required: bool, profile: str) -> None:
    """Add the flags that describe the machines. `profile` is used if no flag names models or times."""
    parser.set_defaults(default_profile=profile)
    parser.add_argument("--target", metavar="MODEL", help="estimate stage times for this model's shape")
    parser.add_argument("--draft", metavar="MODEL", help="and for this draft model or head (Qwen3.5: mtp)")
    parser.add_argument("--gpu", metavar="NAME", help=f"on this card: {', '.join(CARDS)} (default: h100)")
    parser.add_argument(
        "--profile",
        action="append",
        metavar="NAME|FILE",
        help=f"times in place of an estimate: paper, h100 or a file; repeat per node (default: {profile})",
    )
    parser.add_argument(
        "--gpus", required=gpus_required, metavar="G[,G...]", help="GPUs of each node, as in 8 or 4,2"
    )
    parser.add_argument(
        "--replay",
        metavar="NAME|FILE",
        help="`smollm2`, or the rounds.json of `bench throughput --out`: real rounds",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def read_machines(args: argparse.Namespace) -> tuple[tuple[Profile, ...], tuple[int, ...]]:
    asked = [f"--{name}" for name in ("target", "draft", "gpu") if getattr(args, name) is not None]
    if asked and args.profile:
        print(
            f"nebulasd: --profile has the stage times, so {', '.join(asked)} changes nothing", file=sys.stderr
        )
    if asked and not args.profile:
        card = find_card("h100" if args.gpu is None else args.gpu)
        profiles: tuple[Profile, ...] = (estimate(args.target, args.draft, card),)
    else:
        profiles = tuple(map(read_profile, args.profile or [args.default_profile]))
    counts = [] if args.gpus is None else args.gpus.split(",")
    gpus = tuple(int(count) if count.strip().isdecimal() and len(count) < 100 else 0 for count in counts)
    if 0 in gpus or sum(gpus) > MAX_GPUS:
        raise ValueError(
            f"gpus must be each node's count, as in 8 or 4,2, up to {MAX_GPUS} in all; not {args.gpus!r}"
        )
    if len(profiles) not in (1, len(gpus)):
        raise ValueError(
            f"gpus must have one count for each of the {len(profiles)} profiles, as in --gpus 4,2"
        )
    return profiles, gpus


def assumed(scenario: Scenario) -> str:
    """Describe the models, the card and the acceptance rate that a result assumes."""
    names = dict.fromkeys(PAPER_SETTING if each is PAPER else each.name for each in scenario.profiles)
    acceptance = f"acceptance {scenario.conditions.acceptance:g}"
    rounds = f"{scenario.replay.label}, {acceptance}" if scenario.replay else f"{acceptance} (--acceptance)"
    return "; ".join([*names, rounds])


def read_load(args: argparse.Namespace, prefill: bool) -> tuple[Traffic, Conditions, Recording | None]:
    """Read the traffic, conditions and recording from the flags.

    Under --replay, the lengths and the acceptance rate are the recording's means, for estimates and titles.
    """
    traffic, conditions = from_args(args, Traffic), from_args(args, Conditions, prefill=prefill)
    replay = None if args.replay is None else read_recording(args.replay)
    if isinstance(getattr(args, "tree_size", None), int) and not (replay and replay.has_runners_up):
        print("nebulasd: every proposal is a chain, since no --replay has runners-up", file=sys.stderr)
    if replay is None:
        return traffic, conditions, None
    for name in ("acceptance", "acceptance_spread", "length_spread"):
        if hasattr(args, name):
            raise ValueError(
                f"--{name.replace('_', '-')} is for synthetic rounds; leave it out with --replay"
            )
    replay = replay.resized(getattr(args, "input_len", None), getattr(args, "output_len", None))
    traffic = replace(
        traffic,
        input_len=round(fmean(answer.prompt_len for answer in replay.answers)),
        output_len=round(fmean(len(answer.agreed) for answer in replay.answers)),
    )
    return traffic, replace(conditions, acceptance=round(replay.agreement, 3)), replay


def in_flight(traffic: Traffic) -> int:
    """The most requests that the traffic has in the engine at once."""
    return min(traffic.requests, traffic.concurrency or traffic.requests)


def window(scenario: Scenario, outcome: Outcome) -> Window:
    """Return the time span to measure.

    That is the paper's window if the profile is the paper's and every request is present throughout it, and
    otherwise the steady window.
    """
    start, end = PAPER_WINDOW
    lengths = scenario.draw()[2]
    present = len(outcome.timings) == len(lengths) and all(
        t.arrived < start and (t.tokens < length or t.last > end)
        for t, length in zip(outcome.timings, lengths)
    )
    present &= outcome.seconds > end
    return PAPER_WINDOW if scenario.profiles[0] is PAPER and present else steady_window(outcome.records)


def measure(scenario: Scenario, outcome: Outcome, window: Window) -> Metrics:
    """Return a run's metrics over the window. The latencies and the `overall` rate cover the whole run."""
    specs = scenario.specs()
    profiles = [scenario.profile(spec.node) for spec in specs]
    curves = [np.array(profile.stages[spec.stage].sm_active).T for spec, profile in zip(specs, profiles)]
    depth = scenario.settings.depth  # a curve holds only for the depth at which it was taken
    known = all(map(np.size, curves)) and all(p.settings.get("depth", depth) == depth for p in profiles)
    known &= scenario.assumption is None

    def sm_active(record: Record) -> float:
        return float(np.interp(record.rows, *curves[record.worker]))

    devices = {spec.id: spec.device for spec in specs}
    requests = in_flight(scenario.traffic)
    metrics = summarize(outcome.records, window, devices, requests, sm_active if known else None)
    metrics["overall_tokens_per_s"] = outcome.stats.generated / max(outcome.seconds, 1e-9)
    metrics["tokens_per_round"] = outcome.stats.tokens_per_round
    return metrics | latencies(outcome.timings) | {"request_ms": request_ms(outcome.timings)}


def request_ms(timings: Sequence[Timing]) -> float:
    """The mean time from a request's arrival to its last token."""
    return 1e3 * float(np.mean([timing.last - timing.arrived for timing in timings if timing.tokens]))


def merit(metrics: dict[str, Any], traffic: Traffic) -> float:
    """Score a run, higher being better: by tokens/s, or by request latency if arrivals fix the throughput."""
    return 1 / max(metrics["request_ms"], 1e-9) if traffic.request_rate else metrics["tokens_per_s"]
