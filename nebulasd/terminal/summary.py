"""The statistics that a command prints after its answers: throughput, acceptance rates and KV traffic."""

from nebulasd.results import Result
from nebulasd.scheduler.records.speculation import Speculation, figures, total
from nebulasd.scheduler.records.stats import Stats


def summary(results: list[Result], stats: Stats, seconds: float) -> str:
    # Count from the results. The engine also counts tokens made between a stop string and the cancellation.
    tokens = sum(len(result.token_ids) for result in results)
    counts = total(result.stats for result in results)
    lines = [
        f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s, "
        f"{counts.rounds / seconds:.1f} rounds/s, {counts.tokens_per_round:.2f} tokens per round",
        *acceptance(counts),
    ]
    for name, stage in (("draft", stats.draft), ("target", stats.target)):
        if stage.batches:
            lines.append(
                f"{name}: {stage.batches} batches of mean size {stage.rows / stage.batches:.1f}, "
                f"{stage.migrations} migrations, KV {stage.fetched_bytes / 2**20:.1f} MiB fetched "
                f"and {stage.written_bytes / 2**20:.1f} MiB written back"
            )
    return "\n".join([*lines, *inexact(results[0])])


def acceptance(counts: Speculation) -> list[str]:
    if not counts.drafted:
        return ["nothing drafted"]
    shares = figures(counts)
    sources = (
        f"{source} {share:.1%} ({counts.accepted_from[source]} of {counts.drafted_from[source]})"
        for source, share in shares["acceptance_by_source"].items()
    )
    return [
        f"acceptance {shares['acceptance']:.1%} ({counts.accepted} of {counts.drafted} drafted)",
        f"  by source: {', '.join(sources)}",
        f"  by position: {' '.join(f'{share:.0%}' for share in shares['acceptance_by_position'])}",
    ]


def inexact(result: Result) -> list[str]:
    """Return a warning line if a custom verifier may have changed the output."""
    return [f"not exact: verifier {result.verifier} judged the proposals"] if result.verifier else []
