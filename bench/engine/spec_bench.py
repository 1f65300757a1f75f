"""Prints questions drawn evenly from the six tasks of Spec-Bench, as a prompt file for `bench throughput`."""

import argparse
import json
from collections.abc import Callable, Iterable
from itertools import chain, zip_longest
from pathlib import Path
from typing import TypeVar

Q = TypeVar("Q")

MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


def task_of(category: str | None) -> str:
    name = "_".join((category or "other").lower().replace("-", " ").split())
    return "mt_bench" if name in MT_BENCH else name


def by_task(questions: Iterable[Q], category: Callable[[Q], str | None]) -> dict[str, list[Q]]:
    tasks: dict[str, list[Q]] = {}
    for question in questions:
        tasks.setdefault(task_of(category(question)), []).append(question)
    return tasks


def draw(tasks: dict[str, list[Q]], each: int) -> list[Q]:
    """Take `each` evenly spaced questions from every task, interleaved so that every wave has a mix."""
    drawn = [task[:: max(1, len(task) // each)][:each] for task in tasks.values()]
    return [question for question in chain(*zip_longest(*drawn)) if question]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("each", type=int, choices=range(1, 81), metavar="N", help="questions from each task")
    args = parser.parse_args()
    with args.file.open("rb") as lines:
        tasks = by_task((json.loads(line) for line in lines if line.strip()), lambda row: row["category"])
    for question in draw(tasks, args.each):
        print(json.dumps(question | dict(category=task_of(question["category"]))))
