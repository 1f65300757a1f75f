"""What an engine costs apart from speed: start-up time, memory, idle CPU, and how a long queue scales."""

import argparse
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from nebulasd import LLM, SamplingParams
from nebulasd.bench.common.flags import resolve
from nebulasd.bench.common.report import TARGETS_TITLE, Row, at_most, save, table
from nebulasd.model.checkpoint.download import PICKLE
from nebulasd.model.checkpoint.hub import fetch, fetch_tokenizer, weight_files
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import TARGET


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Options)
    help = "also time N short requests submitted at once"
    parser.add_argument("--queue", type=int, nargs="*", default=[], metavar="N", help=help)


def process_tree() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def memory_gb() -> float:
    """Sum the proportional set sizes of this process and its children, so that shared pages count once."""
    return sum(process.memory_full_info().pss for process in process_tree()) / 1e9


def checkpoint_bytes(options: Options) -> int:
    if options.load_format == "dummy":
        return 0
    names = {
        options.target,
        options.draft if options.has_drafter and not options.draft_is_class else options.target,
    }
    total = 0
    for name in names:
        folder = fetch(str(name), weights=True, pickled=True)
        files = [file for file in weight_files(folder) if file.is_file()] or [Path(folder, PICKLE)]
        total += sum(file.stat().st_size for file in files)
    return total


def tokenizer_s(folder: str) -> float:
    """Time a new Python that imports transformers and loads the tokenizer. No engine can start faster."""
    program = "import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1])"
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", program, folder], check=True)
    return time.monotonic() - began


def cpu_s() -> float:
    return sum(sum(process.cpu_times()[:2]) for process in process_tree())


def run(args: argparse.Namespace) -> None:
    if min(args.queue, default=1) < 1:
        raise ValueError(f"--queue takes positive counts, not {min(args.queue)}")
    options = from_args(args, Options)
    idle_s = 0.5 if args.quick else 10
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with LLM(**asdict(options)) as llm:
        stream = llm.stream([list(range(1, 41))], replace(params, max_tokens=64))
        next(chunk for chunk in stream if chunk.token_ids)
        first_token_s = time.time() - psutil.Process().create_time()
        list(stream)
        row: Row = dict(first_token_s=first_token_s, memory_gb=memory_gb())
        if size := checkpoint_bytes(llm.options):
            row |= dict(over_checkpoints=1e9 * row["memory_gb"] / size)
        setup, devices = resolve(llm.options)
        weights = sum(setup.weight_bytes(stage, names[0]) for stage, names in enumerate(devices) if names)
        before = cpu_s()
        time.sleep(idle_s)
        rows = [row | dict(idle_share_of_a_core=(cpu_s() - before) / idle_s)]
        table(rows, "From the start of this process, with a prompt of 40 tokens and an answer of 64")
        for count in args.queue:
            began = time.monotonic()
            llm.generate([[1 + i % 200] * 8 for i in range(count)], params)
            seconds = time.monotonic() - began
            row = dict(queued=count, seconds=seconds, ms_per_request=1e3 * seconds / count)
            rows.append(row | dict(memory_gb=memory_gb()))
    if devices[TARGET][0] == "cpu" and llm.tokenizer and not args.quick:
        import_s = tokenizer_s(fetch_tokenizer(*llm.options.tokenizer_source))
        targets = [
            at_most(
                f"to the first token, over the {import_s:.1f} s of loading a tokenizer",
                first_token_s / import_s,
                2,
            ),
            at_most(
                f"memory in GB, with {weights / 1e9:.2f} of weights",
                rows[0]["memory_gb"],
                round(1.1 * weights / 1e9 + 1.2, 2),
            ),
        ]
        table(targets, TARGETS_TITLE)
    if args.queue:
        table(rows[1:], "Requests of 8 tokens in and 8 out, submitted at once")
    save(args.out, "footprint", asdict(options), rows)
