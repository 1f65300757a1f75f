"""Run the real scheduler on profiled stage times, with no model and no GPU."""

import argparse
import json
from dataclasses import asdict, replace

from nebulasd.bench.common import report
from nebulasd.bench.sim.scenarios import add_machine_flags, assumed, measure, read_load, read_machines, window
from nebulasd.files import replacing, writable
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET
from nebulasd.scheduler.records.speculation import figures
from nebulasd.scheduler.records.trace import timeline
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import PAPER
from nebulasd.scheduler.sim.scenario import Conditions, Scenario, Traffic, measured_size
from nebulasd.scheduler.sim.simulator import simulate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_machine_flags(parser, gpus_required=False, profile="paper")
    parser.add_argument("--trace", metavar="FILE", help="write a Perfetto timeline")
    parser.add_argument(
        "--engine-defaults", action="store_true", help="take the profile's times but not its settings"
    )
    title = "scheduling (a profile's own settings replace these defaults)"
    add_flags(parser, Settings, title, without=["enable_prefix_caching"])
    add_flags(parser, Traffic, "traffic")
    add_flags(parser, Conditions, "conditions")


def read_scenario(args: argparse.Namespace) -> Scenario:
    profiles, gpus = read_machines(args)
    drafts = profiles[0].settings.get("depth") != 0
    defaults = {} if args.engine_defaults and drafts else profiles[0].settings
    settings = from_args(args, Settings, **defaults | dict(tensor_parallel_size=measured_size(profiles[0])))
    if gpus and settings.target_workers is None:
        settings = replace(settings, target_workers=_targets(settings, gpus))
    traffic, conditions, replay = read_load(args, prefill=profiles[0] is not PAPER)
    return Scenario(settings, profiles, traffic, conditions, gpus, replay)


def _targets(settings: Settings, gpus: tuple[int, ...]) -> int:
    """Return the engine's default number of targets: as many as fit, with a draft GPU each if `paired`."""
    size = settings.tensor_parallel_size
    most = max(1, sum(count // size for count in gpus))
    if settings.topology == "pooled":
        return most
    pairs = min(most, max(1, sum(gpus) // (size + 1)))
    return settings.draft_workers or (pairs if settings.topology == "paired" else most)


def run(args: argparse.Namespace) -> None:
    scenario = read_scenario(args)
    trace = writable(args.trace, "trace") if args.trace else None
    outcome = simulate(scenario)
    start, end = window(scenario, outcome)
    metrics = measure(scenario, outcome, (start, end))
    if trace:
        with replacing(trace) as file:
            file.write_text(json.dumps(timeline(outcome.records)))
    places = scenario.places()
    setup = asdict(scenario.settings) | asdict(scenario.traffic) | asdict(scenario.conditions)
    setup |= {f"{name}_workers": sum(place[0] == i for place in places) for i, name in enumerate(STAGES)}
    used = {*scenario.gpus_of(DRAFT), *scenario.gpus_of(TARGET)}
    setup |= dict(profiles=[p.name for p in scenario.profiles], gpus=len(used))
    setup |= dict(replay=args.replay, assumption=scenario.assumption, assumed=assumed(scenario))
    metrics |= figures(outcome.stats)
    result = metrics | dict(window_s=[start, end], seconds=outcome.seconds)
    report.save(args.out, "simulate", setup, [result])
    if args.json:
        print(json.dumps(result | dict(settings=setup)))
        return
    title = (
        "Simulated: {topology}, {draft_workers} draft and {target_workers} target workers, kv {kv}, "
        "depth {depth}, {requests} requests; GPUs: {gpus}; ".format(**setup)
    )
    title += f"window {start:.2f} to {end:.2f} s of {outcome.seconds:.2f} s"
    title += f"\nAssumed: {assumed(scenario)}"
    title += f"; {scenario.assumption}" if scenario.assumption else ""
    whole = {name: value for name, value in metrics.items() if not name.startswith(STAGES)}
    report.table([dict(metric=name, value=value) for name, value in whole.items()], title)
    names = [name.removeprefix("target_") for name in metrics if name.startswith("target_")]
    rows = [dict(metric=name) | {stage: metrics[f"{stage}_{name}"] for stage in STAGES} for name in names]
    report.table(rows, "Means over the window's batches")
