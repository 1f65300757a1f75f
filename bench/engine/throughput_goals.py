"""The end-to-end speed targets, and which of them a run of `bench throughput` can judge."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nebulasd.bench.common.report import Row, at_least, at_most
from nebulasd.runtime.setup.options import Options

SATURATING = 128  # requests in flight
TUNED_PEERS = ("ik", "openvino")  # peers with these name prefixes have lower targets than llama.cpp
EDITING, NOT_EDITING = "editing", "all but editing"  # the category of bench/edits.jsonl, and all others


@dataclass(frozen=True, kw_only=True)
class JudgedRun:
    options: Options
    on_gpu: bool
    devices: int = 1  # how many the engine used; transformers gets one
    paced: bool = False  # arrivals set the throughput, so it is the same for every system
    acceptance: float | None = None  # --synthetic-acceptance
    peers: tuple[str, ...] = ()
    prompt_tokens: float = 0  # the mean length of a prompt
    ours: Mapping[str, Options] = field(default_factory=dict)  # by system
    by_category: Sequence[Row] = ()  # each system's tokens/s after the first
    structured: bool = False  # outputs follow JSON schemas, which would flatter the other targets


def judge(rows: Sequence[Row], run: JudgedRun) -> list[Row]:
    levels: dict[int, dict[str, Row]] = {}
    for row in rows:
        levels.setdefault(row["concurrency"], {})[row["system"]] = row
    judged = [
        dict(concurrency=level, **goal)
        for level, systems in levels.items()
        for goal in _goals(systems, level, run)
    ]
    if run.on_gpu and (engine := next((row for row in rows if row["system"] == "engine"), None)):
        judged.append(at_most("start-up in seconds, with a warm Triton cache", engine.get("start_s"), 60))
    return [goal for goal in judged if goal["measured"] is not None]


def _against_peers(systems: dict[str, Row], level: int, run: JudgedRun) -> Iterator[Row]:
    """Judge the engine against the fastest peer of each kind, at concurrency 1 or 8.

    Speed is overall throughput, or time to the first token for single prompts of 512 tokens.
    """
    prefill = level == 1 and run.prompt_tokens == 512
    if level not in (1, 8):
        return

    def speed(system: str) -> float:
        return 1 / systems[system]["ttft_median_ms"] if prefill else systems[system]["overall_tokens_per_s"]

    what = "a prefill of 512 tokens" if prefill else "prompts included"
    tuned = [peer for peer in run.peers if peer.lower().startswith(TUNED_PEERS)]
    others = [peer for peer in run.peers if peer not in tuned]
    over_others: float
    if run.options.load_quantization:
        over_others, over_tuned = 2, 1.5
    elif prefill:
        over_others, over_tuned = 1.3, 1.1
    elif level == 1:
        over_others, over_tuned = 1.7, 1.1
    else:
        over_others, over_tuned = 1.5, 1.1
    for peers, bound in (others, over_others), (tuned, over_tuned):
        if peers:
            best = peers[0] if len(peers) == 1 else f"the fastest of {', '.join(peers)}"
            yield at_least(
                f"CPU: engine over {best}, {what}", speed("engine") / max(map(speed, peers)), bound
            )


def _one_request_on_a_cpu(rates: Row, run: JudgedRun) -> Iterator[Row]:
    """Judge the decode rates at concurrency 1. Editing prompts count only towards the target for edits."""
    categories = {row["category"]: row for row in run.by_category if row["concurrency"] == 1}
    rates = categories.pop(NOT_EDITING, {} if EDITING in categories else rates)

    def over(system: str, others: Sequence[str], among: Row = rates) -> float | None:
        best = max((among.get(other) or 0 for other in others), default=0)
        return among[system] / best if best and among.get(system) and not run.paced else None

    options = run.options
    if options.has_drafter:
        bound = 1.6 if options.load_quantization and options.load_quantization.bits == 4 else 2
        bound = 1.7 if options.draft == "mtp" else bound
        yield at_least("CPU: speculation over plain, after the first token", over("engine", ["plain"]), bound)
    if options.has_drafter and options.depth == "auto":
        fixed = [
            s for s, variant in run.ours.items() if variant.draft == options.draft and variant.depth != "auto"
        ]
        yield at_least("CPU: auto over the best fixed depth", over("engine", fixed), 1.0)
    for system, variant in run.ours.items():
        if variant.lookup_name != "none" and not variant.has_drafter:
            ratios = {task: over(system, ["plain"], row) for task, row in categories.items()}
            worst = min(filter(None, ratios.values()), default=None)
            yield at_least(f"CPU: lookup alone ({system}) over plain, editing", ratios.get(EDITING), 4)
            yield at_least(f"CPU: lookup alone ({system}) over plain, on its worst task", worst, 0.97)


def _goals(systems: dict[str, Row], level: int, run: JudgedRun) -> Iterator[Row]:
    def over(*others: str, ours: str = "engine", key: str = "overall_tokens_per_s") -> float | None:
        if run.paced or not systems.keys() >= {ours, *others}:
            return None
        best = max((systems[other].get(key) or 0 for other in others), default=0)
        return systems[ours][key] / best if best and systems[ours].get(key) else None

    plain, engine, options = systems.get("plain", {}), systems.get("engine", {}), run.options
    if run.structured:
        if not run.on_gpu and level == 1:
            ratio = over("plain", key="decode_tokens_per_s")
            yield at_least("CPU: JSON under a schema over plain, after the first token", ratio, 2.5)
        return
    if not run.on_gpu and level == 1:
        rates = {system: row.get("decode_tokens_per_s") for system, row in systems.items()}
        yield from _one_request_on_a_cpu(rates, run)
    if not run.on_gpu and engine and not run.paced:
        yield from _against_peers(systems, level, run)
    if run.on_gpu and level in (1, 32):
        yield at_most("plain decoding over its floor", plain.get("over_floor"), 1.45)
    if run.on_gpu and level >= SATURATING and not run.paced:
        yield at_least("GPU busy share", engine.get("busy_share"), 0.95)
    if run.on_gpu and (options.topology, options.kv) == ("pooled", "retain"):
        yield at_most("exposed KV wait over stage time", engine.get("kv_wait_share"), 0.02)
        yield at_least("pooled over the better of paired and colocated", over("paired", "colocated"), 0.95)
    if options.executor == "local":
        yield at_least("Ray over local, in rounds/s", over("engine", ours="ray", key="rounds_per_s"), 0.85)
    if options.depth == "auto" and options.draft != "none":
        bound = 0.97 if run.on_gpu else 0.98
        if run.on_gpu and run.acceptance == 0.8 and level <= 8:
            bound = 1.6
        yield at_least("depth auto over plain decoding", over("plain"), bound)
    if options.depth == options.tree_size == "auto" and options.proposes:
        four_bits = options.load_quantization and options.load_quantization.bits == 4
        for system, variant in run.ours.items():
            if variant == replace(options, tree_size="chain", trace=None):
                ratio = over(system, key="decode_tokens_per_s") if level == 1 else over(system)
                bound = 1.03 if level == 1 and not four_bits else 0.99
                yield at_least("tree_size auto over chains alone", ratio, bound)
    if run.on_gpu and run.devices == 1 and level == 256:
        yield at_least("engine over transformers' generate_batch", over("generate_batch"), 2)
    if not run.on_gpu and level == 16:
        yield at_least("CPU: engine over transformers' assisted generation", over("assisted"), 2)
        yield at_least("CPU: engine over transformers' batched generate", over("generate"), 0.9)
