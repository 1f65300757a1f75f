"""The requests that `bench throughput` gives to every system alike."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from nebulasd import checks
from nebulasd.bench.common.engine_rig import random_prompts
from nebulasd.bench.common.flags import sizes
from nebulasd.bench.sim.scenarios import in_flight
from nebulasd.model.checkpoint.hub import fetch, has_tokenizer
from nebulasd.prompts.reading import Prompt, read_prompts
from nebulasd.runtime.setup.flags import from_args
from nebulasd.runtime.setup.layout import StageModel
from nebulasd.scheduler.sim.scenario import Traffic
from nebulasd.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class RequestSet:
    """A load: the requests of one run, and how they arrive."""

    traffic: Traffic
    prompts: list[list[int]]
    lengths: list[int]  # each request's max_tokens
    stop_ids: frozenset[int]  # empty unless outputs stop at the end token
    categories: list[str | None]
    grammars: Sequence[str] = ()  # if any, one for each prompt

    @property
    def concurrency(self) -> int:
        return in_flight(self.traffic)


def make_loads(
    args: argparse.Namespace, target: StageModel, defaults: dict[str, int], records: Sequence[Prompt] = ()
) -> list[RequestSet]:
    """Return a load for each concurrency. `records` are used if there is no `--prompts`."""
    if (args.prompts or records) and hasattr(args, "input_len"):
        raise ValueError("--input-len is for random prompts; leave it out with --prompts")
    records = read_prompts(args.prompts) if args.prompts else records
    given = _encode(records, target)
    stop_ids = _end_tokens(target) if args.stop_at_end else frozenset()
    traffics = [from_args(args, Traffic, **defaults | (dict(requests=len(given)) if given else {}))]
    if args.concurrencies is not None:
        if hasattr(args, "requests") or hasattr(args, "concurrency"):
            raise ValueError("--concurrencies and --waves replace --concurrency and --requests")
        levels = sizes("--concurrencies", args.concurrencies, (), 1, 20_000)
        waves = checks.integer("--waves", 1 if args.waves is None else args.waves, 1, 50)
        traffics = [replace(traffics[0], concurrency=level, requests=waves * level) for level in levels]
    elif args.waves is not None:
        raise ValueError("--waves needs --concurrencies")
    loads = []
    for traffic in traffics:
        _, inputs, outputs = traffic.draw()
        longest = max(map(len, given[: traffic.requests])) if given else inputs.max()
        if longest + outputs.max() > target.max_len:
            raise ValueError(
                f"prompts of up to {longest} tokens and outputs of up to {outputs.max()} are past the "
                f"target's {target.max_len}; lower --input-len or --output-len"
            )
        prompts = list(islice(cycle(given), traffic.requests))
        prompts = prompts or random_prompts(inputs, target.vocab, traffic.seed)
        categories = list(islice(cycle([record.category for record in records] or [None]), traffic.requests))
        loads.append(RequestSet(traffic, prompts, outputs.tolist(), stop_ids, categories))
    return loads


def _end_tokens(target: StageModel) -> frozenset[int]:
    if not (ids := target.config.eos_ids):
        raise ValueError(f"--stop-at-end: the config of {target.model} names no end token")
    return frozenset(ids)


def _encode(prompts: Sequence[Prompt], target: StageModel) -> list[list[int]]:
    """Return each prompt's token ids. Text goes through the chat template, if the target has one."""
    tokenizer = None
    encoded = []
    for prompt in prompts:
        content: Any = prompt.content
        if isinstance(content[0], int):
            if not 0 <= min(content) <= max(content) < target.vocab:
                raise ValueError(f"--prompts: {prompt.where}: token ids must be from 0 to {target.vocab - 1}")
            encoded.append(content)
            continue
        tokenizer = tokenizer or tokenizer_of(target.model)
        if isinstance(content, str) and (prompt.raw or not tokenizer.template.source):
            encoded.append(tokenizer.encode(content, target.max_len))
        else:
            messages = [dict(role="user", content=content)] if isinstance(content, str) else content
            encoded.append(tokenizer.encode_chat(messages, prompt.tools, None, target.max_len))
    return encoded


def tokenizer_of(model: str) -> Tokenizer:
    folder = fetch(model, weights=False)
    if not has_tokenizer(folder):
        raise ValueError(f"--prompts holds text, but {model} has no tokenizer; give token ids")
    return Tokenizer(model, folder)
