"""Scores and plots a system's answers to Spec-Bench, task by task."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean, stdev

from nebulasd.bench.common.report import Row, canvas
from nebulasd.bench.engine.spec_bench import by_task
from nebulasd.bench.spec_bench.answers import Answer
from nebulasd.ragged import common_length
from nebulasd.scheduler.records.metrics import decode_rate
from nebulasd.scheduler.records.speculation import Speculation, figures, total

OVERALL = "overall"

Pair = tuple[Answer, Answer]  # a system's answer, and plain decoding's


def score(answers: Sequence[Answer], plain: Sequence[Answer]) -> list[Row]:
    pairs = list(zip(answers, plain))
    tasks = by_task(pairs, lambda pair: pair[0].question.category) | {OVERALL: pairs}
    return [
        dict(task=task, questions=len(group)) | _speed(group) | _distance(group)
        for task, group in tasks.items()
    ]


def _counts(answer: Answer) -> Speculation:
    return total(turn.speculation for turn in answer.turns)


def _stdev(values: list[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def _speed(pairs: list[Pair]) -> Row:
    """Return the speed and acceptance figures. Each `_sd` is a standard deviation over the questions."""
    ours, plain = zip(*pairs)
    rate, plain_rate = (fmean(answer.tokens_per_s for answer in answers) for answers in (ours, plain))
    decoding, plain_decoding = (
        decode_rate([turn.timings[0] for answer in answers for turn in answer.turns])
        for answers in (ours, plain)
    )
    return figures(total(map(_counts, ours))) | dict(
        tokens_per_round_sd=_stdev(
            [counts.tokens_per_round for counts in map(_counts, ours) if counts.rounds]
        ),
        mean_accepted_tokens=fmean([gain for answer in ours for gain in answer.accept_lengths] or [0]),
        tokens_per_s=rate,
        speed_up=rate / plain_rate,
        speed_up_sd=_stdev([answer.tokens_per_s / baseline.tokens_per_s for answer, baseline in pairs]),
        decode_tokens_per_s=decoding,
        decode_speed_up=decoding / plain_decoding if decoding and plain_decoding else None,
    )


def _distance(pairs: list[Pair]) -> Row:
    """Compare outputs with plain decoding's. Seeds are shared, so an exact system's samples match too."""
    outputs = [turn for answer, baseline in pairs for turn in zip(answer.outputs, baseline.outputs)]
    return dict(
        same_answers=fmean(output == expected for output, expected in outputs),
        agreement=sum(common_length(*turn) for turn in outputs)
        / sum(len(expected) for _, expected in outputs),
        similarity=fmean(1.0 if a == b else SequenceMatcher(None, a, b, False).ratio() for a, b in outputs),
    )


def draw(out: Path | None, rows: list[Row], title: str) -> None:
    """Plot two panels for each temperature: speed-ups, and tokens per round."""
    temperatures, systems, tasks = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("temperature", "system", "task")
    )
    width = 0.8 / len(systems)
    for figure in canvas(out, "spec-bench", title, (12, 0.8 + 3.2 * len(temperatures))):
        for panels, temperature in zip(figure.subplots(len(temperatures), 2, squeeze=False), temperatures):
            for axes, key in zip(panels, ("speed_up", "tokens_per_round")):
                for index, system in enumerate(systems):
                    bars = [
                        row for row in rows if (row["temperature"], row["system"]) == (temperature, system)
                    ]
                    places = [place - 0.4 + (index + 0.5) * width for place in range(len(tasks))]
                    heights, spreads = ([row[name] or 0 for row in bars] for name in (key, f"{key}_sd"))
                    axes.bar(places, heights, width, yerr=spreads, capsize=2, label=_literal(system))
                axes.axhline(1, color="black", linewidth=0.8)
                axes.set_xticks(range(len(tasks)), map(_literal, tasks), rotation=20, ha="right")
                axes.set(ylabel=key, title=f"temperature {temperature:g}")
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")


def _literal(text: str) -> str:
    """Escape dollar signs, which matplotlib would read as the start of a formula."""
    return text.replace("$", r"\$")
