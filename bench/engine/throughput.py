"""The engine end to end, beside its own plain decoding, the fixed placements, Ray, transformers and peers."""

import argparse
import multiprocessing
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from statistics import fmean

import numpy as np
import torch

from nebulasd import checks
from nebulasd.bench.common import report
from nebulasd.bench.common.flags import describe, is_exact, resolve, stage_roofline
from nebulasd.bench.common.isolated import isolated
from nebulasd.bench.common.roofline import Machine
from nebulasd.bench.common.spread import LEAST_SAMPLES, resampled, with_intervals
from nebulasd.bench.common.timing import measure_machine
from nebulasd.bench.engine import hf, race, recorder, structured, turns
from nebulasd.bench.engine.throughput_goals import EDITING, NOT_EDITING, JudgedRun, judge
from nebulasd.bench.engine.turns import Measurement
from nebulasd.bench.engine.variants import OURS, add_variant_flag, describe_variants, parse_variants
from nebulasd.bench.engine.workloads import RequestSet, make_loads
from nebulasd.ragged import common_length
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.records import speculation
from nebulasd.scheduler.records.metrics import decode_rate
from nebulasd.scheduler.sim.scenario import Traffic

THEIRS = ("generate_batch", "generate", "assisted")
GPU = dict(requests=256, input_len=128, output_len=128)
CPU = dict(requests=16, input_len=32, output_len=32)
QUICK = dict(requests=4, input_len=8, output_len=8)
LEAST_AGREEMENT = 0.9  # in float32, where only a near tie of two logits can make outputs differ
LEAST_PEER_AGREEMENT = 0.25  # a peer may compute in 16 bits, and diverge at any close pair of logits
SERVICE = (
    *("overall_tokens_per_s", "decode_tokens_per_s", "tokens_per_s", "rounds_per_s"),
    *("ttft_median_ms", "ttft_p99_ms", "tpot_median_ms", "tpot_p99_ms", "agreement", "over_floor"),
)
INSIDE = (
    *("target_depth", "draft_batch", "target_batch", "busy_share"),
    *("kv_wait_share", "fetched_mib", "written_mib", "start_s"),
)
SPECULATION = tuple(speculation.figures(speculation.Speculation()))
CATEGORY_KEYS = ("category", "concurrency", "requests")

# Not the workers' fork server: transformers and the roofline get the user's own environment.
_SPAWN = multiprocessing.get_context("spawn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--systems",
        metavar="NAME,NAME",
        help=f"of ours {', '.join(OURS)}; of transformers' {', '.join(THEIRS)} (default: engine, plain, "
        "and generate_batch on a GPU or the other two on a CPU)",
    )
    add_variant_flag(parser)
    parser.add_argument("--prompts", metavar="FILE", help="in place of random tokens; as for `generate`")
    parser.add_argument("--stop-at-end", action="store_true", help="end each output at the model's end token")
    parser.add_argument(
        "--structured", action="store_true", help="built-in prompts, each answered in JSON under its schema"
    )
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="race this OpenAI-compatible server of the same target, in turns with ours; repeatable",
    )
    parser.add_argument("--concurrencies", metavar="N,N", help="a run at each of these")
    parser.add_argument(
        "--waves", type=int, metavar="N", help="each run has N x concurrency requests (default: 1)"
    )
    parser.add_argument(
        "--synthetic-acceptance",
        type=float,
        metavar="P",
        help="do all the work, but accept each proposed token with this probability",
    )
    add_flags(parser, Traffic, "traffic")
    add_flags(parser, Options)
    parser.epilog = (
        f"Unlike the defaults above, requests, input length and output length here are {tuple(GPU.values())} "
        f"on a GPU and {tuple(CPU.values())} on a CPU, and prefix caching is off."
    )


