"""Parsing a chat's reply from tokens into reasoning, content and tool calls."""

import json
import math
from itertools import pairwise

import pytest

from nebulasd import SamplingParams
from nebulasd.output import Output
from nebulasd.scheduler.messages import Request, Update
from nebulasd.server.calls.parsing import CallsInReasoning, ReplyParser, _OpenCall, joined
from nebulasd.text.call_formats import HERMES
from nebulasd.text.pieces import Piece
from nebulasd.text.reasoning_formats import THINK
from tests.nebulasd.conftest import MARKS

WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
CLOCK = '<tool_call>\n{"name": "clock"}\n</tool_call>'
BROKEN = 'So \n<tool_call>{"name": </tool_call> then'
STRAY_QUOTE = '<tool_call>{"name": "a}</tool_call>'
CALLS = [("weather", {"city": "Zürich"}), ("clock", {})]
TYPES = dict(
    city={"type": "string"}, days={"type": "integer"}, note={"anyOf": [{"type": "string"}, {"type": "null"}]}
)
SCHEMAS = {
    "weather": {"properties": TYPES | {"unit": {"$ref": "#/$defs/U"}}, "$defs": {"U": {"enum": ["1"]}}}
}


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def inside(call):
    return call.removeprefix("<tool_call>").removesuffix("</tool_call>")


def note(arguments):
    return f'<tool_call>{{"name": "write_note", "arguments": {arguments}}}</tool_call>'


class PieceTokenizer:
    """A tokenizer with no token for any mark, whose tokens are the given pieces of a text."""

    spelled_marks = MARKS

    reasoning_format, byte_tokens, byte_level = THINK, (), True

    def __init__(self, pieces):
        self.marks, self.special, self._pieces = {}, {}, pieces

    def token_bytes(self, id):
        return self._pieces[id].encode()


def text_of(deltas, kind):
    return "".join(text for each, text in deltas if each == kind)


def parse(tokenizer, ids, thinking=False, max_calls=math.inf, eager=False, read=json.loads, **params):
    output = Output(0, Request(0, [1], 10**6), SamplingParams(**params), tokenizer, thinking)
    parser, deltas = ReplyParser(HERMES, SCHEMAS, max_calls, eager), []
    mover = CallsInReasoning(HERMES, SCHEMAS)
    for update in [*(Update(0, [id]) for id in ids), Update(0, [], finish="length")]:
        if not output.result:
            output.feed(update)
            output.take()
            deltas += parser.feed(mover.feed(output.taken, last := output.result is not None), last)
    calls = [(name, read(text)) for (kind, name), (_, text) in pairwise(joined(deltas)) if kind == "call"]
    assert len(calls) == parser.calls
    return text_of(deltas, "reasoning"), text_of(deltas, "content"), calls


def assert_parsed(marked, text, expected, **how):
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(PieceTokenizer(pieces), range(len(pieces)), **how) == expected
    for tokenizer in marked.values():
        assert parse(tokenizer, tokenizer.encode(text, 10**6), **how) == expected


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
        (f"One\n{CLOCK}\n\ntwo{CLOCK}  three", False, math.inf, ("", "One\ntwo  three", CALLS[1:] * 2)),
        (f"{STRAY_QUOTE}\n{CLOCK}", False, math.inf, ("", STRAY_QUOTE, CALLS[1:])),
        (CLOCK.removesuffix("</tool_call>"), False, math.inf, ("", "", CALLS[1:])),
        (WEATHER.replace("arguments", "parameters"), False, math.inf, ("", "", CALLS[:1])),
        (note("null"), False, math.inf, ("", "", [("write_note", {})])),
        (f"<tool_call>[{inside(WEATHER)},{inside(CLOCK)}]</tool_call>", False, math.inf, ("", "", CALLS)),
        (f"<tool_call>[{inside(CLOCK)},{inside(WEATHER)}]</tool_call>", False, 9, ("", "", CALLS[::-1])),
        (f"<tool_call>[{inside(WEATHER)},{inside(WEATHER)}]</tool_call>", False, 1, ("", "", CALLS[:1])),
        ("No need.<tool_call>[]</tool_call>", False, math.inf, ("", "No need.", [])),
        ('<tool_call>{"arguments": {}, "name": "clock"}</tool_call>', False, 1, ("", "", CALLS[1:])),
        (f"So.\n{xml('weather', city='Zürich')}\n{xml('clock')}", False, 9, ("", "So.", CALLS)),
        (xml("clock")[:-24], False, 9, ("", xml("clock")[:-24], [])),
        (f"<think>x\n{WEATHER}\n{CLOCK}", False, 9, ("x\n", "", CALLS)),
        (f"x{xml('clock')}\n</think>\n", True, 9, ("x", "", CALLS[1:])),
        (f"x{WEATHER}</think>{CLOCK}", True, 9, (f"x{WEATHER}", "", CALLS[1:])),
        (f"Use <tool_call> as in {CLOCK}, so", True, 9, (f"Use <tool_call> as in {CLOCK}, so", "", [])),
        ('x<tool_call>{"name', True, 9, ('x<tool_call>{"name', "", [])),
    ],
    ids=range(31),
)
@pytest.mark.parametrize("eager", [False, True])
def test_the_parts_do_not_depend_on_how_the_text_is_split(marked, text, thinking, max_calls, expected, eager):
    assert_parsed(marked, text, expected, thinking=thinking, max_calls=max_calls, eager=eager)


