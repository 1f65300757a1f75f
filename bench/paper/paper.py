"""The paper's experiments, on the real engine or, with --profile, in the simulator.

With --out, an interrupted command goes on from where it stopped.
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

from nebulasd.bench.common import report
from nebulasd.bench.common.report import Row
from nebulasd.bench.paper import experiments, pooling, studies
from nebulasd.bench.paper.systems import SYSTEMS, Study
from nebulasd.bench.paper.trials import Journal, RealEngine, Simulator, Trial, faster
from nebulasd.bench.sim.scenarios import MAX_GPUS, read_profile, read_recording
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.layout import LARGE_PAIR, with_models
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.settings import Checked, Settings, option
from nebulasd.scheduler.sim.profile import PAPER, Profile
from nebulasd.scheduler.sim.scenario import Conditions, Traffic

ANYWHERE: dict[str, Callable[[Study], list[Row]]] = {
    "compare": experiments.compare,
    "kv-growth": experiments.kv_growth,
    "depth": experiments.depth,
    "concurrency": experiments.concurrency,
    "draft-size": experiments.draft_size,
    "scheduler": experiments.scheduler,
}
SIMULATED: dict[str, Callable[[Study], list[Row]]] = {
    "scaling": studies.scaling,
    "load": studies.load,
    "speed": studies.speed,
    "map": pooling.pooling_map,
    "trace": studies.trace,
}
# GPUs, requests, prompt and output tokens, and the draft's and the target's batch limits.
SIZES = dict(paper=(4, 512, 32, 128, 128, 32), cpu=(2, 16, 32, 32, 8, 2), quick=(2, 8, 8, 16, 4, 2))
SET_BY_EXPERIMENTS = ["draft_workers", "target_workers", "topology", "cohorts", "kv", "draft_devices"]
UNUSED = ["executor", "ray_address", "trace", "enable_prefix_caching"]
UNUSED += ["free_migration", "network_latency_ms", "network_gbps"]
UNUSED += ["tensor_parallel_size", "all_reduce_ms", "all_reduce_token_us"]


@dataclass(frozen=True, kw_only=True)
class Extent(Checked):
    gpus: int | None = option(
        None,
        "GPUs to split, shared if there are fewer (default: 2 to 4, as found)",
        int,
        low=2,
        high=MAX_GPUS,
    )
    max_gpus: int = option(192, "of the largest cluster in `scaling` and `load`", int, low=1)
    repeats: int = option(1, "runs of each trial; the JSON has their deviation", int, low=1, high=100)
    systems: str | None = option(None, "comma-separated; by default all")
    profile: str | None = option(None, "simulate with `paper`, `h100`, or a file from `bench stages`")
    replay: str = option(
        "smollm2", "for `map`: the built-in recording, or a rounds.json of `bench throughput`"
    )
    larger_draft: str | None = option(
        None, "for `draft-size`: a model (Qwen3-1.7B beside 8B, else the target itself), or its profile"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    groups: dict[str, Row] = {
        "experiments:": {name: run.__doc__ for name, run in ANYWHERE.items()},
        "in the simulator only, by default with the paper's profile (`map`: an H100's):": {
            name: run.__doc__ for name, run in SIMULATED.items()
        },
        "in both, with --profile FILE:": {"check": studies.check.__doc__},
        "systems:": SYSTEMS,
    }
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n\n".join(
        "\n".join([heading, *(f"  {name:15} {what}" for name, what in group.items())])
        for heading, group in groups.items()
    )
    parser.add_argument("names", nargs="+", choices=[*ANYWHERE, *SIMULATED, "check"], metavar="NAME")
    parser.add_argument(
        "--drafter",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help=f"for `map`: a profile in place of the estimate for one of {', '.join(pooling.DRAFTERS)}",
    )
    add_flags(parser, Extent, "extent")
    add_flags(parser, Traffic, "the main experiment's traffic (smaller on a CPU)")
    add_flags(
        parser,
        Conditions,
        "conditions (acceptance is forced on the real engine too)",
        without=[*UNUSED, "lookup"],
    )
    title = "engine options (the depth is 4; --target-devices lists the devices for both stages)"
    add_flags(parser, Options, title, without=SET_BY_EXPERIMENTS + UNUSED)


def run(args: argparse.Namespace) -> None:
    extent = from_args(args, Extent, **(dict(max_gpus=19) if args.quick else {}))
    if "check" in args.names and not extent.profile:
        raise ValueError("check needs --profile: the profile.json of `nebulasd bench stages --out DIR`")
    if (hasattr(args, "replay") or args.drafter) and "map" not in args.names:
        raise ValueError("--replay and --drafter are for `map`")
    journal = Journal(args.out and args.out / "paper-progress.json", extent.repeats)
    with ExitStack() as stack:
        # Every experiment is set up first, so that a bad setting is refused before any has run.
        for name, study, engine in [(name, *_study(name, args, extent, journal)) for name in args.names]:
            if engine:
                stack.callback(engine.close)
            rows = (
                studies.check(study, engine)
                if name == "check" and engine
                else (ANYWHERE | SIMULATED)[name](study)
            )
            settings = study.backend.describe() | asdict(study.base) | dict(source=study.backend.label)
            if engine:
                engine.close()
                settings |= engine.describe()
                _caveats(study, engine, rows)
            report.save(args.out, f"paper-{name}", settings, rows)
    journal.finish()


def _study(
    name: str, args: argparse.Namespace, extent: Extent, journal: Journal
) -> tuple[Study, RealEngine | None]:
    """Set up one experiment. Also return the real engine, if the experiment runs one."""
    simulated = bool(extent.profile) or name in SIMULATED
    profile = read_profile(extent.profile or ("h100" if name == "map" else "paper"))
    # Here --lookup is an engine option, not one of the simulator's conditions.
    given = argparse.Namespace(**{key: value for key, value in vars(args).items() if key != "lookup"})
    conditions = from_args(given, Conditions, prefill=name == "check" or profile is not PAPER)
    engine = None if simulated and name != "check" else _engine(args, extent, conditions)
    larger = _larger_profile(profile, extent) if simulated and name == "draft-size" else None
    replay = read_recording(extent.replay) if name == "map" else None
    backend = Simulator(profile, conditions, larger, replay) if simulated or not engine else engine

    small = args.quick and name not in ("scaling", "load")  # these two are cut down by max_gpus
    size = "cpu" if engine and engine.on_cpu else "paper"
    if small:
        size = "quick"
    gpus, requests, input_len, output_len, draft_batch, target_batch = SIZES[size]
    limits = dict(
        depth=4, draft_ahead="off", kv="evict", max_draft_batch=draft_batch, max_target_batch=target_batch
    )
    settings = from_args(args, Settings, **(profile.settings if simulated else {}) | limits)
    if not isinstance(settings.depth, int) or not settings.depth:
        raise ValueError(f"depth must be a fixed number of at least 1 here, not {settings.depth!r}")
    traffic = from_args(args, Traffic, requests=requests, input_len=input_len, output_len=output_len)
    if traffic.output_len < 4:
        raise ValueError(f"output_len must be at least 4 for rounds to be measured, not {traffic.output_len}")
    if engine:
        gpus = min(gpus, max(2, len(engine.devices)))
    base = Trial(settings, traffic, extent.gpus or gpus)
    study = Study(
        backend=backend,
        journal=journal,
        base=base,
        systems=_systems(extent, simulated),
        out=args.out,
        quick=args.quick,
        max_gpus=extent.max_gpus,
        drafters=pooling.read_drafters(args.drafter, extent.profile),
    )
    return study, engine


def _systems(extent: Extent, simulated: bool) -> tuple[str, ...]:
    offered = tuple(system for system in SYSTEMS if simulated or system != "ideal")
    asked = tuple(dict.fromkeys(extent.systems.split(","))) if extent.systems else offered
    if unknown := [system for system in asked if system not in offered]:
        raise ValueError(f"systems holds {unknown[0]!r}; here it can hold {', '.join(offered)}")
    return asked


def _engine(args: argparse.Namespace, extent: Extent, conditions: Conditions) -> RealEngine:
    options = with_models(from_args(args, Options, depth=4))
    if options.draft == "none":
        raise ValueError("draft must be named beside the target: these experiments speculate")
    larger = "Qwen/Qwen3-1.7B" if options.target == LARGE_PAIR[TARGET] else options.target
    return RealEngine(options, conditions.acceptance, extent.larger_draft or larger)


def _larger_profile(profile: Profile, extent: Extent) -> Profile:
    if extent.larger_draft:
        return read_profile(extent.larger_draft)
    if profile is not PAPER:
        raise ValueError("larger_draft: draft-size needs the larger draft's profile, as --larger-draft FILE")
    # Qwen3-1.7B: a round takes 93.01 ms against 89.70 (appendix G.4), and its KV is the size of 0.6B's.
    draft = faster(PAPER, (89.70 / 93.01, 1)).stages[DRAFT]
    return replace(PAPER, stages=(replace(draft, weight_bytes=3_441_000_000), PAPER.stages[TARGET]))


def _caveats(study: Study, engine: RealEngine, rows: list[Row]) -> None:
    if any(row.get("devices_shared") for row in rows):
        count = len(set(engine.devices))
        print(
            f"\nDevices were shared: the workers of {study.base.gpus} GPUs ran on {count} ({engine.label})."
        )
    if any(row.get("sm_activity", 0) is None for row in rows):
        print("SM activity is unavailable: it needs NVML's GPM counters, which GPUs offer from Hopper on.")
