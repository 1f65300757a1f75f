import json
import math

import pytest

from nebulasd.server.parsing import ReplyParser

WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
CLOCK = '<tool_call>\n{"name": "clock"}\n</tool_call>'
BROKEN = 'So \n<tool_call>{"name": </tool_call> then'
CALLS = [("weather", {"city": "Zürich"}), ("clock", {})]


def parse(pieces, thinking, max_calls):
    parser = ReplyParser(thinking, max_calls)
    parts = [parser.feed(piece, last=False) for piece in pieces] + [parser.feed("", last=True)]
    calls = [call for part in parts for call in part.calls]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls],
    )


@pytest.mark.parametrize(
    "text, thinking, max_calls, expected",
    [
        (" plain <b>text</b>\n", False, math.inf, ("", " plain <b>text</b>\n", [])),
        ("<think>\na < b\n\nso\n</think>\n\nYes.", False, 0, ("a < b\n\nso", "Yes.", [])),
        ("<think>\n\n</think>\n\nYes.", False, 0, ("", "Yes.", [])),
        ("hmm\n</think>\n\nYes.", True, 0, ("hmm", "Yes.", [])),
        ("<think>\ncut short </thi", False, 0, ("cut short </thi", "", [])),
        ("<thin", False, 0, ("", "<thin", [])),
        ("Write <think> first.", False, 0, ("", "Write <think> first.", [])),
        (f"<think>x</think>\nLook.\n{WEATHER}\n{CLOCK}\n", False, math.inf, ("x", "Look.", CALLS)),
        (f"{WEATHER}\n{CLOCK}", False, 1, ("", "", CALLS[:1])),
        (f"<think>{CLOCK}</think>No.", False, math.inf, (CLOCK, "No.", [])),
        (CLOCK, False, 0, ("", CLOCK, [])),
        (BROKEN, False, math.inf, ("", BROKEN, [])),
        ("<tool_call>[1]</tool_call>", False, math.inf, ("", "<tool_call>[1]</tool_call>", [])),
        (WEATHER[:30], False, math.inf, ("", WEATHER[:30], [])),
    ],
    ids=range(14),
)
def test_the_parts_do_not_depend_on_how_the_text_is_split(text, thinking, max_calls, expected):
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(pieces, thinking, max_calls) == expected


def test_text_is_released_as_soon_as_it_cannot_be_a_mark():
    parser = ReplyParser(False, math.inf)
    assert parser.feed("<think>\nOne </", last=False).reasoning == "One"
    assert parser.feed("b></think>Two <to", last=False).content == "Two"
    assert parser.feed("p>", last=False).content == " <top>"
