import csv
import gzip
import io
import json
import re
import sys

import pytest

from nebulasd.prompts import records as prompt_records
from nebulasd.prompts.reading import read_prompts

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


def turn(role, content):
    return {"role": role, "content": content}


def contents(prompts):
    return [prompt.content for prompt in prompts]


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(read, name, saved):
    data = SAVED_AS[saved](CLEAN[name])
    assert contents(read(name, data)) == contents(read("unnamed", data)) == PROMPTS


def test_another_encoding_must_be_named(read):
    data = CLEAN["p.csv"].encode("cp1252")
    with pytest.raises(ValueError, match=r"p\.csv, line 3: .*--encoding"):
        read("p.csv", data)
    assert contents(read("p.csv", data, encoding="cp1252")) == PROMPTS
    with pytest.raises(ValueError, match="klingon"):
        read("p.csv", data, encoding="klingon")


def test_each_kind_of_record_is_read_with_its_id(read):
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
    assert contents(read("p.csv", text)) == ["Fix:\n```\nx\n```\n"]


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
        ("p", '{"a": 1} is what?\n', "line 1: .*taken for JSON; --format"),
        ("p.json", '[\n "a",\n {\n  "prompt": ""\n }\n]', "line 3, item 2: the prompt is empty"),
        ("p.json", '{"n": [1],\n"prompts": [\n"a",\n" "]}', "line 4, item 2: the prompt is empty"),
        ("p.jsonl", '"a"\n[{"role": "user", "content": ""}]', "line 2: the prompt is empty"),
        ("p.jsonl", '"a"\n{"prompt": "b", "id": ' + "9" * 5000 + "}", "line 2: .*number of 5000 digits"),
        ("p.json", '["a",\n[' + "9" * 5000 + "]]", "line 2, item 2: .*number of 5000 digits"),
        ("p.jsonl", '"a"\n{"prompt": "b", "id": NaN}', "line 2: the id is nan"),
        ("p.jsonl", '{"prompt": "b", "id": [1e999]}', r"line 1: the id is \[inf\]"),
        ("p.jsonl", '{"prompt": "b", "id": ' + "[" * 500 + "]" * 500 + "}", "line 1: .*nested too deeply"),
        ("p.jsonl", '{"prompt": [{"type": "image_url"}]}', "line 1: .*'image_url'; only text"),
        ("p.jsonl", '{"prompt": [1], "system": "S"}', "line 1: system.*token ids"),
        ("p.jsonl", '{"instruction": "Shorten", "text": "b"}', "line 1: .*more than one.*--column"),
        ("p.jsonl", '{"prompt": "a", "history": "edited twice"}', "line 1: history must hold"),
        ("p.jsonl", '{"prompt": "a", "history": ["b", "c", "d"]}', "line 1: history must hold"),
        ("p.jsonl", '{"prompt": "a", "history": [{"user": "b"}]}', "line 1: history must hold"),
        ("p.jsonl", '{"prompt": "a", "tools": ["hammer"]}', "line 1: tools must be"),
        ("p.jsonl", '{"prompt": "a", "image": "cat.png"}', "line 1: image is not supported"),
        ("p.jsonl", '{"prompt": "a", "instruction": "Translate"}', "line 1: prompt lacks .* instruction"),
        ("p.jsonl", '{"prompt": [1], "context": "b"}', "line 1: context can go only"),
        ("p.json", '{"question": "a", "passages": [{"text": "b"}]}', "'question', 'passages'.*--column"),
        ("p.csv", "question,kind\nWhy?,text\nHow?,code\n", "'question', 'kind'.*--column"),
        ("p.tsv", "n\tquestion\n1\tCompare audio, text, and video.\n", "'n', 'question'.*--column"),
        ("p.jsonl.gz", gzip.compress(b'"a"'), r"p\.jsonl\.gz is compressed"),
        ("p.parquet", b"PAR1", r"p\.parquet is a Parquet .* export it"),
        ("p.jsonl", gzip.compress(b'"a"'), r"p\.jsonl is binary"),
    ],
    ids=range(35),
)
def test_a_fault_names_the_file_and_line(read, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(name, text)


@pytest.mark.parametrize(
    "line", ["[INST] Hi [/INST]", "Compare audio, text, and video", "Text, or image?", "Shorten this text"]
)
def test_prose_is_not_taken_for_json_or_csv(read, line):
    assert contents(read("p", f"{line}\nmore\n")) == [line, "more"]


@pytest.mark.parametrize("line", ["Prompt", "[1, 2, 3] sorted is", '{"a": 1} is what?', "id,text"])
def test_every_line_of_a_txt_file_is_a_prompt(read, line, caplog):
    assert contents(read("p.TXT", f"{line}\nmore\n")) == [line, "more"]
    assert "give --format" in caplog.text


def test_a_flag_overrides_the_extension(read):
    for options in dict(format="csv"), dict(column="prompt"):
        assert contents(read("p.txt", CLEAN["p.csv"], **options)) == PROMPTS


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


FRENCH = [turn("system", "Answer in French."), turn("user", "Hi")]
PARTS = [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}]