def run(args: argparse.Namespace) -> None:
    synthetic = args.synthetic_acceptance
    if synthetic is not None:
        checks.number("--synthetic-acceptance", synthetic, 0, 1)
    # Loads repeat prompts, so with prefix reuse only the first would prefill.
    options = from_args(args, Options, enable_prefix_caching=False)
    setup, devices = resolve(options if synthetic is None else options.without_default_lookup())
    options = setup.options
    device = devices[TARGET][0]
    on_gpu = device != "cpu"
    used = devices[DRAFT] + devices[TARGET]
    sizes = QUICK if args.quick else GPU if on_gpu else CPU
    target = setup.stages[TARGET]
    loads = structured.make_loads(args, target) if args.structured else make_loads(args, target, sizes)
    peers = race.parse_peers(args.peer, [*OURS, *THEIRS])
    systems = _systems(args, setup, on_gpu, loads[0].traffic)
    ours = {system: replace(options, **OURS[system]) for system in systems if system in OURS}
    ours |= parse_variants(args.variant, options, [*OURS, *THEIRS, *peers, *CATEGORY_KEYS])
    for system in ours.keys() - {"engine", "plain", "ray"}:  # refuse what cannot start before anything runs
        resolve(ours[system])
    results = _run_ours(ours, peers, loads, synthetic, on_gpu)
    results |= {
        system: _run_transformers(system, setup, device, loads) for system in systems if system in THEIRS
    }
    results = {system: results[system] for system in (*systems, *results)}
    settings = asdict(options) | asdict(loads[0].traffic) | dict(prompts=args.prompts)
    settings |= dict(stop_at_end=args.stop_at_end, structured=args.structured)
    settings |= dict(peers=list(peers), variants=args.variant)
    paced = bool(loads[0].traffic.request_rate)
    if "plain" in results and not paced:
        settings["machine"] = _add_rooflines(results["plain"], loads, setup, devices[TARGET])._asdict()
    lossy = {system: each.verifier for system, each in ours.items() if each.custom_verifier}
    results = dict(sorted(results.items(), key=lambda item: item[0] in lossy))  # the first is the reference
    weights = {system: (ours.get(system) or options).load_quantization for system in results}
    for load_quantization in {*weights.values()}:
        _add_agreement(
            {s: runs for s, runs in results.items() if weights[s] == load_quantization}, synthetic is not None
        )
    rows = [
        dict(system=system, concurrency=load.concurrency, requests=len(load.prompts), **runs[i].figures)
        for i, load in enumerate(loads)
        for system, runs in results.items()
    ]
    label = f"; synthetic acceptance {synthetic:g}" if synthetic is not None else ""
    label += "".join(f"; {system} is not exact: its verifier is {name}" for system, name in lossy.items())
    _show(
        rows,
        f"{describe(setup, used, with_lookup=True)}{describe_variants(ours)}; {_traffic(args, loads)}{label}",
    )
    by_category = _by_category(results, loads)
    if by_category:
        report.table(by_category, f"By category, tokens/s after each request's first{label}")
        if "plain" in results and len(results) > 1:
            report.table([*map(_over_plain, by_category)], f"By category, speed-up over plain{label}")
    if options.load_format == "dummy":
        label = f"; random weights{label}"
    judged = JudgedRun(
        options=options,
        on_gpu=on_gpu,
        devices=len(set(used)),
        paced=paced,
        acceptance=synthetic,
        peers=tuple(peers),
        prompt_tokens=fmean(map(len, loads[0].prompts)),
        ours=ours,
        by_category=by_category,
        structured=args.structured,
    )
    if targets := judge([row for row in rows if row["system"] not in lossy], judged):
        exact = {system: runs for system, runs in results.items() if system not in lossy}
        targets = with_intervals(targets, partial(_judge_resampled, exact, loads, judged))
        report.table(targets, f"{report.TARGETS_TITLE} This run: depth {options.depth}{label}.")
    settings |= dict(
        verifiers=lossy, synthetic_acceptance=synthetic, targets=targets, by_category=by_category
    )
    report.save(args.out, "throughput", settings, rows)
    if args.out and not args.structured:
        _record(args, setup, devices[DRAFT], loads[-1], next((results[system][-1] for system in ours), None))
    x, by = ("concurrency", "system") if len(loads) > 1 else ("system", None)
    report.plot(args.out, "throughput", rows, x, "overall_tokens_per_s", by, True, f"throughput{label}")
    for row in rows:
        if row.get("agreement", 1) < LEAST_AGREEMENT and row["system"] not in (*peers, *lossy):
            pair = [ours.get(row[key]) for key in ("system", "against")]
            same_dtype = all((each or options).dtype == options.dtype for each in pair)
            must_agree = is_exact(setup, device) if all(pair) else setup.stages[TARGET].dtype == "float32"
            if same_dtype and must_agree:
                raise RuntimeError(f"{row['system']} gave other tokens than {row['against']}")
    if not options.load_quantization:  # a peer quantizes in its own way, so its texts would differ
        for row in rows:
            if row["system"] in peers and row.get("agreement", 1) < LEAST_PEER_AGREEMENT:
                raise RuntimeError(f"{row['system']} gave other texts than ours; check its model")
    if args.structured:
        structured.validate(target, results)


