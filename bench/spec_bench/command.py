"""Spec-Bench by its leaderboard's method: one request at a time, every turn, beside plain decoding."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from urllib.parse import quote

from nebulasd import checks
from nebulasd.bench.common import report
from nebulasd.bench.common.engine_rig import EngineRig
from nebulasd.bench.common.flags import describe, is_exact, resolve
from nebulasd.bench.common.report import Row
from nebulasd.bench.engine.spec_bench import by_task, draw
from nebulasd.bench.engine.turns import started, take_turns
from nebulasd.bench.engine.variants import OURS, add_variant_flag, describe_variants, parse_variants
from nebulasd.bench.spec_bench import scores
from nebulasd.bench.spec_bench.answers import Answer, Examiner, write_answers
from nebulasd.model.checkpoint.hub import fetch_tokenizer
from nebulasd.prompts.reading import Prompt, read_prompts
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.layout import Setup, with_models
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.terminal.flags import read_template_kwargs
from nebulasd.text.template import read_template
from nebulasd.text.tokenizer import Tokenizer

PLAIN = "plain"
WARM_UP = Prompt("the warm-up", "Count from one to twenty, in words.")
SHAPING = ("verifier", "quantization", "dtype", "revision", "hf_overrides")  # these change the output
TABLES = {
    "Speed, with its standard deviation over questions": (
        *("questions", "tokens_per_round", "tokens_per_round_sd", "mean_accepted_tokens", "tokens_per_s"),
        *("speed_up", "speed_up_sd", "decode_speed_up"),
    ),
    "Acceptance": ("acceptance", "tokens_per_proposal", "acceptance_by_source", "acceptance_by_position"),
    "Against plain decoding's answers": ("same_answers", "agreement", "similarity", "verifier"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", required=True, metavar="FILE", help="Spec-Bench's question.jsonl")
    parser.add_argument(
        "--limit", type=int, metavar="N", help="questions in all, drawn evenly from the tasks"
    )
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of each answer (default: 1024)")
    parser.add_argument(
        "--temperatures", type=float, nargs="+", default=[0, 1], metavar="T", help="(default: 0 1)"
    )
    parser.add_argument("--chat-template-kwargs", metavar="JSON", help='such as {"enable_thinking": false}')
    add_variant_flag(parser)
    add_flags(parser, Options, without=["trace"])


def run(args: argparse.Namespace) -> None:
    questions = _questions(args)
    temperatures = [
        checks.number("--temperatures", each, 0, 100) for each in dict.fromkeys(args.temperatures)
    ]
    # Only the proposers that are named run, or the default lookup's work would be credited to a drafter.
    given = from_args(args, Options, enable_prefix_caching=False)
    setup, devices = resolve(with_models(given).without_default_lookup())
    options = setup.options
    variants = parse_variants(args.variant, options, ("engine", PLAIN))
    systems = {"engine": options} | variants
    for system in list(systems.values())[1:]:  # refuse what cannot start before anything runs
        resolve(system)
    systems[PLAIN] = replace(options, **OURS[PLAIN])
    examiner = _examiner(args, setup)
    for question in questions:
        examiner.check(question, setup.stages[TARGET].max_len)

    rows = []
    # A CPU's speed drifts, so engines on it take turns. On a GPU, each takes all the memory.
    groups = (
        [systems] if devices[TARGET][0] == "cpu" else [{name: system} for name, system in systems.items()]
    )
    for temperature in temperatures:
        answers: dict[str, list[Answer]] = {}
        for group in groups:
            answers |= _answer(group, examiner, questions, temperature)
        for name, system in systems.items():
            about = dict(temperature=temperature, system=name, verifier=system.verifier)
            rows += [about | row for row in scores.score(answers[name], answers[PLAIN])]
            if args.out:
                model_id = f"{quote(name, safe='')}-temperature-{temperature:g}"
                write_answers(args.out / f"spec-bench-{model_id}.jsonl", model_id, answers[name])

    title = describe(setup, devices[DRAFT] + devices[TARGET], with_lookup=True) + describe_variants(variants)
    title += f"; up to {examiner.max_tokens} tokens a turn"
    _show(rows, title)
    settings = dict(prompts=args.prompts, variants=args.variant, max_tokens=examiner.max_tokens)
    settings |= dict(questions=len(questions), chat_template_kwargs=examiner.template_kwargs)
    report.save(args.out, "spec-bench", asdict(options) | settings, rows)
    scores.draw(args.out, [row for row in rows if row["system"] != PLAIN], f"Spec-Bench: {title}")
    _check_equal(rows, systems, is_exact(setup, devices[TARGET][0]))


def _questions(args: argparse.Namespace) -> list[Prompt]:
    questions = read_prompts(args.prompts)
    default = 6 if args.quick else len(questions)
    limit = default if args.limit is None else args.limit
    if checks.integer("--limit", limit, 1) >= len(questions):
        return questions
    tasks = by_task(questions, lambda question: question.category)
    # The fewest questions from each task that reach the limit.
    each = next(n for n in range(1, limit + 1) if sum(min(n, len(task)) for task in tasks.values()) >= limit)
    return draw(tasks, each)[:limit]


def _examiner(args: argparse.Namespace, setup: Setup) -> Examiner:
    options, config = setup.options, setup.stages[TARGET].config
    name, revision = options.tokenizer_source
    template = options.chat_template and read_template(options.chat_template)
    tokenizer = Tokenizer(name, fetch_tokenizer(name, revision), template)
    default = 8 if args.quick else 1024
    most = default if args.max_tokens is None else args.max_tokens
    return Examiner(
        tokenizer=tokenizer,
        template_kwargs=read_template_kwargs(args),
        stop_ids=frozenset(tokenizer.end_ids(config.eos_ids, config.vocab_size)),
        max_tokens=checks.integer("--max-tokens", most, 1),
        seed=options.seed or 0,
    )


def _answer(
    systems: Mapping[str, Options], examiner: Examiner, questions: Sequence[Prompt], temperature: float
) -> dict[str, list[Answer]]:
    """Ask every question of new engines, since a drafter may remember it from another temperature."""

    @contextmanager
    def start(_: str, options: Options) -> Iterator[EngineRig]:
        with EngineRig(options) as rig:
            replace(examiner, max_tokens=min(examiner.max_tokens, 16)).ask(rig, -1, WARM_UP, temperature)
            yield rig

    def ask(rig: EngineRig, wave: slice) -> Answer:
        return examiner.ask(rig, wave.start, questions[wave.start], temperature)

    with started(systems, start, f", for temperature {temperature:g}") as rigs:
        return take_turns(rigs, len(questions), 1, ask)


def _show(rows: list[Row], title: str) -> None:
    for index, (heading, columns) in enumerate(TABLES.items()):
        overall = [row for row in rows if row["task"] == scores.OVERALL]
        shown = [row for row in rows if row["system"] != PLAIN or row in overall]
        shown = [row for row in overall if row["system"] != PLAIN] if index else shown
        cells = [{key: row[key] for key in ("temperature", "system", "task", *columns)} for row in shown]
        report.table(cells, f"{heading}: {title}")


def _check_equal(rows: list[Row], systems: Mapping[str, Options], must_be_equal: bool) -> None:
    base = systems[PLAIN]
    for row in rows:
        name, options = row["system"], systems[row["system"]]
        if row["task"] != scores.OVERALL or row["temperature"] or name == PLAIN:
            continue
        print(f"\n{name}: {row['same_answers']:.1%} of the greedy answers equal plain decoding's")
        alike = all(getattr(options, key) == getattr(base, key) for key in SHAPING)
        if row["same_answers"] < 1 and alike and must_be_equal:
            raise RuntimeError(f"{name} gave other greedy tokens than plain decoding")
