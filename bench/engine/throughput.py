"""The engine end to end, beside its own plain decoding, the fixed placements, Ray, transformers and peers."""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from statistics import fmean
from typing import Any, NamedTuple

import torch

from nebulasd import checks
from nebulasd.bench.common import report
from nebulasd.bench.common.engine_rig import EngineRig, Served
from nebulasd.bench.common.flags import describe, resolve
from nebulasd.bench.common.floor import Floor, Machine
from nebulasd.bench.common.isolated import isolated
from nebulasd.bench.common.timing import measure_machine
from nebulasd.bench.engine import hf, race, recorder
from nebulasd.bench.engine.throughput_goals import JudgedRun, judge
from nebulasd.bench.engine.workloads import RequestSet, make_loads
from nebulasd.model.config import ModelConfig
from nebulasd.runtime.flags import add_flags, from_args
from nebulasd.runtime.layout import Setup
from nebulasd.runtime.machine import usable_cores
from nebulasd.runtime.options import Options
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET
from nebulasd.scheduler.metrics import Timing, decode_rate, latencies
from nebulasd.scheduler.sim.scenario import Traffic

# What each of our own systems changes in the engine options.
OURS: dict[str, dict[str, Any]] = {
    "engine": {},
    "plain": dict(draft="none", draft_config=None, lookup="none", depth=0, draft_workers=None, trace=None),
    "paired": dict(topology="paired", policy=None, trace=None),
    "colocated": dict(topology="colocated", policy=None, cohorts=1, trace=None),
    "ray": dict(executor="ray", ray_address="local", trace=None),
}
THEIRS = ("generate_batch", "generate", "assisted")
GPU = dict(requests=256, input_len=128, output_len=128)
CPU = dict(requests=16, input_len=32, output_len=32)
QUICK = dict(requests=4, input_len=8, output_len=8)
LEAST_AGREEMENT = 0.9  # in float32, where only a near tie of two logits can part two outputs
LEAST_PEER_AGREEMENT = 0.25  # a peer may compute in 16 bits, and part at any close pair of logits
SERVICE = (
    *("overall_tokens_per_s", "decode_tokens_per_s", "tokens_per_s", "rounds_per_s"),
    *("ttft_median_ms", "ttft_p99_ms", "tpot_median_ms", "tpot_p99_ms", "agreement", "over_floor"),
)
INSIDE = (
    *("acceptance", "target_depth", "draft_batch", "target_batch", "busy_share"),
    *("kv_wait_share", "fetched_mib", "written_mib", "start_s"),
)

# Not the workers' fork server: transformers and the floor get the user's own environment.
_SPAWN = multiprocessing.get_context("spawn")


class Measurement(NamedTuple):
    figures: report.Row
    outputs: Sequence[Sequence[object]]  # token ids or, over HTTP, texts
    timings: Sequence[Timing] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--systems",
        metavar="NAME,NAME",
        help=f"of ours {', '.join(OURS)}; of transformers' {', '.join(THEIRS)} (default: engine, plain, "
        "and generate_batch on a GPU or the other two on a CPU)",
    )
    parser.add_argument("--prompts", metavar="FILE", help="in place of random tokens; as for `generate`")
    parser.add_argument("--stop-at-end", action="store_true", help="end each output at the model's end token")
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
        help="do all the work, but let each proposed token stand with this probability",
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
    setup, devices = resolve(from_args(args, Options, enable_prefix_caching=False))
    options, device = setup.options, devices[TARGET][0]
    on_gpu, used = device != "cpu", devices[DRAFT] + devices[TARGET]
    sizes = QUICK if args.quick else GPU if on_gpu else CPU
    loads = make_loads(args, setup.stages[TARGET], sizes, options.load_format == "dummy")
    peers = race.parse_peers(args.peer, [*OURS, *THEIRS])
    systems = _systems(args, options, on_gpu, loads[0].traffic)
    if peers:
        results = _raced({system: replace(options, **OURS[system]) for system in systems}, peers, loads)
    else:
        results = {system: _alone(system, setup, device, loads, synthetic) for system in systems}
    settings = asdict(options) | asdict(loads[0].traffic) | dict(prompts=args.prompts)
    settings |= dict(stop_at_end=args.stop_at_end, peers=list(peers))
    paced = bool(loads[0].traffic.request_rate)
    if "plain" in results and not paced:
        settings["machine"] = _add_floors(results["plain"], loads, setup, devices[TARGET])._asdict()
    _add_agreement(results, synthetic is not None)
    rows = [
        dict(system=system, concurrency=load.concurrency, requests=len(load.prompts), **runs[i].figures)
        for i, load in enumerate(loads)
        for system, runs in results.items()
    ]
    label = f"; synthetic acceptance {synthetic:g}" if synthetic is not None else ""
    _show(rows, f"{describe(setup, used)}; {_traffic(args, loads)}{label}")
    by_category = _by_category(results, loads)
    if by_category:
        report.table(by_category, f"By category, tokens/s after each request's first{label}")
    label = "; random weights" * (options.load_format == "dummy") + label
    judged = JudgedRun(
        options=options,
        on_gpu=on_gpu,
        devices=len(set(used)),
        paced=paced,
        acceptance=synthetic,
        peers=tuple(peers),
        prompt_tokens=fmean(map(len, loads[0].prompts)),
    )
    if targets := judge(rows, judged):
        report.table(targets, f"{report.TARGETS_TITLE} This run: depth {options.depth}{label}.")
    settings |= dict(synthetic_acceptance=synthetic, targets=targets, by_category=by_category)
    report.save(args.out, "throughput", settings, rows)
    if args.out:
        _record(args, setup, devices, loads, {} if peers else results)
    x, by = ("concurrency", "system") if len(loads) > 1 else ("system", None)
    report.plot(args.out, "throughput", rows, x, "overall_tokens_per_s", by, True, f"throughput{label}")
    if setup.stages[TARGET].dtype == "float32":
        for row in rows:
            if row.get("agreement", 1) < LEAST_AGREEMENT and row["system"] not in peers:
                raise RuntimeError(f"in float32, {row['system']} gave other tokens than {row['against']}")
    for row in rows:
        if row["system"] in peers and row["agreement"] < LEAST_PEER_AGREEMENT:
            raise RuntimeError(f"{row['system']} gave other texts than ours; check its model")


