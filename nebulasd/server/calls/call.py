"""`Call`: a parsed generation request, in a form that is the same for every API."""

from dataclasses import dataclass, field, replace
from typing import Any

from nebulasd.params import SamplingParams
from nebulasd.results import Result
from nebulasd.server.calls.body import Json
from nebulasd.server.calls.formats import Format
from nebulasd.server.calls.tools import Tools


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, with the tools and settings for rendering it with the chat template."""

    messages: Any
    tools: Tools
    template_kwargs: Json
    effort: str | None = None
    thinking: bool | None = None  # None leaves it to `effort` or to the template
    add_special_tokens: bool = False  # the template writes the special tokens itself


@dataclass(frozen=True, kw_only=True)
class Call:
    model: str | None
    params: SamplingParams
    stream: bool
    account: int = 0  # the index of the request's API key
    chat: Chat | None = None
    prompts: list[Any] = field(default_factory=list)  # texts or token ids, where there is no chat
    format: Format | None = None
    truncate: int | None = None  # tokens of a prompt to keep, or -1 for as many as fit
    truncation_side: str = "left"
    add_special_tokens: bool = True
    include_usage: bool = False
    include_reasoning: bool = True
    return_token_ids: bool = False
    prompt_logprobs: int | None = None  # in vLLM's form; `params` may ask for more, to serve `echo`
    echo: bool = False
    score_only: bool = False  # max_tokens was 0: one token is made, and dropped
    ignored: tuple[str, ...] = ()  # fields that are not known here
    repeated: Json = field(default_factory=dict)  # the request fields that a Response echoes
    names: dict[str, str] = field(default_factory=dict)  # maps a chat's field names to this API's

    def finish_reason(self, result: Result) -> str:
        """Return the finish reason. With `max_tokens` 0 it is "length", whatever the dropped token was."""
        return "length" if self.score_only else result.finish_reason

    @property
    def choices(self) -> int:
        return (1 if self.chat else len(self.prompts)) * self.params.n

    @property
    def constrains_calls(self) -> bool:
        """Whether decoding needs the tool-call grammar.

        It also does when tools come with an output format, since the format's grammar alone allows no call.
        """
        return bool(self.chat and self.chat.tools.callable and (self.chat.tools.needs_grammar or self.format))

    @property
    def needs_grammar(self) -> bool:
        return bool(self.format) or self.constrains_calls

    def without_inputs(self) -> "Call":
        """Return a copy with only what the reply still needs once the prompts are tokenized."""
        return replace(self, prompts=self.prompts if self.echo else [], chat=None, format=None)