def _judge_resampled(
    results: dict[str, list[Measurement]],
    loads: Sequence[RequestSet],
    run: JudgedRun,
    random: np.random.Generator,
) -> list[report.Row]:
    """Judge the targets again on a bootstrap resample of the requests.

    Only requests that ran one at a time are independent samples, so other loads give no rows.
    """
    place = next((place for place, load in enumerate(loads) if load.concurrency == 1), None)
    if place is None or run.paced or len(loads[place].prompts) < LEAST_SAMPLES:
        return []
    chosen = resampled(range(len(loads[place].prompts)), random)
    load = replace(loads[place], categories=[loads[place].categories[index] for index in chosen])
    again = {}
    for system, runs in results.items():
        if runs[place].timings:
            timings = [runs[place].timings[index] for index in chosen]
            seconds = sum(timing.last - timing.arrived for timing in timings)
            again[system] = [Measurement(turns.service(timings, seconds), [], timings)]
    rows = [dict(system=system, concurrency=1, **runs[0].figures) for system, runs in again.items()]
    return judge(rows, replace(run, by_category=_by_category(again, [load])))


def _record(
    args: argparse.Namespace, setup: Setup, drafts: list[str], load: RequestSet, run: Measurement | None
) -> None:
    """Write rounds.json for `simulate --replay`, or say why this run cannot be recorded."""
    if not (setup.drafter or setup.options.draft_is_lookup) or (DRAFT in setup.stages and not drafts):
        print("nebulasd: no rounds.json: no draft ran", file=sys.stderr)
    elif (
        args.synthetic_acceptance is not None
        or setup.options.custom_verifier
        or args.peer
        or setup.options.load_format == "dummy"
        or not run
    ):
        needs = "one of our systems and real weights, and no --peer, --verifier or --synthetic-acceptance"
        print(f"nebulasd: no rounds.json: it needs {needs}", file=sys.stderr)
    else:
        print("nebulasd: recording rounds.json", file=sys.stderr)
        if setup.drafter and setup.drafter.is_causal_lm:
            made = isolated(_SPAWN, recorder.record, setup, drafts[0], load, run.outputs)
        else:
            made = recorder.record_in_engine(setup, load)
        report.write_json(args.out / "rounds.json", made.to_dict())


def _systems(args: argparse.Namespace, setup: Setup, on_gpu: bool, traffic: Traffic) -> list[str]:
    """Return the systems to run. A default that cannot run is left out, and a named one is refused."""
    text = args.systems
    synthetic = args.synthetic_acceptance
    options = setup.options
    if args.peer and (traffic.request_rate or synthetic is not None or options.load_format == "dummy"):
        raise ValueError("--peer takes no --request-rate, --synthetic-acceptance or --load-format dummy")
    flags = {
        "--structured": args.structured,
        "--quantization": setup.stages[TARGET].config.load_quantization,
        "--request-rate": traffic.request_rate,
        "--stop-at-end": args.stop_at_end,
        "--peer": args.peer,
    }
    cannot = {system: f"takes no {flag}" for flag, given in flags.items() if given for system in THEIRS}
    if not (setup.drafter and setup.drafter.is_causal_lm) or synthetic is not None:
        cannot["assisted"] = "needs an ordinary model as --draft, and takes no --synthetic-acceptance"
    if not find_spec("ray"):
        cannot["ray"] = "needs Ray; install NebulaSD with its `ray` extra"
    if text is None:
        return [s for s in ("engine", "plain", *(THEIRS[:1] if on_gpu else THEIRS[1:])) if s not in cannot]
    systems = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for system in systems:
        if system not in (*OURS, *THEIRS):
            raise ValueError(f"--systems holds {system!r}; the systems are {', '.join([*OURS, *THEIRS])}")
        if system in cannot:
            raise ValueError(f"--systems: {system} {cannot[system]}")
    return systems


def _run_ours(
    ours: dict[str, Options],
    peers: dict[str, str],
    loads: Sequence[RequestSet],
    synthetic: float | None,
    on_gpu: bool,
) -> dict[str, list[Measurement]]:
    """Measure our engines and any peers.

    A CPU's speed drifts, so engines on it take turns. On a GPU, each takes all the memory and runs alone.
    """
    if peers:
        return race.race(ours, peers, loads)
    waves = sum(len(load.prompts) / load.concurrency for load in loads)
    if len(ours) > 1 and waves > 1 and not on_gpu and not loads[0].traffic.request_rate:
        return turns.in_turns(ours, loads, synthetic)
    results = {}
    for system, options in ours.items():
        print(f"nebulasd: running {system}", file=sys.stderr)
        results[system] = turns.alone(options, loads, synthetic)
    return results


def _by_category(results: dict[str, list[Measurement]], loads: Sequence[RequestSet]) -> list[report.Row]:
    """Return each system's decode rate for each category of prompts.

    Only loads at concurrency 1 count: in a shared batch, a request's speed depends on the others.
    Edits would flatter a mean, so if there are any, all other requests also get a joint row.
    """
    rows = []
    for i, load in enumerate(loads):
        if load.concurrency > 1:
            continue
        groups: dict[str, list[int]] = {}
        for index, category in enumerate(load.categories):
            if category:
                groups.setdefault(category, []).append(index)
        if EDITING in groups:
            groups[NOT_EDITING] = [index for index, name in enumerate(load.categories) if name != EDITING]
        for category, chosen in groups.items():
            rates = {
                system: decode_rate([runs[i].timings[index] for index in chosen])
                for system, runs in results.items()
                if runs[i].timings
            }
            rows.append(dict(category=category, concurrency=load.concurrency, requests=len(chosen)) | rates)
    return [row for row in rows if row["requests"]]


