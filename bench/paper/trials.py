"""One run of an experiment, on the real engine or in the simulator, and the journal that lets it resume."""

import json
import statistics
import sys
import zlib
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from nebulasd.bench.common import report
from nebulasd.bench.common.activity import Activity
from nebulasd.bench.common.engine_rig import EngineRig
from nebulasd.bench.common.report import Row
from nebulasd.bench.sim.scenarios import PAPER_WINDOW, in_flight, measure, request_ms, window
from nebulasd.runtime.setup.machine import gpus, usable_cores
from nebulasd.runtime.setup.options import Options, split_devices
from nebulasd.scheduler.messages import STAGES
from nebulasd.scheduler.records.metrics import latencies, steady_window
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import PAPER, Profile
from nebulasd.scheduler.sim.recording import Recording
from nebulasd.scheduler.sim.scenario import Conditions, Scenario, Traffic
from nebulasd.scheduler.sim.simulator import simulate

# A run goes on this long past the paper's window, so that the batches that straddle its end are recorded.
OVERRUN_S = 0.2
WHOLE_RUN = ("overall_tokens_per_s", "request_ms", *latencies([]))  # unknown for a run that stops there


@dataclass(frozen=True)
class Trial:
    settings: Settings
    traffic: Traffic
    gpus: int
    larger_draft: bool = False
    # The rest means something only in the simulator.
    free_migration: bool = False
    speedups: tuple[float, float] = (1, 1)  # how many times faster each stage computes
    paper_window: bool = False  # measure as appendix H does, where the profile is the paper's


@dataclass(frozen=True)
class Simulator:
    profile: Profile
    conditions: Conditions
    larger_draft: Profile | None = None
    replay: Recording | None = None

    @property
    def label(self) -> str:
        return f"simulated, profile {self.profile.name}"

    def describe(self) -> Row:
        return asdict(replace(self, replay=None)) | dict(replay=self._replayed)

    @cached_property
    def _replayed(self) -> str | None:
        """The recording's label and checksum, which tell recordings apart in the journal."""
        if not self.replay:
            return None
        return f"{self.replay.label}, CRC {zlib.crc32(json.dumps(self.replay.to_dict()).encode()):08x}"

    def scenario(self, trial: Trial) -> Scenario:
        profile = self.larger_draft if trial.larger_draft and self.larger_draft else self.profile
        if trial.speedups != (1, 1):
            profile = faster(profile, trial.speedups)
        conditions = replace(self.conditions, free_migration=trial.free_migration)
        return Scenario(trial.settings, (profile,), trial.traffic, conditions, (trial.gpus,), self.replay)

    def run(self, trial: Trial) -> Row:
        scenario = self.scenario(trial)
        if trial.paper_window and self.profile is PAPER and not trial.traffic.request_rate:
            outcome = simulate(scenario, PAPER_WINDOW[1] + OVERRUN_S)
            if window(scenario, outcome) == PAPER_WINDOW:
                return measure(scenario, outcome, PAPER_WINDOW) | dict.fromkeys(WHOLE_RUN)
        outcome = simulate(scenario)
        return measure(scenario, outcome, steady_window(outcome.records))

    def close(self) -> None:
        """There is nothing to stop."""


def faster(profile: Profile, speedups: tuple[float, float]) -> Profile:
    """Return the profile with faster compute and the same links. SM activity is then unknown."""
    stages = []
    for stage, by in zip(profile.stages, speedups):
        cost = stage.cost
        slopes = {name: getattr(cost, name) / by for name in ("context_s", "catch_up_s", "sequence_s")}
        cost = replace(cost, seconds=tuple(seconds / by for seconds in cost.seconds), **slopes)
        stages.append(replace(stage, cost=cost, sm_active=()))
    return replace(profile, stages=(stages[0], stages[1]))


