"""The end-to-end speed targets that a run of `bench throughput` bears on."""

from collections.abc import Sequence

from nebulasd.bench import goals, report
from nebulasd.runtime.options import Options

SATURATING = 128  # requests in flight


def judge(
    rows: Sequence[report.Row], options: Options, on_gpu: bool, acceptance: float | None
) -> list[report.Row]:
    levels: dict[int, dict[str, report.Row]] = {}
    for row in rows:
        levels.setdefault(row["concurrency"], {})[row["system"]] = row
    judged = [
        dict(concurrency=level, **goal)
        for level, systems in levels.items()
        for goal in (
            *_alone(systems, level, options, on_gpu),
            *_compared(systems, level, options, on_gpu, acceptance),
        )
    ]
    if on_gpu and (engine := next((row for row in rows if row["system"] == "engine"), None)):
        judged.append(goals.at_most("start-up in seconds, with a warm Triton cache", engine["start_s"], 60))
    return [goal for goal in judged if goal["measured"] is not None]


def _alone(systems: dict[str, report.Row], level: int, options: Options, on_gpu: bool) -> list[report.Row]:
    plain, engine, found = systems.get("plain", {}), systems.get("engine", {}), []
    if level in (1, 32):
        found.append(goals.at_most("plain decoding over its floor", plain.get("over_floor"), 1.45))
    if on_gpu and level >= SATURATING:
        found.append(goals.at_least("GPU busy share", engine.get("busy_share"), 0.95))
    if (options.topology, options.kv) == ("pooled", "retain"):
        found.append(goals.at_most("exposed KV wait over stage time", engine.get("kv_wait_share"), 0.02))
    return found


def _compared(
    systems: dict[str, report.Row], level: int, options: Options, on_gpu: bool, acceptance: float | None
) -> list[report.Row]:
    def over(*others: str, ours: str = "engine", key: str = "overall_tokens_per_s") -> float | None:
        if not systems.keys() >= {ours, *others}:
            return None
        best = max(systems[other][key] for other in others)
        return systems[ours][key] / best if best else None

    found = [
        goals.at_least("Ray over local, in rounds/s", over("engine", ours="ray", key="rounds_per_s"), 0.85)
    ]
    if (options.topology, options.kv) == ("pooled", "retain"):
        found.append(
            goals.at_least(
                "pooled over the better of paired and colocated", over("paired", "colocated"), 0.95
            )
        )
    if options.depth == "auto":
        bound = 1.6 if on_gpu and acceptance == 0.8 and level <= 8 else 0.97
        found.append(goals.at_least("depth auto over plain decoding", over("plain"), bound))
    if on_gpu and level == 256:
        found.append(goals.at_least("engine over transformers' generate_batch", over("generate_batch"), 2))
    if not on_gpu and level == 16:
        found.append(
            goals.at_least("CPU: engine over transformers' assisted generation", over("assisted"), 2)
        )
        found.append(goals.at_least("CPU: engine over transformers' batched generate", over("generate"), 0.9))
    return found