def _over_plain(row: report.Row) -> report.Row:
    rates = {system: rate for system, rate in row.items() if system not in (*CATEGORY_KEYS, "plain")}
    speedups = {system: rate and row["plain"] and rate / row["plain"] for system, rate in rates.items()}
    return {key: row[key] for key in CATEGORY_KEYS} | speedups


def _run_transformers(
    system: str, setup: Setup, device: str, loads: Sequence[RequestSet]
) -> list[Measurement]:
    print(f"nebulasd: running {system}", file=sys.stderr)
    attempts = [isolated(_SPAWN, hf.serve, system, setup, device, loads)]
    if system == "generate_batch" and device != "cpu":  # its graphs pad, so they win only on some loads
        try:
            attempts.append(isolated(_SPAWN, hf.serve, system, setup, device, loads, True))
        except (RuntimeError, ValueError) as error:
            print(f"nebulasd: generate_batch ran only without CUDA graphs: {error}", file=sys.stderr)
    best = [min(runs, key=lambda run: run[1]) for runs in zip(*attempts)]
    return [Measurement(dict(seconds=s, overall_tokens_per_s=sum(map(len, out)) / s), out) for out, s in best]


def _machine(device: str, dtype: str, threads: int | None) -> Machine:
    torch.set_num_threads(cpu_threads(threads))
    if device != "cpu":
        torch.cuda.set_device(device)
    return Machine(*measure_machine(torch.device(device), getattr(torch, dtype)))


def _add_rooflines(
    plain: list[Measurement], loads: Sequence[RequestSet], setup: Setup, devices: list[str]
) -> Machine:
    """Add rooflines to plain decoding's figures, and return the machine's measured limits.

    Each load is modelled as full waves of requests of its mean lengths, split evenly over the devices.
    """
    target = setup.stages[TARGET]
    machine = isolated(_SPAWN, _machine, devices[0], target.dtype, setup.options.threads)
    roofline = stage_roofline(setup, TARGET, devices[0], machine)
    read_s = roofline.forward(1, 1, 0, rows=1).weight_bytes / machine.bytes_per_s
    for result, load in zip(plain, loads):
        rows = max(1, load.concurrency / len(set(devices)))
        output = fmean([timing.tokens for timing in result.timings] or load.lengths)
        wave_s = roofline.plain_wave_s(rows, fmean(map(len, load.prompts)), output)
        roofline_s = wave_s * len(load.prompts) / load.concurrency
        result.figures.update(floor_s=roofline_s, over_floor=result.figures["seconds"] / roofline_s)
        if rate := result.figures.get("decode_tokens_per_s"):
            result.figures.update(over_weights_read=1 / rate / read_s)
    return roofline.machine


def _add_agreement(results: dict[str, list[Measurement]], synthetic: bool) -> None:
    """Add `agreement`: the share of tokens before a request first differs from the first exact system."""
    for runs in zip(*results.values()):
        exact = [
            (s, run) for s, run in zip(results, runs) if not (synthetic and run.figures.get("speculated"))
        ]
        for _, run in exact[1:]:
            name, reference = exact[0]
            same = sum(map(common_length, run.outputs, reference.outputs))
            run.figures.update(agreement=same / max(1, sum(map(len, reference.outputs))), against=name)


def _traffic(args: argparse.Namespace, loads: Sequence[RequestSet]) -> str:
    traffic = loads[0].traffic
    prompts = f"prompts of {args.prompts}" if args.prompts else f"{traffic.input_len} random tokens in"
    prompts = "prompts with JSON schemas" if args.structured else prompts
    arrivals = f"{traffic.request_rate:g} arrivals a second" if traffic.request_rate else "all at once"
    length = f"up to {traffic.output_len}" if args.stop_at_end else traffic.output_len
    return f"{prompts}, {length} tokens out, {arrivals}"


def _show(rows: list[report.Row], what: str) -> None:
    for title, columns, chosen in (
        ("Throughput", ("requests", *SERVICE), rows),
        ("Speculation", SPECULATION, [row for row in rows if row.get("tokens_per_round")]),
        ("Inside the engine", INSIDE, [row for row in rows if "start_s" in row]),
    ):
        if chosen:
            keys = [key for key in ("system", "concurrency", *columns) if any(key in row for row in chosen)]
            report.table([{key: row.get(key) for key in keys} for row in chosen], f"{title}: {what}")