def _record(
    args: argparse.Namespace,
    setup: Setup,
    devices: list[list[str]],
    loads: Sequence[RequestSet],
    results: dict[str, list[Measurement]],
) -> None:
    """The answers to the largest load."""
    ours = [runs for system, runs in results.items() if system in OURS]
    if setup.options.draft_kind != "model" or not devices[DRAFT]:
        print("nebulasd: no rounds.json: only an ordinary draft model is recorded", file=sys.stderr)
    elif args.synthetic_acceptance is not None or not args.prompts or not ours:
        needs = "--prompts and one of our systems, and neither --peer nor --synthetic-acceptance"
        print(f"nebulasd: no rounds.json: it needs {needs}", file=sys.stderr)
    else:
        made = isolated(_SPAWN, recorder.record, setup, devices[DRAFT][0], loads[-1], ours[0][-1].outputs)
        report.write_json(args.out / "rounds.json", made.to_dict())


def _systems(args: argparse.Namespace, options: Options, on_gpu: bool, traffic: Traffic) -> list[str]:
    """Of the defaults, those that cannot run are left out. One that is named is refused."""
    text, synthetic = args.systems, args.synthetic_acceptance
    if args.peer and (traffic.request_rate or synthetic is not None or options.load_format == "dummy"):
        raise ValueError("--peer takes no --request-rate, --synthetic-acceptance or --load-format dummy")
    flags = {"--request-rate": traffic.request_rate, "--stop-at-end": args.stop_at_end, "--peer": args.peer}
    cannot = {system: f"takes no {flag}" for flag, given in flags.items() if given for system in THEIRS}
    if options.draft_kind != "model" or synthetic is not None:
        cannot["assisted"] = "needs a model as --draft, and takes no --synthetic-acceptance"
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
        if system in ("paired", "colocated"):  # refuse a placement that cannot be made before anything runs
            resolve(replace(options, **OURS[system]))
    return systems


def _alone(
    system: str, setup: Setup, device: str, loads: Sequence[RequestSet], synthetic: float | None
) -> list[Measurement]:
    print(f"nebulasd: running {system}", file=sys.stderr)
    if system in OURS:
        return _ours(replace(setup.options, **OURS[system]), loads, synthetic)
    return _theirs(system, setup, device, loads)


def _raced(
    ours: dict[str, Options], peers: dict[str, str], loads: Sequence[RequestSet]
) -> dict[str, list[Measurement]]:
    def result(lap: race.Lap) -> Measurement:
        overall = sum(timing.tokens for timing in lap.timings) / lap.seconds
        rates = dict(overall_tokens_per_s=overall, decode_tokens_per_s=decode_rate(lap.timings))
        return Measurement(
            dict(seconds=lap.seconds, **rates, **latencies(lap.timings)), lap.texts, lap.timings
        )

    return {system: [*map(result, laps)] for system, laps in race.race(ours, peers, loads).items()}


def _by_category(results: dict[str, list[Measurement]], loads: Sequence[RequestSet]) -> list[report.Row]:
    rows = []
    for i, load in enumerate(loads):
        for category in filter(None, dict.fromkeys(load.categories)):
            chosen = [index for index, own in enumerate(load.categories) if own == category]
            rates = {
                system: decode_rate([runs[i].timings[index] for index in chosen])
                for system, runs in results.items()
                if runs[i].timings
            }
            rows.append(dict(category=category, concurrency=load.concurrency, requests=len(chosen)) | rates)
    return rows


