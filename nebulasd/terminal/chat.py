"""`nebulasd chat`: a conversation with a model in the terminal."""

import argparse
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from importlib import import_module
from typing import Any

from nebulasd.files import spare_inputs
from nebulasd.llm import LLM
from nebulasd.params import SamplingParams
from nebulasd.results import Chunk
from nebulasd.runtime.setup.flags import (
    add_model_argument,
    add_model_flags,
    add_other_engine_flags,
    options_with_model,
)
from nebulasd.scheduler.records.metrics import Timing, decode_rate
from nebulasd.terminal.display import Display, legend, print_answer, printable
from nebulasd.terminal.flags import add_answer_flags, read_params, read_template_kwargs
from nebulasd.terminal.summary import acceptance, inexact

USAGE = "[MODEL] [--draft DRAFT] [options]"
HELP = (
    "Ctrl-C stops an answer. /clear starts again, /help shows this, and /exit or Ctrl-D ends. "
    "Pasted lines are one message, and a line that ends in \\ goes on."
)
PASTE_GAP_S = 0.05  # a line that follows within this was pasted, since nobody types so fast


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_model_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    add_answer_flags(parser, without=("n", "logprobs"))
    add_other_engine_flags(parser)
    parser.epilog = HELP


def run(args: argparse.Namespace) -> None:
    options = options_with_model(args)
    if options.trace:
        spare_inputs("--trace", options.trace, [args.json_schema, "/dev/stdin"])
    params, template_kwargs = read_params(args), read_template_kwargs(args)
    with LLM(**asdict(options)) as llm:
        conversation = Conversation(llm, params, template_kwargs, args.system)
        if sys.stdin.isatty():
            _say(HELP)
        if params.explain:
            _say(legend())
        for line in _lines():
            if line.strip() in ("/exit", "/quit"):
                break
            if line.strip() == "/clear":
                conversation.clear()
            elif line.strip() in ("/help", "/?"):
                _say(HELP)
            elif re.fullmatch(r"/[a-z]+", line.strip()):
                _say(f"nebulasd: {line.strip()} is no command. {HELP}")
            elif line.strip():
                conversation.ask(line)
    if conversation.failures and not sys.stdin.isatty():
        raise ValueError(f"{conversation.failures} of the lines got no answer")


class Conversation:
    def __init__(
        self, llm: LLM, params: SamplingParams, template_kwargs: dict[str, Any] | None, system: str | None
    ) -> None:
        self.failures = 0
        self._llm = llm
        self._params = params
        self._template_kwargs = template_kwargs
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()
        self._encode([*self._messages, {"role": "user", "content": "?"}])  # can this model chat at all?

    def clear(self) -> None:
        self._messages = list(self._opening)

    def ask(self, question: str) -> None:
        """Print the answer to a question, and add both to the history.

        An answer that Ctrl-C cut short stays in the history. A question that got no answer does not.
        """
        messages = [*self._messages, {"role": "user", "content": question}]
        parts: list[str] = []
        try:
            self._answer(self._encode(messages), parts)
        except KeyboardInterrupt:
            _say("(stopped)")
        except ValueError as error:
            self.failures += 1
            _say(f"nebulasd: {printable(str(error))}. That line is left out; /clear starts again")
        if parts:
            self._messages = [*messages, {"role": "assistant", "content": "".join(parts)}]

    def _encode(self, messages: list[dict[str, str]]) -> list[int]:
        return self._llm.encode_chat(messages, chat_template_kwargs=self._template_kwargs)

    def _answer(self, prompt: list[int], parts: list[str]) -> None:
        timing = Timing(time.monotonic())

        def noting(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
            for chunk in chunks:
                timing.note(time.monotonic(), len(chunk.token_ids))
                parts.append(chunk.text)
                yield chunk

        with closing(self._llm.stream([prompt], self._params)) as chunks:
            result = print_answer(noting(chunks), Display(self._llm.tokenizer))
        if result.error:
            raise ValueError(result.error)
        if result.finish_reason == "length":
            is_full = len(prompt) + len(result.token_ids) >= self._llm.max_model_len
            advice = "the conversation is full; /clear starts again" if is_full else "raise --max-tokens"
            _say(f"(cut short: {advice})")
        stats = result.stats
        rate = decode_rate([timing]) or timing.tokens / (timing.last - timing.arrived)
        _say(
            f"({timing.tokens} tokens, {rate:.1f} tokens/s, {stats.tokens_per_round:.2f} tokens per round; "
            f"the first after {timing.first - timing.arrived:.2f} s, "
            f"with {stats.cached_tokens} of {len(prompt)} prompt tokens reused)",
            *(acceptance(stats) if self._params.explain else ()),
            *inexact(result),
        )


def _lines() -> Iterator[str]:
    """Yield the user's messages. At a terminal, Ctrl-C drops what has been typed."""
    if not sys.stdin.isatty():
        yield from (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)
        return
    import_module("readline")  # it gives `input` its editing and its history
    with suppress(EOFError):
        while True:
            try:
                text = input("> ")
                while (is_pasted := _is_input_waiting()) or text.endswith("\\"):
                    text = (text if is_pasted else text[:-1]) + "\n" + input(". ")
            except KeyboardInterrupt:
                text = ""
                print()
            yield text
    print()


def _is_input_waiting() -> bool:
    """Whether more input arrives within `PASTE_GAP_S`, which shows that the last line was pasted.

    The check uses cbreak mode. Otherwise a terminal reports only whole lines, and the last line of a paste
    may have no newline.
    """
    mode = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        return bool(select.select([sys.stdin], [], [], PASTE_GAP_S)[0])
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)


def _say(*lines: str) -> None:
    print(*lines, sep="\n", file=sys.stderr, flush=True)
