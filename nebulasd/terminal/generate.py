"""`nebulasd generate`: answers prompts from the command line, a file or standard input."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from nebulasd.files import spare_inputs
from nebulasd.llm import LLM
from nebulasd.prompts.reading import FORMATS, Prompt, Skip, read_prompts, report_fault
from nebulasd.results import Chunk, Result
from nebulasd.runtime.setup.flags import add_model_flags, add_other_engine_flags, from_args
from nebulasd.runtime.setup.options import Options
from nebulasd.terminal.display import Display, legend, print_answer
from nebulasd.terminal.flags import add_answer_flags, read_params, read_template_kwargs
from nebulasd.terminal.summary import summary

USAGE = "[PROMPT ...] [--target MODEL] [--draft DRAFT] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="with none, standard input is read")
    add_model_flags(parser)
    add_answer_flags(parser)
    files = parser.add_argument_group("input and output")
    files.add_argument("--prompts", metavar="FILE", help="text, JSON, JSON Lines or CSV; - is standard input")
    files.add_argument("--format", choices=FORMATS, help="of FILE; by default from its name or content")
    files.add_argument("--column", metavar="NAME", help="the CSV column or JSON key that holds the prompt")
    files.add_argument("--encoding", help="of FILE, if it is not UTF-8, UTF-16 or UTF-32")
    files.add_argument(
        "--skip-invalid", action="store_true", help="name and count bad or over-long records, and go on"
    )
    files.add_argument("--raw", action="store_true", help="do not put text through the chat template")
    files.add_argument(
        "--add-special-tokens",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="let the tokenizer put its beginning token before a raw prompt",
    )
    files.add_argument("--json", action="store_true", help="print one JSON result a line")
    add_other_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    options = from_args(args, Options)
    if options.trace:
        spare_inputs("--trace", options.trace, [args.prompts, args.json_schema, "/dev/stdin"])
    params = read_params(args)
    args.chat_template_kwargs = read_template_kwargs(args)
    skipped = 0

    def skip(fault: ValueError) -> None:
        nonlocal skipped
        skipped += 1
        print(f"nebulasd: skipped {fault}", file=sys.stderr)

    prompts = _gather(args, skip if args.skip_invalid else None)
    with LLM(**asdict(options)) as llm:
        prompts, ids = _encode_all(llm, prompts, args, skip if args.skip_invalid else None)
        sources = [prompt for prompt in prompts for _ in range(params.n)]
        if params.explain and not args.json:
            print(legend(), file=sys.stderr)
        start = time.perf_counter()
        with closing(llm.stream(ids, params)) as chunks:
            if len(sources) == 1 and not args.json:
                results = [print_answer(chunks, Display(llm.tokenizer))]
            else:
                results = _print_in_order(llm, chunks, sources, args.json)
        print(summary(results, llm.stats(), time.perf_counter() - start), file=sys.stderr)
    if skipped:
        print(f"skipped {skipped} of {skipped + len(prompts)} records as invalid", file=sys.stderr)
    failures = [f"{prompt.where}: {result.error}" for prompt, result in zip(sources, results) if result.error]
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(results)} requests failed; the first was {failures[0]}")


def _gather(args: argparse.Namespace, skip: Skip) -> list[Prompt]:
    prompts = [Prompt(f"prompt {number}", text) for number, text in enumerate(args.prompt, 1)]
    for prompt in prompts:
        if not prompt.content:
            raise ValueError(f"{prompt.where} is empty")
    if args.prompts is None and not prompts and sys.stdin.isatty():
        raise ValueError("give a prompt, --prompts FILE, or prompts on standard input")
    if args.prompts is not None or not prompts:
        path = "-" if args.prompts is None else args.prompts
        prompts += read_prompts(path, args.format, args.column, args.encoding, skip)
    return prompts


def _encode_all(
    llm: LLM, prompts: list[Prompt], args: argparse.Namespace, skip: Skip
) -> tuple[list[Prompt], list[list[int]]]:
    kept, ids = [], []
    for prompt in prompts:
        try:
            ids.append(_encode(llm, prompt, args))
            kept.append(prompt)
        except ValueError as error:
            report_fault(prompt.where, error, skip)
    if not kept:
        raise ValueError("every prompt was skipped as invalid")
    return kept, ids


def _encode(llm: LLM, prompt: Prompt, args: argparse.Namespace) -> list[int]:
    content: Any = prompt.content
    if isinstance(content, str) and not (args.raw or prompt.raw):
        content = [{"role": "user", "content": content}]
    if isinstance(content[0], dict):
        return llm.encode_chat(content, tools=prompt.tools, chat_template_kwargs=args.chat_template_kwargs)
    return llm.encode(content, add_special_tokens=args.add_special_tokens)


def _print_in_order(llm: LLM, chunks: Iterator[Chunk], sources: list[Prompt], as_json: bool) -> list[Result]:
    """Print each result once all earlier ones are printed, so an interrupted run leaves a clean prefix."""
    results: list[Result] = []
    early: dict[int, Result] = {}
    disable = True if len(sources) == 1 else None  # None shows the bar only on a terminal
    with tqdm(total=len(sources), unit="request", leave=False, disable=disable) as bar:
        for chunk in chunks:
            if chunk.result is None:
                continue
            early[chunk.index] = chunk.result
            bar.update()
            while (index := len(results)) in early:
                results.append(early.pop(index))
                with bar.external_write_mode():
                    print(_format(llm, index, sources[index], results[index], as_json), flush=True)
    return results


def _format(llm: LLM, index: int, prompt: Prompt, result: Result, as_json: bool) -> str:
    if as_json:
        record = {"index": index, "id": prompt.id, "category": prompt.category, **asdict(result)}
        return json.dumps({key: value for key, value in record.items() if value is not None})
    label = prompt.where if prompt.id is None else str(prompt.id)
    label = label if label.isprintable() else repr(label)
    return (
        f"--- {label} ({result.finish_reason})\n{Display(llm.tokenizer).show(result.text, result.rounds)}\n"
    )
