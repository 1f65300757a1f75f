import io
import json
import sys

import pytest

from nebulasd.prompts import read_prompts

PROMPTS = ["Why is the sky blue?", "Un café, s'il vous plaît; merci"]
CLEAN = {
    "p.txt": "\n".join(PROMPTS) + "\n",
    "p.jsonl": "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS),
    "p.json": json.dumps(PROMPTS, ensure_ascii=False, indent=1) + "\n",
    "p.csv": f'id,prompt\n1,{PROMPTS[0]}\n2,"{PROMPTS[1]}"\n',
}
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "Markdown fence": lambda text: f"```text\n{text}```\n".encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_prompts(str(tmp_path / name), **options)

    return read


def contents(prompts):
    return [prompt.content for prompt in prompts]


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(read, name, saved):
    data = SAVED_AS[saved](CLEAN[name])
    assert contents(read(name, data)) == contents(read("misnamed.txt", data)) == PROMPTS


def test_another_encoding_must_be_named(read):
    data = CLEAN["p.csv"].encode("cp1252")
    with pytest.raises(ValueError, match=r"p\.csv, line 3: .*--encoding"):
        read("p.csv", data)
    assert contents(read("p.csv", data, encoding="cp1252")) == PROMPTS
    with pytest.raises(ValueError, match="klingon"):
        read("p.csv", data, encoding="klingon")


def test_each_kind_of_record_is_read_with_its_id(read):
    def turn(role, content):
        return {"role": role, "content": content}

    shared = [("system", "S"), ("human", "Q1"), ("gpt", "A1"), ("Human", "Q2"), ("gpt", "A2")]
    records = [
        {"Prompt": "one", "ID": 0},
        {"TEXT": "two", "prompt": None},
        {"messages": [{"Role": "user", "Content": "three"}], "custom_id": "c"},
        {"question_id": 81, "turns": ["four", "a follow-up"]},
        {"id": "s", "conversations": [{"from": who, "value": text} for who, text in shared]},
        [5, 6],
        [turn("user", "seven")],
        "eight",
    ]
    for text in ("\n".join(map(json.dumps, records)), json.dumps(records), json.dumps({"prompts": records})):
        assert [(prompt.id, prompt.content) for prompt in read("p.json", text)] == [
            (0, "one"),
            (None, "two"),
            ("c", [turn("user", "three")]),
            (81, "four"),
            ("s", [turn("system", "S"), turn("user", "Q1"), turn("assistant", "A1"), turn("user", "Q2")]),
            (None, [5, 6]),
            (None, [turn("user", "seven")]),
            (None, "eight"),
        ]


@pytest.mark.parametrize(
    "text",
    [
        'id;Prompt\n007;"a, b\r\nc"\n8;NA\n',
        'My prompts, version 2\n\nid,prompt\n007,"a, b\nc"\n,\n8,NA\n',
        'sep=;\n"id";" PROMPT ";\n007;"a, b\nc";\n8;NA;\n',
        'id\tprompt\n007\t"a, b\nc"\n8\tNA',
        ',id,prompt,kind\n0,007,"a, b\nc",code\n1,8,NA,text\n',
    ],
)
def test_csv_as_spreadsheets_save_it(read, text):
    assert [(p.id, p.content) for p in read("p.csv", text)] == [("007", "a, b\nc"), ("8", "NA")]


def test_one_column_of_csv_keeps_its_commas(read):
    assert contents(read("p.csv", 'prompt\na, b\n"c; d"\n')) == ["a, b", "c; d"]


def test_a_fence_is_dropped_around_csv_and_kept_inside_a_cell(read):
    text = 'Here it is:\n```csv\nprompt\n"Fix:\n```\nx\n```\n"\n```\n'
    assert contents(read("p.csv", text)) == ["Fix:\n```\nx\n```"]


def test_a_conversation_in_a_cell_is_json(read):
    turns = [{"role": "user", "content": "Hi"}]
    assert contents(read("p.tsv", f"id\tmessages\n1\t{json.dumps(turns)}\n")) == [turns]
    with pytest.raises(ValueError, match="line 2: messages must be a list in JSON"):
        read("p.tsv", f"id\tmessages\n1\t{turns}\n")


@pytest.mark.parametrize("header", ["question,answer", "prompt,text"])
def test_an_ambiguous_column_lists_the_columns(read, header):
    first, second = header.split(",")
    with pytest.raises(ValueError, match=f"p.csv: .*'{first}', '{second}'.*--column"):
        read("p.csv", f"{header}\na,b\n")
    assert contents(read("p.csv", f"{header}\na,b\n", column=second.upper())) == ["b"]


@pytest.mark.parametrize("name, text", [("p.jsonl", '{"prompt": "a\u2028b"}\n'), ("p.txt", "a\u2028b\n")])
def test_a_line_separator_stays_inside_its_prompt(read, name, text):
    assert contents(read(name, text)) == ["a\u2028b"]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "p.jsonl, line 3: .*damaged"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": null}\n', "line 2: the prompt is empty"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": 1.5}\n', "line 2: .*not 1.5"),
        ("p.jsonl", '{"prompt": "a"}\n{"input": "b"}\n', "line 2: .*'input'.*--column"),
        ("p.jsonl", '{"prompt": "\\ud800"}\n', "line 1: .*surrogate"),
        ("p.json", '[\n"a",\n"b"\n"c"]', "at line 4"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "p.csv, line 3: damaged CSV"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,c, d\n', "p.csv, line 4: .*3 cells under 2 columns"),
        ("p.txt", "\n \n", "holds no prompts"),
        ("p.txt", '{"a": 1} is what?\n', "line 1: .*taken for JSON; --format"),
    ],
    ids=range(11),
)
def test_a_fault_names_the_file_and_line(read, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(name, text)


@pytest.mark.parametrize(
    "line", ["[INST] Hi [/INST]", "Compare audio, text, and video", "Text, or image?", "Shorten this text"]
)
def test_prose_is_not_taken_for_json_or_csv(read, line):
    assert contents(read("p.txt", f"{line}\nmore\n")) == [line, "more"]


@pytest.mark.parametrize(
    "text, column", [*((text, None) for text in CLEAN.values()), (CLEAN["p.csv"].replace("prompt", "q"), "Q")]
)
def test_standard_input_is_read_in_any_format(monkeypatch, text, column):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert contents(read_prompts("-", column=column)) == PROMPTS


def test_a_category_is_carried_as_text(read):
    lines = '{"prompt": "a", "Category": "math"}\n{"prompt": "b"}\n{"prompt": "c", "category": 0}'
    for prompts in read("p.jsonl", lines), read("p.csv", "prompt,Category\na,math\nb,\nc,0"):
        assert [prompt.category for prompt in prompts] == ["math", None, "0"]