@pytest.mark.parametrize(
    "written, read",
    [
        (dict(city="007", days=3, unit=1), dict(city="007", days=3, unit="1")),
        (dict(city="null", note="None", other=[True]), dict(city="null", note=None, other="[True]")),
        (dict(note=12, other='{"a": [1]}', more="True"), dict(note="12", other={"a": [1]}, more=True)),
        (dict(city='\n  5" </tool_call> </parameter>!\n'), dict(city='\n  5" </tool_call> </parameter>!\n')),
    ],
    ids=range(4),
)
def test_the_schema_types_the_parameters_of_xml(marked, written, read):
    assert_parsed(marked, xml("weather", **written) + CLOCK, ("", "", [("weather", read), CALLS[1]]))


@pytest.mark.parametrize(
    "text, arguments", [(note('{"a": "}'), '{"a": "}}</tool_call>'), (note("{a: [1]}"), "{a: [1]}")]
)
def test_only_an_eager_parser_keeps_a_broken_call(marked, text, arguments):
    assert_parsed(marked, text, ("", text, []))
    assert_parsed(marked, text, ("", "", [("write_note", arguments)]), eager=True, read=str)


@pytest.mark.parametrize(
    "text", ["close it with </tool_call> please", '"</tool_call>\\', "<tool_call></think> or <|im_start|>"]
)
def test_an_argument_may_hold_any_mark(marked, text):
    arguments = {"text": text}
    expected = "", "", [("write_note", arguments), CALLS[1]]
    for eager in (False, True):
        assert_parsed(marked, note(json.dumps(arguments)) + CLOCK, expected, eager=eager)


@pytest.mark.parametrize(
    "arguments", ["[" * 5000 + "]" * 5000, "[" * 500 + "]" * 500, "[NaN]", "[1e999]", '["\\ud800"]'], ids=len
)
def test_a_call_that_a_client_could_not_send_back_stays_in_content(tokenizer, arguments):
    assert parse(tokenizer, note(arguments).encode()) == ("", note(arguments), [])


@pytest.mark.parametrize("kind", ["added", "special"])
def test_where_a_mark_has_a_token_its_letters_are_a_quotation(marked, kind):
    tokenizer = marked[kind]
    ids = [*b"I write </think> last", *tokenizer.encode("</think>", 100), *CLOCK.encode()]
    assert parse(tokenizer, ids, thinking=True) == ("I write </think> last", CLOCK, [])


def test_other_control_tokens_stay_out_of_a_reply_unless_asked_for(marked):
    text = "<think>a<|im_start|>b</think>c<|im_start|>"
    tokenizer = marked["special"]
    ids = tokenizer.encode(text, 100)
    assert parse(tokenizer, ids) == ("ab", "c", [])
    assert parse(tokenizer, ids, skip_special_tokens=False) == ("a<|im_start|>b", "c<|im_start|>", [])


@pytest.mark.parametrize(
    "text, thinking, stop, expected",
    [
        ("<think>\n\na\n\nb\n\n</think>\n\nYes.\n\nNo.", False, "\n\n", ("a\n\nb", "Yes.", [])),
        ("a\n\nb</think>\n\nYes.\n\nNo.", True, "\n\n", ("a\n\nb", "Yes.", [])),
        ("Yes.\n\nNo.", False, "\n\n", ("", "Yes.", [])),
        ("\n\nYes.", False, "\n\n", ("", "", [])),
        ("<think>a</think>b<c", False, "<", ("a", "b", [])),
        ("<think>a\n</think>b", False, "</think>", ("a", "", [])),
        (f"Look. {CLOCK}", False, "<tool_call>", ("", "Look. ", [])),
        (f"{CLOCK} more", False, "</tool_call>", ("", "", CALLS[1:])),
        (f"{CLOCK}{CLOCK}", False, ">never", ("", "", CALLS[1:] * 2)),
    ],
    ids=range(9),
)
def test_stop_strings_apply_to_the_answer(marked, text, thinking, stop, expected):
    assert_parsed(marked, text, expected, thinking=thinking, stop=stop)


def test_text_is_released_as_soon_as_it_cannot_be_a_mark():
    pieces = ["<think>\nOne </", "b></think>Two <to", "p>"]
    output = Output(0, Request(0, [1], 100), SamplingParams(), PieceTokenizer(pieces), thinking=False)
    parser, released = ReplyParser(HERMES, {}, math.inf), []
    for id in range(3):
        output.feed(Update(0, [id]))
        output.take()
        deltas = parser.feed(output.taken, False)
        released.append((text_of(deltas, "reasoning"), text_of(deltas, "content")))
    assert released == [("One", ""), (" </b>", "Two"), ("", " <top>")]


def test_calls_with_stray_quotes_are_each_read_at_most_twice(monkeypatch):
    read, ends_at = [], _OpenCall.ends_at
    monkeypatch.setattr(_OpenCall, "ends_at", lambda *given: read.append(1) or ends_at(*given))
    pieces = [
        piece
        for body in ['"', *['\\"', '""'] * 200]
        for piece in (Piece("<tool_call>", is_mark=True), Piece(body), Piece("</tool_call>", is_mark=True))
    ]
    deltas = ReplyParser(HERMES, {}, math.inf).feed(pieces, True)
    assert text_of(deltas, "content") == "".join(piece.text for piece in pieces)
    assert len(read) <= 2 * len(pieces)