def _ours(options: Options, loads: Sequence[RequestSet], synthetic: float | None) -> list[Measurement]:
    began, results = time.monotonic(), []
    with EngineRig(options, synthetic) as rig:
        start_s = time.monotonic() - began
        rig.run(Traffic(requests=2, output_len=min(8, *loads[0].lengths)), loads[0].prompts[:1] * 2)
        for load in loads:
            served = rig.run(load.traffic, load.prompts, load.stop_ids)
            metrics = served.metrics(load.concurrency)
            figures = dict(seconds=served.seconds, **metrics, **_movement(served), start_s=start_s)
            figures |= dict(decode_tokens_per_s=decode_rate(served.timings), speculated=served.drafted > 0)
            results.append(Measurement(figures, served.outputs, served.timings))
    return results


def _movement(served: Served) -> report.Row:
    """Over the whole run. The wait (Eq. G.1) is that of the stage which it costs more."""
    shares = []
    for stage in range(len(STAGES)):
        ran = [(r.kv_wait_s, r.compute) for r in served.records if r.stage == stage and r.compute]
        if ran:
            shares.append(sum(wait for wait, _ in ran) / sum(end - start for _, (start, end) in ran))
    return dict(
        kv_wait_share=max(shares),
        fetched_mib=sum(record.fetched_bytes for record in served.records) / 2**20,
        written_mib=sum(record.written_bytes for record in served.records) / 2**20,
    )


def _theirs(system: str, setup: Setup, device: str, loads: Sequence[RequestSet]) -> list[Measurement]:
    attempts = [isolated(_SPAWN, hf.serve, system, setup, device, loads)]
    if system == "generate_batch" and device != "cpu":  # its graphs pad, so they win only on some loads
        try:
            attempts.append(isolated(_SPAWN, hf.serve, system, setup, device, loads, True))
        except (RuntimeError, ValueError) as error:
            print(f"nebulasd: generate_batch ran only without CUDA graphs: {error}", file=sys.stderr)
    best = [min(runs, key=lambda run: run[1]) for runs in zip(*attempts)]
    return [Measurement(dict(seconds=s, overall_tokens_per_s=sum(map(len, out)) / s), out) for out, s in best]


def _machine(device: str, dtype: str) -> Machine:
    torch.set_num_threads(usable_cores())
    if device != "cpu":
        torch.cuda.set_device(device)
    return Machine(*measure_machine(torch.device(device), getattr(torch, dtype)))


def _add_floors(
    plain: list[Measurement], loads: Sequence[RequestSet], setup: Setup, devices: list[str]
) -> Machine:
    """Each load as full waves of requests of its mean lengths, shared evenly by the devices."""
    target = setup.stages[TARGET]
    config = ModelConfig.load(target.model, dummy=setup.options.load_format == "dummy")
    machine = isolated(_SPAWN, _machine, devices[0], target.dtype)
    floor = Floor(config, target.itemsize, machine, setup.weight_itemsize(TARGET, devices[0]))
    read_s = floor.forward(1, 1, 0).weight_bytes / machine.bytes_per_s
    for result, load in zip(plain, loads):
        rows = max(1, load.concurrency / len(set(devices)))
        output = fmean([timing.tokens for timing in result.timings] or load.lengths)
        wave_s = floor.plain_wave_s(rows, fmean(map(len, load.prompts)), output)
        floor_s = wave_s * len(load.prompts) / load.concurrency
        result.figures.update(floor_s=floor_s, over_floor=result.figures["seconds"] / floor_s)
        if rate := result.figures.get("decode_tokens_per_s"):
            result.figures.update(over_weights_read=1 / rate / read_s)
    return floor.machine


def _add_agreement(results: dict[str, list[Measurement]], synthetic: bool) -> None:
    """The share of output that comes before a request's first difference from the first exact system."""
    for runs in zip(*results.values()):
        exact = [
            (s, run) for s, run in zip(results, runs) if not (synthetic and run.figures.get("speculated"))
        ]
        for _, run in exact[1:]:
            name, reference = exact[0]
            same = sum(map(_common_length, run.outputs, reference.outputs))
            run.figures.update(agreement=same / max(1, sum(map(len, reference.outputs))), against=name)


def _common_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    return next((i for i, (a, b) in enumerate(zip(ours, theirs)) if a != b), min(len(ours), len(theirs)))


def _traffic(args: argparse.Namespace, loads: Sequence[RequestSet]) -> str:
    traffic = loads[0].traffic
    prompts = f"prompts of {args.prompts}" if args.prompts else f"{traffic.input_len} random tokens in"
    arrivals = f"{traffic.request_rate:g} arrivals a second" if traffic.request_rate else "all at once"
    return f"{prompts}, {'up to ' * args.stop_at_end}{traffic.output_len} tokens out, {arrivals}"


def _show(rows: list[report.Row], what: str) -> None:
    for title, columns, chosen in (
        ("Throughput", ("requests", *SERVICE), rows),
        ("Inside the engine", INSIDE, [row for row in rows if "start_s" in row]),
    ):
        if chosen:
            keys = [key for key in ("system", "concurrency", *columns) if any(key in row for row in chosen)]
            report.table([{key: row.get(key) for key in keys} for row in chosen], f"{title}: {what}")
