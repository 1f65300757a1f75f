"""`nebulasd generate`."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nebulasd import checks
from nebulasd.files import spare_inputs
from nebulasd.llm import LLM
from nebulasd.params import NUMBERS, SamplingParams
from nebulasd.prompts.reading import FORMATS, Prompt, Skip, read_prompts, report_fault
from nebulasd.results import Chunk, Result
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.records.stats import Stats
from nebulasd.structured.params import MAX_GRAMMAR_CHARS, StructuredOutputsParams

_SAMPLING_HELP = {
    "max_tokens": "longest output; by default until the end token",
    "min_tokens": "shortest output",
    "temperature": "0 is greedy",
    "top_k": "keep this many of the likeliest tokens; 0 is off",
    "top_p": "keep the likeliest tokens up to this much probability",
    "min_p": "drop tokens below this share of the likeliest one's probability",
    "repetition_penalty": "above 1 discourages tokens of the prompt and the output",
    "presence_penalty": "subtracted from the logit of every token already in the output",
    "frequency_penalty": "the same, once for each occurrence",
    "seed": "the same seed gives the same text",
    "n": "outputs for each prompt",
    "logprobs": "with --json, score each token and this many alternatives",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="with none, standard input is read")
    parser.add_argument(
        "--prompts", metavar="FILE", help="text, JSON, JSON Lines or CSV; - is standard input"
    )
    parser.add_argument("--format", choices=FORMATS, help="of FILE; by default from its name or content")
    parser.add_argument("--column", metavar="NAME", help="the CSV column or JSON key that holds the prompt")
    parser.add_argument("--encoding", help="of FILE, if it is not UTF-8, UTF-16 or UTF-32")
    parser.add_argument(
        "--skip-invalid", action="store_true", help="name and count bad or over-long records, and go on"
    )
    parser.add_argument("--raw", action="store_true", help="do not put text through the chat template")
    parser.add_argument(
        "--add-special-tokens",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="let the tokenizer put its beginning token before a raw prompt",
    )
    parser.add_argument("--chat-template-kwargs", metavar="JSON", help='such as {"enable_thinking": false}')
    parser.add_argument("--json", action="store_true", help="print one JSON result a line")

    sampling = parser.add_argument_group("sampling", "Unset values come from the target's generation config.")
    for name, summary in _SAMPLING_HELP.items():
        kind, metavar = (float, "X") if name in NUMBERS else (int, "N")
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=summary)
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; repeatable")
    sampling.add_argument("--stop-token-ids", type=int, nargs="+", metavar="ID", help="end at these tokens")
    sampling.add_argument("--ignore-eos", action="store_true", help="go on past the end token")
    sampling.add_argument("--json-schema", metavar="FILE", help="write only JSON that fits this schema")
    add_flags(parser, Options)


def run(args: argparse.Namespace) -> None:
    options = from_args(args, Options)
    if options.trace:
        spare_inputs("--trace", options.trace, [args.prompts, args.json_schema, "/dev/stdin"])
    names = [spec.name for spec in fields(SamplingParams) if hasattr(args, spec.name)]
    structured = None if args.json_schema is None else _read_schema(args.json_schema)
    params = SamplingParams(**{name: getattr(args, name) for name in names}, structured_outputs=structured)
    if args.chat_template_kwargs is not None:
        flag = "--chat-template-kwargs"
        args.chat_template_kwargs = checks.mapping(flag, checks.json_text(flag, args.chat_template_kwargs))
    skipped = 0

    def skip(fault: ValueError) -> None:
        nonlocal skipped
        skipped += 1
        print(f"nebulasd: skipped {fault}", file=sys.stderr)

    prompts = _gather(args, skip if args.skip_invalid else None)
    with LLM(**asdict(options)) as llm:
        prompts, ids = _encode_all(llm, prompts, args, skip if args.skip_invalid else None)
        sources = [prompt for prompt in prompts for _ in range(params.n)]
        start = time.perf_counter()
        with closing(llm.stream(ids, params)) as chunks:
            if len(sources) == 1 and not args.json:
                results = _print_stream(chunks)
            else:
                results = _print_in_order(chunks, sources, args.json)
        print(_summary(results, llm.stats(), time.perf_counter() - start), file=sys.stderr)
    if skipped:
        print(f"skipped {skipped} of {skipped + len(prompts)} records as invalid", file=sys.stderr)
    failures = [f"{prompt.where}: {result.error}" for prompt, result in zip(sources, results) if result.error]
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(results)} requests failed; the first was {failures[0]}")


def _read_schema(path: str) -> StructuredOutputsParams:
    most = 16 * MAX_GRAMMAR_CHARS  # indented, in UTF-16
    try:
        with Path(path).open("rb") as file:
            data = file.read(most + 1)
        if len(data) > most:
            raise ValueError(f"it is larger than {most} bytes")
        schema = checks.json_text("it", data.decode(json.detect_encoding(data)))
        return StructuredOutputsParams(json=checks.mapping("it", schema))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"--json-schema {path} is not {error.encoding} text; save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"--json-schema {path}: {error}") from None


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


def _print_stream(chunks: Iterator[Chunk]) -> list[Result]:
    results = []
    try:
        for chunk in chunks:
            print(chunk.text, end="", flush=True)
            if chunk.result:
                results.append(chunk.result)
    finally:
        print(flush=True)
    return results


def _print_in_order(chunks: Iterator[Chunk], sources: list[Prompt], as_json: bool) -> list[Result]:
    """Prints each result once all before it are printed, so an interrupted run leaves a clean prefix."""
    results: list[Result] = []
    early: dict[int, Result] = {}
    with tqdm(total=len(sources), unit="request", leave=False, disable=len(sources) == 1 or None) as bar:
        for chunk in chunks:
            if chunk.result is None:
                continue
            early[chunk.index] = chunk.result
            bar.update()
            while (index := len(results)) in early:
                results.append(early.pop(index))
                with bar.external_write_mode():
                    print(_format(index, sources[index], results[index], as_json), flush=True)
    return results


def _format(index: int, prompt: Prompt, result: Result, as_json: bool) -> str:
    if not as_json:
        label = prompt.where if prompt.id is None else str(prompt.id)
        label = label if label.isprintable() else repr(label)
        return f"--- {label} ({result.finish_reason})\n{result.text}\n"
    record = {"index": index, "id": prompt.id, **asdict(result)}
    return json.dumps({key: value for key, value in record.items() if value is not None})


def _summary(results: list[Result], stats: Stats, seconds: float) -> str:
    # From the results, since the engine also counts what it made between a stop string and its cancellation.
    tokens = sum(len(result.token_ids) for result in results)
    rounds, drafted, accepted = (
        sum(getattr(result.stats, name) for result in results) for name in ("rounds", "drafted", "accepted")
    )
    lines = [
        f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s, "
        f"{rounds / seconds:.1f} rounds/s"
    ]
    lines.append(
        f"acceptance {accepted / drafted:.1%} ({accepted} of {drafted} drafted)"
        if drafted
        else "nothing drafted"
    )
    for name, stage in (("draft", stats.draft), ("target", stats.target)):
        if stage.batches:
            lines.append(
                f"{name}: {stage.batches} batches of mean size {stage.rows / stage.batches:.1f}, "
                f"{stage.migrations} migrations, KV {stage.fetched_bytes / 2**20:.1f} MiB fetched "
                f"and {stage.written_bytes / 2**20:.1f} MiB written back"
            )
    return "\n".join(lines)