@pytest.mark.parametrize(
    "record, content",
    [
        ({"system": "Answer in French.", "prompt": "Hi"}, FRENCH),
        ({"System Prompt": "Answer in French.", "messages": FRENCH[1:]}, FRENCH),
        ({"system": "Answer in French.", "messages": FRENCH}, FRENCH),
        ({"system": "", "prompt": "Hi", "history": [], "tools": []}, "Hi"),
        *(
            (
                {"prompt": "c", "history": history},
                [turn("user", "a"), turn("assistant", "b"), turn("user", "c")],
            )
            for history in (
                [["a", "b"]],
                ["a", "b"],
                [{"user": "a", "bot": "b"}],
                {"Question": "a", "Answer": "b"},
            )
        ),
        ({"prompt": "Who?", "context": "Story", "input": "o"}, "Who?\n\no\n\nStory"),
        ({"prompt": "Read: " + "word " * 9, "context": "word " * 9}, "Read: " + "word " * 9),
        ({"instruction": "Add", "input": "1 2", "output": "3", "text": "Add 1 2: 3"}, "Add\n\n1 2"),
        ({"instruction": "Add", "input": "1 2", "output": "3", "prompt": "Add 1 2: 3"}, "Add\n\n1 2"),
        ({"instruction": "Add", "input": "1 2", "output": "3", "prompt": "Add 1 2:"}, "Add 1 2:"),
        ({"instruction": "Count", "input": "", "output": "1", "text": "Count: 1"}, "Count"),
        ({"instruction": "Who?", "context": "Story", "response": "Nobody"}, "Who?\n\nStory"),
        ({"turns": [{"content": "a"}, {"content": "b"}]}, "a"),
    ],
    ids=range(16),
)
def test_no_part_of_a_prompt_is_dropped_and_no_answer_is_kept(read, record, content):
    table = io.StringIO()
    cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values()]
    csv.writer(table, quoting=csv.QUOTE_ALL).writerows([record, cells])
    assert (
        contents(read("p.jsonl", json.dumps(record)))
        == contents(read("p.csv", table.getvalue()))
        == [content]
    )


@pytest.mark.parametrize(
    "text", [PARTS, {"text": "a\nb"}, {"type": "text", "text": "a\nb"}, {"parts": ["a", "b"]}]
)
def test_text_may_come_as_parts_or_in_an_object(read, text):
    records = [{"prompt": text}, {"messages": [turn("user", text)]}, {"prompt": turn("user", text)}]
    assert contents(read("p.json", json.dumps(records))) == ["a\nb", *[[turn("user", "a\nb")]] * 2]


