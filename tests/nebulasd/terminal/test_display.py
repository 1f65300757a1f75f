"""`--explain` and `chat`, over a scripted engine."""

import io
import json
import os
import pty
import select
import subprocess
import sys

import pytest

from nebulasd import Round
from nebulasd.cli import main
from nebulasd.scheduler.messages import Update
from nebulasd.terminal.display import Display
from tests.nebulasd.helpers import PATIENCE_S, ScriptedClient, prompt_text

SOURCES = ["lookup", "grammar", "draft", "draft"]
ROUNDS = [
    Round([], [], [], 0, [*b"\xc3"]),
    Round([*b"\xa9[\n\x1b"], SOURCES, [None] * 4, 2, [*b"\xa9[\x07"]),
]


def test_without_colour_every_token_is_marked_and_text_stays_text(tokenizer):
    assert Display(tokenizer).show("", ROUNDS) == r"[l|é][g|\[][d-|\n\x1b]\x07"


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_our_escapes_and_none_of_the_models(tokenizer, monkeypatch, no_colour):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", no_colour)
    monkeypatch.setenv("TERM", "xterm")
    shown = Display(tokenizer).show("", ROUNDS)
    assert ("\x1b[32;2;9m\\n\\x1b\x1b[0m" in shown) == ("\x1b" in shown) == (not no_colour)
    assert Display(tokenizer).show("a\x1b[2J\r\n", None) == "a\\x1b[2J\\r\n"


@pytest.fixture
def command(tool_model, engines, monkeypatch):
    def run(name, answer, *flags, lines=""):
        monkeypatch.setattr(ScriptedClient, "wait_ready", lambda self: setattr(self, "answer", answer))
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        return main([name, "--target", tool_model, "--draft", "none", *flags])

    return run


def test_a_chat_keeps_its_history_until_it_is_cleared(command, engines, capsys):
    lines = "\ufeffone\r\n\n" + "long" * 200 + "\ntwo\n/clear\nthree\n/exit\nfour\n"
    assert command("chat", "Yes.", "--system", "Be brief.", lines=lines) == 2
    out, err = capsys.readouterr()
    assert out == "Yes.\n" * 3 and err.count("tokens/s") == 3 and "1 of the lines got no answer" in err
    turns = [prompt_text(engines[0].next_request()).split("\n")[1::2] for _ in range(3)]
    assert turns == [["Be brief.", *history, ""] for history in (["one"], ["one", "Yes.", "two"], ["three"])]


def test_ctrl_c_stops_the_answer_and_not_the_chat(command, engines, monkeypatch, capsys):
    show, calls = Display.show, iter([KeyboardInterrupt])

    def interrupted(*arguments):
        if error := next(calls, None):
            raise error
        return show(*arguments)

    monkeypatch.setattr(Display, "show", interrupted)
    assert command("chat", "Yes, surely.", lines="one\ntwo\n") == 0
    first, second = engines[0].next_request(), engines[0].next_request()
    assert engines[0].cancelled == [first.id] and "\nYes\n" in prompt_text(second)
    assert capsys.readouterr().out == "\nYes, surely.\n"


def test_json_has_the_category_and_the_rounds(command, tmp_path, capsys):
    (file := tmp_path / "questions.jsonl").write_text('{"category": "qa", "turns": ["Why?", "How?"]}')
    assert command("generate", "Because", "--prompts", str(file), "--json", "--explain") == 0
    record = json.loads(capsys.readouterr().out)
    assert record["category"] == "qa" and record["stats"]["tokens_per_round"] == pytest.approx(7 / 3)
    assert [token for each in record["rounds"] for token in each["token_ids"]] == record["token_ids"]


def test_commands_are_not_sent_and_a_cut_answer_is_marked(tool_model, engines, monkeypatch, capsys):
    def cut_short(self, requests):
        self.send([Update(request.id, [*b"Ye"], finish="length") for request in requests])

    monkeypatch.setattr(ScriptedClient, "submit", cut_short)
    monkeypatch.setattr(sys, "stdin", io.StringIO("/help\n/hlep\n/usr/bin is what?\n"))
    assert main(["chat", tool_model, "--draft", "none"]) == 0
    out, err = capsys.readouterr()
    assert out == "Ye\n" and "/clear starts again" in err and "/hlep is no command" in err
    assert "(cut short: raise --max-tokens)" in err


def test_pasted_lines_are_one_message():
    ours, theirs = pty.openpty()
    program = "import sys, nebulasd.terminal.chat as chat; print(ascii(next(chat._lines())), file=sys.stderr)"
    with subprocess.Popen([sys.executable, "-c", program], stdin=theirs, stdout=theirs, stderr=-1) as chat:
        try:
            shown = b""
            while b"> " not in shown:  # the prompt may come a character at a time
                assert select.select([ours], [], [], PATIENCE_S)[0], shown
                shown += os.read(ours, 100)
            os.write(ours, b"one\n  two\nthree\n")
            printed = chat.communicate(timeout=PATIENCE_S)[1]
        finally:
            chat.kill()
    assert printed.splitlines(keepends=True)[-1] == b"'one\\n  two\\nthree'\n"
    os.close(ours), os.close(theirs)


def test_a_rejected_branch_stands_where_it_left_the_accepted_text(tokenizer):
    tree = Round([*b"abxyzpq"], ["draft"] * 7, [None] * 7, 2, [*b"abc"], parents=[-1, 0, 0, 2, 2, 0, 1])
    assert Display(tokenizer).show("", [tree]) == "[d|a][d-|xy¦p][d|b][d-|q]c"
