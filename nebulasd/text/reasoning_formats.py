"""The reasoning delimiters of each model family, and how to recognise them from a chat template."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    sign: str  # a template that uses this format contains this text
    openings: tuple[str, ...]  # the usual mark first, then variants that the model also writes
    closings: tuple[str, ...]
    answer_tags: tuple[str, ...] = ()  # around the answer that follows the reasoning

    @property
    def marks(self) -> tuple[str, ...]:
        return (*self.openings, *self.closings, *self.answer_tags)

    def is_open_after(self, turn: str) -> bool:
        return max(map(turn.rfind, self.openings)) > max(map(turn.rfind, self.closings))


THINK = ReasoningFormat(sign="</think>", openings=("<think>",), closings=("</think>",))
MAGISTRAL = ReasoningFormat(sign="[/THINK]", openings=("[THINK]",), closings=("[/THINK]",))
GRANITE_3_2 = ReasoningFormat(
    sign="Here is my thought process:",
    openings=("Here is my thought process:", "Here's my thought process:"),
    closings=("Here is my response:", "Here's my response:"),
)
GRANITE_3_3 = ReasoningFormat(
    sign="</response>",
    openings=THINK.openings,
    closings=THINK.closings,
    answer_tags=("<response>", "</response>"),
)


def reasoning_format(template: str) -> ReasoningFormat:
    return next((each for each in (MAGISTRAL, GRANITE_3_2, GRANITE_3_3) if each.sign in template), THINK)
