"""Prints questions drawn evenly from the six tasks of Spec-Bench, as a prompt file for `bench throughput`."""

import argparse
import json
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # all else is MT-Bench's, the sixth


def draw(questions: list[dict[str, Any]], each: int) -> list[dict[str, Any]]:
    """Evenly spaced within each task, and the tasks in turn, so that every wave has a mix."""
    tasks: dict[str, list[dict[str, Any]]] = {}
    for question in questions:
        task = question["category"] if question["category"] in TASKS else "mt_bench"
        tasks.setdefault(task, []).append(question | dict(category=task))
    drawn = [own[:: max(1, len(own) // each)][:each] for own in tasks.values()]
    return [question for question in chain(*zip_longest(*drawn)) if question]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("each", type=int, choices=range(1, 81), metavar="N", help="questions from each task")
    args = parser.parse_args()
    with args.file.open("rb") as lines:
        for question in draw([json.loads(line) for line in lines if line.strip()], args.each):
            print(json.dumps(question))
