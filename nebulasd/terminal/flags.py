"""The sampling and template flags that `generate` and `chat` share."""

import argparse
import json
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from nebulasd import checks
from nebulasd.params import NUMBERS, SamplingParams
from nebulasd.structured.grammars import require_llguidance
from nebulasd.structured.params import MAX_GRAMMAR_CHARS, StructuredOutputsParams

_SAMPLING_HELP = {
    "max_tokens": "longest output; by default until the end token",
    "min_tokens": "shortest output",
    "thinking_token_budget": "end the reasoning after this many tokens",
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


def add_answer_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    answers = parser.add_argument_group("answers")
    answers.add_argument("--chat-template-kwargs", metavar="JSON", help='such as {"enable_thinking": false}')
    answers.add_argument("--explain", action="store_true", help="show who proposed each token, and its fate")
    sampling = parser.add_argument_group("sampling", "Unset values come from the target's generation config.")
    for name, summary in _SAMPLING_HELP.items():
        kind, metavar = (float, "X") if name in NUMBERS else (int, "N")
        if name not in without:
            sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=summary)
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; repeatable")
    sampling.add_argument("--stop-token-ids", type=int, nargs="+", metavar="ID", help="end at these tokens")
    sampling.add_argument("--ignore-eos", action="store_true", help="go on past the end token")
    sampling.add_argument("--json-schema", metavar="FILE", help="write only JSON that fits this schema")


def read_params(args: argparse.Namespace) -> SamplingParams:
    names = [spec.name for spec in fields(SamplingParams) if hasattr(args, spec.name)]
    structured = None if args.json_schema is None else _read_schema(args.json_schema)
    return SamplingParams(**{name: getattr(args, name) for name in names}, structured_outputs=structured)


def read_template_kwargs(args: argparse.Namespace) -> dict[str, Any] | None:
    flag, given = "--chat-template-kwargs", args.chat_template_kwargs
    return None if given is None else checks.mapping(flag, checks.json_text(flag, given))


def _read_schema(path: str) -> StructuredOutputsParams:
    require_llguidance("--json-schema")  # before the models load
    most = 16 * MAX_GRAMMAR_CHARS  # bytes, which leaves room for indentation and UTF-16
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