class RealEngine:
    """Keeps one engine for as long as trials ask for the same one."""

    def __init__(self, options: Options, acceptance: float, larger_draft: str | None = None) -> None:
        cards = gpus()
        named = split_devices("target_devices", options.target_devices)
        self.devices = named or [f"cuda:{i}" for i in range(len(cards))] or ["cpu"]
        self._nvml = {f"cuda:{i}": card.index for i, card in enumerate(cards)}
        self._options = options
        self._acceptance = acceptance
        self._larger_draft = larger_draft
        self._running: tuple[Options, EngineRig] | None = None

    @property
    def on_cpu(self) -> bool:
        return "cpu" in self.devices

    @property
    def label(self) -> str:
        where = f"a CPU of {usable_cores()} cores" if self.on_cpu else ", ".join(self.devices)
        return f"measured on {where}"

    def describe(self) -> Row:
        models = dict(options=asdict(self._options), larger_draft=self._larger_draft)
        return models | dict(synthetic_acceptance=self._acceptance, hardware=report.hardware())

    def options(self, trial: Trial) -> Options:
        """Return engine options that place workers as the simulator does, reusing devices if need be."""
        places = Scenario(trial.settings, (PAPER,), gpus=(trial.gpus,)).places()
        changes = asdict(trial.settings)
        for stage, name in enumerate(STAGES):
            devices = [self.devices[place[3] % len(self.devices)] for place in places if place[0] == stage]
            changes[f"{name}_devices"] = ",".join(devices) or None
        draft = self._larger_draft if trial.larger_draft else self._options.draft
        return replace(self._options, **changes, draft=draft if trial.settings.draft_workers else "none")

    def run(self, trial: Trial) -> Row:
        options = self.options(trial)
        if self._running and self._running[0] != options:
            self.close()
        self._running = self._running or (options, EngineRig(options, self._acceptance))
        used = set(self.devices[: trial.gpus])
        with Activity([self._nvml[device] for device in used if device in self._nvml]) as activity:
            served = self._running[1].run(trial.traffic)
        row: Row = served.metrics(in_flight(trial.traffic)) | dict(request_ms=request_ms(served.timings))
        row["sm_activity"] = activity.mean(steady_window(served.records))
        return row | dict(devices_shared=len(used) < trial.gpus)

    def close(self) -> None:
        if self._running:
            self._running[1].client.close()
        self._running = None


class Journal:
    """Runs each trial once, and with a file keeps the results until the whole command has ended."""

    def __init__(self, file: Path | None, repeats: int = 1) -> None:
        self._file = file
        self._repeats = repeats
        self._results: dict[str, Row] = {}
        if file and file.exists():
            try:
                self._results = {key: dict(row) for key, row in json.loads(file.read_bytes()).items()}
            except (ValueError, TypeError, AttributeError):
                raise ValueError(f"{file} is damaged; delete it to start again") from None
            print(f"resuming from {file}: trials with the same settings are not run again", file=sys.stderr)

    def run(self, backend: Simulator | RealEngine, trial: Trial) -> Row:
        key = json.dumps([backend.describe(), asdict(trial), self._repeats])
        if key not in self._results:
            seeds = range(trial.traffic.seed, trial.traffic.seed + self._repeats)
            runs = [backend.run(replace(trial, traffic=replace(trial.traffic, seed=seed))) for seed in seeds]
            self._results[key] = _mean(runs)
            if self._file:
                report.write_json(self._file, self._results)
        return self._results[key]

    def in_memory(self) -> "Journal":
        """Return a journal with no file, for another process, which must not write this one's file."""
        return Journal(None, self._repeats)

    def finish(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)


def _mean(runs: list[Row]) -> Row:
    row = dict(runs[0])
    for name in row:
        if all(isinstance(run[name], float) for run in runs):
            row[name] = statistics.fmean(run[name] for run in runs)
    if len(runs) > 1:
        row["rounds_per_s_sd"] = statistics.stdev(run["rounds_per_s"] for run in runs)
    return row
