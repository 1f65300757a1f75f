"""What a request asks for, whichever API it came by."""

from dataclasses import dataclass, field, replace
from typing import Any

from nebulasd.params import SamplingParams
from nebulasd.results import Result
from nebulasd.server.calls.body import Json
from nebulasd.server.calls.formats import Format
from nebulasd.server.calls.tools import Tools


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, and how the template is to show it."""

    messages: Any
    tools: Tools
    template_kwargs: Json
    effort: str | None = None
    thinking: bool | None = None  # None leaves it to `effort` or to the template
    add_special_tokens: bool = False  # the template has its own


@dataclass(frozen=True, kw_only=True)
class Call:
    model: str | None
    params: SamplingParams
    stream: bool
    account: int = 0  # which of the API keys it came with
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
    repeated: Json = field(default_factory=dict)  # the fields that a Response gives back
    names: dict[str, str] = field(default_factory=dict)  # the client's, where they differ from a chat's

    def finish_reason(self, result: Result) -> str:
        """With a `max_tokens` of 0 the limit ended the output, whatever its dropped token was."""
        return "length" if self.score_only else result.finish_reason

    @property
    def choices(self) -> int:
        return (1 if self.chat else len(self.prompts)) * self.params.n

    @property
    def constrains_calls(self) -> bool:
        """Whether the grammar is one of tool calls. A format alone would leave no way to make one."""
        return bool(self.chat and self.chat.tools.callable and (self.chat.tools.needs_grammar or self.format))

    @property
    def needs_grammar(self) -> bool:
        return bool(self.format) or self.constrains_calls

    def without_inputs(self) -> "Call":
        """What the reply still needs once the prompts are token ids."""
        return replace(self, prompts=self.prompts if self.echo else [], chat=None, format=None)
