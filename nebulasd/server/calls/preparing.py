"""Turns a `Call` into outputs for the engine: it tokenizes the prompts and compiles the grammar."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from nebulasd import checks
from nebulasd.llm import AsyncLLM
from nebulasd.output import Output
from nebulasd.server.calls.body import Json
from nebulasd.server.calls.call import Call, Chat
from nebulasd.server.calls.call_grammar import call_grammar
from nebulasd.server.calls.formats import Format
from nebulasd.server.calls.tools import Tools
from nebulasd.structured.params import FIELD
from nebulasd.text.call_formats import FORMATS
from nebulasd.text.chat import read_messages
from nebulasd.text.pieces import StopScanner
from nebulasd.text.tokenizer import ChatPrompt, Tokenizer, Truncation

# Limits for one HTTP request.
MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_SCORES = 2**22  # logprobs of prompts
MAX_OUTPUT_SCORES = 2**24  # logprobs of outputs, if every output reaches `max_tokens`

# Claude Code's system prompt has a line that changes in every request, which would defeat prefix caching.
# A proxy may forward it through any API, as a message of its own or joined to other system text.
_BILLING = re.compile(r"x-anthropic-billing-header:(?:[ \t]*\w+=[^;\s]*;?)*\s*")


@dataclass(frozen=True)
class Job:
    """A call that is ready to run: its outputs, and what is needed to parse them."""

    call: Call  # without its inputs
    outputs: list[Output]
    tokenizer: Tokenizer | None
    tools: Tools  # without `shown`, which only the chat template needs
    constrained: bool  # tool calls follow a grammar, so even an unfinished call is valid so far


class Preparer:
    """Turns calls into jobs. It is safe to use from several threads."""

    def __init__(self, llm: AsyncLLM, template_kwargs: Json, max_requests: int) -> None:
        self.llm = llm
        self._template_kwargs = template_kwargs
        self._max_choices = min(MAX_CHOICES, max_requests)

    def prepare(self, call: Call) -> Job:
        if call.choices > self._max_choices:
            field = "n" if call.params.n > 1 else "prompt"
            raise checks.BadField(
                field, f"prompts times n is {call.choices}; the limit is {self._max_choices}"
            )
        tools = call.chat.tools if call.chat else Tools()
        if call.chat and not self.tokenizer().call_format.several:
            tools = replace(tools, max_calls=min(tools.max_calls, 1))
        with _renaming(call.names):
            call = replace(call, prompts=self._prompts(call))
            outputs = (
                self._outputs_with_tools(call, tools)
                if call.constrains_calls
                else self._outputs(call, call.format)
            )
        _check_scores(call, outputs)
        if call.constrains_calls and not (tools.required or call.format):
            self._stop_in_free_text(call, outputs)
        return Job(
            call=call.without_inputs(),
            outputs=outputs,
            tokenizer=self.llm.tokenizer,
            tools=replace(tools, shown=None),
            constrained=call.constrains_calls,
        )

    def _stop_in_free_text(self, call: Call, outputs: list[Output]) -> None:
        """Apply stop strings until the first tool call opens.

        A grammar normally turns stop strings off, but stopping in the free text before a call breaks nothing.
        """
        form, params = self.tokenizer().call_format, call.params
        if form.usually_bare:
            return
        marks = self.tokenizer().reasoning_format.marks
        for output in outputs:
            output.scanner = StopScanner(params.stop or (), params.include_stop_str_in_output, marks)
            output.scanner.until = form.opening

    def tokenizer(self) -> Tokenizer:
        if self.llm.tokenizer is None:
            raise ValueError(f"this needs a tokenizer, and none was found for {self.llm.options.target}")
        return self.llm.tokenizer

    def encode_chat(self, chat: Chat, limit: int, truncation: Truncation | None = None) -> ChatPrompt:
        tokenizer = self.tokenizer()
        template = tokenizer.template
        needs_a_format = chat.tools.shown and not chat.tools.required and template.shows_tools
        if needs_a_format and not template.call_format.is_shown_by(template.source):
            signs = " or ".join(dict.fromkeys(form.signs[0] for form in FORMATS))
            problem = f"need a chat template that marks calls with {signs}; --chat-template names another"
            raise checks.bad("tools", problem)
        variables = self._template_kwargs | _reasoning_variables(tokenizer, chat) | chat.template_kwargs
        return tokenizer.encode_chat(
            _without_billing(read_messages(chat.messages, limit)),
            chat.tools.shown,
            variables,
            limit,
            add_special_tokens=chat.add_special_tokens,
            truncation=truncation,
        )

    def _prompts(self, call: Call) -> list[Any]:
        truncation = self._truncation(call)
        if call.chat:
            return [self.encode_chat(call.chat, self.llm.max_model_len, truncation)]
        if truncation is None:
            return call.prompts
        return [self._truncated(prompt, truncation, call.add_special_tokens) for prompt in call.prompts]

    def _truncation(self, call: Call) -> Truncation | None:
        if call.truncate is None:
            return None
        length = self.llm.max_model_len
        keep = length - (call.params.max_tokens or 1) if call.truncate == -1 else call.truncate
        if keep < 1:
            raise checks.bad("max_tokens", f"leaves no room for a prompt in the model's {length} tokens")
        return Truncation(min(keep, length), call.truncation_side)

    def _truncated(self, prompt: Any, truncation: Truncation, add_special_tokens: bool) -> Any:
        if isinstance(prompt, str) and prompt:
            return self.tokenizer().encode_part(prompt, truncation, add_special_tokens)
        return truncation.cut(prompt) if isinstance(prompt, list) else prompt

    def _outputs(self, call: Call, format: Format | None) -> list[Output]:
        if format is None:
            return self.llm.prepare(call.prompts, call.params, call.add_special_tokens, account=call.account)
        with _renaming({f"{FIELD}.json": format.field, FIELD: format.field} if format.field != FIELD else {}):
            params = replace(call.params, structured_outputs=format.outputs)
            return self.llm.prepare(call.prompts, params, call.add_special_tokens, account=call.account)

    def _outputs_with_tools(self, call: Call, tools: Tools) -> list[Output]:
        if tools.required and any(each.parameters and not each.strict for each in tools.callable):
            # Constrain a forced call to its schema if that compiles. A failure is an error only for a
            # `strict` tool.
            with suppress(checks.BadField):
                strict = tuple(
                    replace(each, strict=each.strict or bool(each.parameters)) for each in tools.callable
                )
                return self._outputs(call, self._grammar("tools", replace(tools, callable=strict), None))
        try:
            return self._outputs(call, self._grammar("tools", tools, call.format))
        except checks.BadField as error:
            if error.field == "tools":
                self._find_the_schema_at_fault(call, tools)
            raise

    def _grammar(self, field: str, tools: Tools, format: Format | None) -> Format:
        return Format(field, {"grammar": call_grammar(self.tokenizer(), tools, format)})

    def _find_the_schema_at_fault(self, call: Call, tools: Tools) -> None:
        """Raise the error of the schema that does not compile, so that the message names its field.

        The tools are bisected, since each compilation takes time.
        """
        if call.format and not tools.required:
            self._outputs(call, call.format)
        suspects = tuple(each for each in tools.callable if each.strict)
        while len(suspects) > 1:
            half = suspects[: len(suspects) // 2]
            try:
                self._outputs(call, self._grammar("tools", replace(tools, callable=half), None))
                suspects = suspects[len(half) :]
            except checks.BadField:
                suspects = half
        for each in suspects:
            self._outputs(
                call, self._grammar(f"{each.field}.parameters", replace(tools, callable=suspects), None)
            )


def _without_billing(messages: list[Json]) -> list[Json]:
    kept = []
    for message in messages:
        if message["role"] == "system" and _BILLING.search(message["content"]):
            message["content"] = _BILLING.sub("", message["content"])
            if not message["content"]:
                continue
        kept.append(message)
    return kept or messages


def _reasoning_variables(tokenizer: Tokenizer, chat: Chat) -> Json:
    """Return the chat template variables that control reasoning.

    An effort is a hint, which a template with no such variable ignores. Only `none` is refused if it cannot
    be honoured.
    """
    if chat.effort is None and chat.thinking is None:
        return {}
    template = tokenizer.template
    thinks = chat.effort != "none" if chat.thinking is None else chat.thinking
    variables: Json = dict.fromkeys(template.thinking_switches, thinks)
    if chat.effort and template.reads_effort:
        variables["reasoning_effort"] = chat.effort
    if chat.effort == "none" and not variables and template.reasoning_format.sign in template.source:
        problem = f"cannot be none: the chat template of {tokenizer.name} has no switch for its reasoning"
        raise checks.bad("reasoning_effort", problem)
    return variables


@contextmanager
def _renaming(names: dict[str, str]) -> Iterator[None]:
    """Make errors name the field that the client sent, not the one that it was converted to."""
    try:
        yield
    except checks.BadField as error:
        if error.field not in names:
            raise
        message = str(error)
        if ours := next(
            (name for name in (f"{error.field}.grammar", *names) if message.startswith(name)), None
        ):
            message = names[error.field] + message.removeprefix(ours)
        raise type(error)(names[error.field], message) from None


def _check_scores(call: Call, outputs: list[Output]) -> None:
    if (top := call.params.prompt_logprobs) is not None:
        scores = (top + 1) * sum(len(output.request.prompt) for output in outputs)
        if scores > MAX_PROMPT_SCORES:
            field = "prompt_logprobs" if top == call.prompt_logprobs else "echo"
            raise checks.bad(field, f"asks for {scores} scores; the limit is {MAX_PROMPT_SCORES}")
    if (top := call.params.logprobs) is not None:
        scores = (top + 1) * sum(output.request.max_tokens for output in outputs)
        if scores > MAX_OUTPUT_SCORES:
            raise checks.bad(
                "logprobs",
                f"may come to {scores} scores; the limit is {MAX_OUTPUT_SCORES}. "
                "Lower max_tokens, n or the number of alternatives",
            )