def test_openais_batch_lines_are_read_with_their_tools(read):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    chat = {"custom_id": "a", "method": "POST", "body": {"model": "m", "messages": FRENCH, "tools": tools}}
    completion = {"custom_id": "b", "body": {"prompt": "Once"}}
    prompts = read("p.jsonl", json.dumps(chat)) + read("p.jsonl", json.dumps(completion))
    assert [(p.id, p.content, p.tools, p.raw) for p in prompts] == [
        ("a", FRENCH, tools, False),
        ("b", "Once", None, True),
    ]


def test_white_space_is_kept_inside_quotes_and_dropped_outside(read):
    text = 'id,prompt\n1,"    return x"\n2, "say ""a"" \n"\n3,  padded  \n'
    assert contents(read("p.csv", text)) == ["    return x", 'say "a" \n', "padded"]


def test_empty_columns_cost_nothing_for_each_row(read, monkeypatch):
    keys, plain_key = [], prompt_records.plain_key
    monkeypatch.setattr(prompt_records, "plain_key", lambda name: keys.append(name) or plain_key(name))
    header = "prompt," + ",".join(f"c{place}" for place in range(2000)) + "," * 2000
    assert contents(read("p.csv", header + "\na" * 500)) == ["a"] * 500
    assert len(keys) < 50_000


@pytest.mark.parametrize(
    "name, text, lines",
    [
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": ""}\n{"prompt": \n{"prompt": "b"}\n', [2, 3]),
        ("p.jsonl", '{"prompt": "x"} oops\n"a"\n"b"', [1]),
        ("p.json", '[\n "a",\n null,\n "b"\n]', [3]),
        ("p.csv", "id,prompt\n1,a\n2,\n3,x,y\n4,b\n", [3, 4]),
    ],
)
def test_skipping_leaves_out_only_the_bad_records(read, name, text, lines):
    faults = []
    assert contents(read(name, text, skip=faults.append)) == ["a", "b"]
    assert [int(re.search(r", line (\d+)", str(fault))[1]) for fault in faults] == lines


@pytest.mark.parametrize(
    "name, text",
    [("p.json", '[\n {\n  "prompt": "a",\n  "tags": [\n   "b"\n'), ("p.csv", 'prompt\na\n"b\nc\n')],
)
def test_damage_that_hides_where_records_end_is_not_skipped(read, name, text):
    with pytest.raises(ValueError, match="damaged"):
        read(name, text, skip=print)


def test_a_cell_that_pandas_left_empty_is_absent(read):
    (prompt,) = read("p.jsonl", '{"instruction": "Count", "input": NaN, "system": NaN, "category": NaN}')
    assert (prompt.content, prompt.category) == ("Count", None)


@pytest.mark.parametrize(
    "text",
    [
        "id\tprompt\n1\ta\n2\t{}\n",
        "prompt\na\n{}\n",
        "id;prompt\n1;a\n2;{}\n",
        "Audio, text, video\nid\tprompt\n1\ta\n2\t{}\n",
        "Prompt\n\nn|prompt\n1|a\n2|{}\n",
    ],
)
@pytest.mark.parametrize("row", ["Compare audio, text, and video.", "Define input,text,output"])
def test_a_row_that_names_a_column_is_no_header(read, text, row):
    assert contents(read("p.tsv", text.format(row))) == ["a", row]


def test_fields_beside_a_list_of_prompts_go_to_each(read):
    tool = {"type": "function", "function": {"name": "clock"}}
    records = ["Hi", {"prompt": "Hi"}, {"prompt": "Hi", "System": "Be brief."}]
    prompts = read("p.json", json.dumps({"system": "Answer in French.", "tools": tool, "prompts": records}))
    assert contents(prompts) == [FRENCH, FRENCH, [turn("system", "Be brief."), FRENCH[1]]]
    assert [prompt.tools for prompt in prompts] == [[tool]] * 3


def test_one_record_keeps_its_passages_as_context(read):
    record = json.dumps({"question": "Who?", "passages": [{"text": "a"}, {"text": "b"}]})
    assert contents(read("p.json", record, column="question")) == ["Who?\n\na\nb"]
