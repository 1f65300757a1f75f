"""`bench throughput --structured`: the prompts of bench/structured.jsonl, each under its JSON schema."""

import argparse
import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from nebulasd.bench.engine import workloads
from nebulasd.bench.engine.turns import Measurement
from nebulasd.prompts.reading import read_prompts
from nebulasd.runtime.setup.layout import StageModel
from nebulasd.structured.grammars import GrammarCompiler
from nebulasd.structured.params import StructuredOutputsParams

FILE = Path(__file__).parents[1] / "structured.jsonl"
OUTPUT_LEN, QUICK_LEN = 256, 8


def _schemas() -> list[dict[str, Any]]:
    return [json.loads(line)["schema"] for line in FILE.read_text().splitlines()]


def make_loads(args: argparse.Namespace, target: StageModel) -> list[workloads.RequestSet]:
    if args.prompts or args.peer or args.synthetic_acceptance is not None:
        raise ValueError("--structured takes no --prompts, --peer or --synthetic-acceptance")
    if not find_spec("jsonschema"):
        raise ValueError("--structured checks its outputs with jsonschema; install NebulaSD's `bench` extra")
    args.stop_at_end = True
    sizes = dict(output_len=QUICK_LEN if args.quick else OUTPUT_LEN)
    loads = workloads.make_loads(args, target, sizes, read_prompts(str(FILE)))
    with closing(
        GrammarCompiler((target.model, target.revision), target.vocab, target.config.eos_ids)
    ) as compiler:
        grammars = [
            compiler.compile(StructuredOutputsParams(json=schema), None, b"") for schema in _schemas()
        ]
    return [replace(load, grammars=[*islice(cycle(grammars), len(load.prompts))]) for load in loads]


def validate(target: StageModel, results: Mapping[str, Sequence[Measurement]]) -> None:
    """Raise if an output that reached its end token does not fit its schema."""
    import jsonschema

    tokenizer = workloads.tokenizer_of(target.model)
    for system, runs in results.items():
        outputs = [each for run in runs for each in zip(run.outputs, cycle(_schemas()))]
        whole = [(ids[:-1], schema) for ids, schema in outputs if ids[-1] in target.config.eos_ids]
        for ids, schema in whole:
            text = tokenizer.decode(ids)
            try:
                jsonschema.validate(json.loads(text), schema)
            except (ValueError, jsonschema.ValidationError) as error:
                raise RuntimeError(f"{system} wrote {text!r}, which does not fit its schema") from error
        print(f"{system}: {len(whole)} outputs fit their schemas; {len(outputs) - len(whole)} were cut short")
