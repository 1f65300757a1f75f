import math
import random
import tracemalloc

import numpy as np
import pytest

from nebulasd import RequestStats, SamplingParams
from nebulasd.output import Output
from nebulasd.scheduler.messages import Request, Update
from tests.tiny import EOS


@pytest.fixture
def output(tokenizer):
    def make(**params):
        return Output(0, Request(0, [1, 2, 3], 100), SamplingParams(**params), tokenizer)

    return make


def step(output, data, **fields):
    output.feed(Update(0, list(data), **fields))
    return output.take().text


def scores(tokens):
    ids = np.array([[token, 7, 8] for token in tokens], np.int32)
    return {"logprob_ids": ids, "logprobs": -ids.astype(np.float32)}


@pytest.mark.parametrize("kept", range(1, 6))
def test_a_stop_string_cuts_at_each_position_of_an_accepted_run(output, kept):
    run = b"bcdef"
    out = output(stop=chr(run[kept - 1]), logprobs=1)
    step(out, b"a", cached_tokens=2, **scores(b"a"))
    step(out, run, drafted=6, accepted=4, migrations=1, **scores(run))
    result = out.result
    assert (result.text, result.finish_reason) == ("abcdef"[:kept], "stop")
    assert result.token_ids == [logprob.token_id for logprob in result.logprobs] == list(b"a" + run[:kept])
    drafted, accepted = (kept, kept) if kept <= 4 else (6, 4)
    assert result.stats == RequestStats(
        *(1, drafted, accepted),
        migrations=1,
        cached_tokens=2,
        tokens_per_round=kept,
        drafted_at=[1] * drafted,
        accepted_at=[1] * accepted + [0] * (drafted - accepted),
        drafted_from=dict(draft=drafted),
        accepted_from=dict(draft=accepted),
    )


@pytest.mark.parametrize(
    "stop, expected", [("b", ("a", "stop")), ("c", ("ab", "stop")), ("cd", ("abc", "length"))]
)
def test_the_earlier_of_stop_string_and_length_wins(output, stop, expected):
    out = output(stop=stop)
    assert (step(out, b"abc", finish="length"), out.result.finish_reason) == expected


def test_no_part_of_a_stop_string_is_streamed_and_a_harmless_prefix_is_released(output):
    out = output(stop=["STOP", "never"])
    assert [step(out, data) for data in (b"a ST", b"O", b"RE S", b"T", b"OP b")] == [
        "a ",
        "",
        "STORE ",
        "",
        "",
    ]
    assert out.result.text == "a STORE "


def test_the_stop_string_can_be_kept(output):
    assert step(output(stop="bc", include_stop_str_in_output=True), b"abcd") == "abc"


def test_a_stop_string_waits_for_min_tokens(output):
    assert step(output(stop="x", min_tokens=3), b"axxbxc") == "axxb"


def test_a_stop_token_ends_the_ids_but_not_the_text(output):
    for token in (EOS, ord("!")):
        out = output(skip_special_tokens=False)
        assert step(out, [*b"hi", 257, token], finish="stop") == "hi<|im_start|>"
        assert out.result.token_ids[-1] == token


def test_a_split_character_waits_but_bytes_that_form_none_stream(output):
    out = output()
    assert [step(out, [byte]) for byte in "é😀".encode()] == ["", "é", "", "", "", "😀"]
    assert [step(out, [0x80]) for _ in range(1000)] == ["\ufffd"] * 1000
    assert step(out, [0xF0, 0x9F], finish="length") == "\ufffd"


def test_streamed_text_is_the_whole_text_cut_at_the_first_stop(output):
    rng = random.Random(0)
    for _ in range(2000):
        data = (
            b"".join(rng.choices([b"a", b"b", "é".encode(), b"\xc3", b"\xa9"], k=rng.randint(1, 12))) + b"."
        )
        stops = ["".join(rng.choices("abé", k=rng.randint(1, 4))) for _ in range(2)]
        expected = data.decode(errors="replace")
        for end in range(len(expected) + 1):
            if starts := [expected.index(stop) for stop in stops if stop in expected[:end]]:
                expected = expected[: min(starts)]
                break
        out, streamed = output(stop=stops), ""
        while not out.result:
            size = rng.randint(1, 4)
            streamed += step(out, data[:size], finish=None if data[size:] else "length")
            data = data[size:]
        assert streamed == out.result.text == expected


def test_a_slow_reader_gets_one_chunk(output):
    out = output()
    for byte in b"abc":
        out.feed(Update(0, [byte]))
    chunk = out.take()
    assert (chunk.text, chunk.token_ids, out.take().text) == ("abc", list(b"abc"), "")


def test_prompt_logprobs_may_come_before_and_with_the_first_token(output):
    out = output(logprobs=2, prompt_logprobs=0)
    step(out, [], **scores([2]))
    last = scores([3, 9])
    last["logprobs"][1, 2] = -math.inf
    step(out, [9], finish="length", **last)
    first, *rest = out.result.prompt_logprobs
    assert first is None and [(each.token_id, each.logprob, each.top) for each in rest] == [
        (2, -2, {}),
        (3, -3, {}),
    ]
    assert [(each.token_id, each.top) for each in out.result.logprobs] == [(9, {7: -7, 8: -9999})]
    assert out.result.stats.rounds == 0


def test_a_stop_string_sees_a_control_token_that_the_text_leaves_out(output):
    out = output(stop="<|im_start|>b")
    assert [step(out, data) for data in ([*b"a", 257], b"a", [257, *b"bc"])] == ["a", "a", ""]
    assert (out.result.text, out.result.finish_reason) == ("aa", "stop")


def test_scores_that_are_not_listed_take_a_few_bytes_each(output):
    out = output(logprobs=2)
    out.lists_logprobs = False
    rows = scores([65] * 5000)
    tracemalloc.start()
    step(out, [65] * 5000, finish="length", **rows)
    out.taken = []
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(out.scores) == 5000 and kept < 5000 * 80
