"""Structured output on real engines with tiny models."""

import os
import random
import re
import signal
from dataclasses import replace

import pytest

from nebulasd import Proposals, Ragged, SamplingParams, StructuredOutputsParams
from nebulasd.checks import BadField
from tests.grammars import BREAKS_LATER, PERSON, WISHES, assert_valid, naive, random_schema
from tests.heads import LAYERS, Oracle, make_pard
from tests.runtime.support import GPU, TWO_AND_TWO, disturbed, engine, greedy, prompts, references, tokens
from tests.tiny import EOS, make_pair

PROMPT = list(b"Who?")
LETTERS = dict(regex="[a-z]{2,30}")


def params(constraint, **others):
    return SamplingParams(**dict(temperature=0, max_tokens=64, structured_outputs=constraint) | others)


@pytest.fixture(scope="module")
def pair(pairs):
    return pairs["qwen3"]


@pytest.fixture(scope="module")
def llm(pair):
    """An engine whose requests change workers in every round, and whose KV pools are too small for them."""
    room = dict(device_kv_tokens=256, host_kv_tokens=256, max_target_batch=3)
    with engine(
        pair, **TWO_AND_TWO, **room, kv="evict", transfer="stream", lookup="suffix", draft_ahead="on"
    ) as llm:
        yield llm


def mixed(target):
    """Requests with every kind of grammar or none, greedy and sampled, and the output each must give."""
    settings = [{}, dict(temperature=1.5, seed=3), dict(temperature=2, top_k=3, seed=4)]
    cases = [(constraint, settings[(i + j) % 3]) for i, constraint in enumerate(WISHES) for j in range(2)]
    batch = prompts([*range(3, 3 + len(cases)), 9])
    expected = [
        naive(target, prompt, constraint, 64, **sampling)
        for prompt, (constraint, sampling) in zip(batch, cases)
    ]
    asked = [params(constraint, **sampling) for constraint, sampling in cases]
    return batch, [*asked, greedy(64)], expected + references([target], batch[-1:], 64)


def test_output_is_the_naive_loops_across_migrations_preemptions_and_deaths(llm, pair):
    batch, asked, expected = mixed(pair[0])
    results = llm.generate(batch, asked)
    assert tokens(results) == expected
    assert sum(result.stats.migrations for result in results) and sum(r.stats.accepted for r in results) > 100
    assert tokens(llm.generate(batch, [replace(each, speculate=False) for each in asked])) == expected

    def kill():
        for stage in "draft", "target":
            os.kill(next(w for w in llm.workers() if w.stage == stage).pids[0], signal.SIGKILL)

    assert disturbed(llm, batch, asked, 100, kill) == expected
    assert llm.stats().lost_workers == 2

    long = [params(dict(regex="[a-z]{200}"), max_tokens=201, temperature=1, seed=seed) for seed in range(3)]
    alone = [llm.generate(PROMPT, each)[0].token_ids for each in long]
    before = llm.stats().preemptions
    assert tokens(llm.generate([PROMPT] * 3, long)) == alone and llm.stats().preemptions > before


def test_with_no_drafter_forced_text_is_proposed(pair):
    batch, asked, expected = mixed(pair[0])
    nothing = dict(draft=f"{__name__}:Silent", depth=8)
    with engine(pair, **nothing) as llm:
        assert tokens(llm.generate(batch, asked)) == expected
        (result,) = llm.generate(PROMPT, params(dict(regex="[ab]0123456789")))
        # The first token, then eight forced ones and the bonus token, then one and the end token.
        assert (result.stats.rounds, result.stats.drafted, result.stats.accepted) == (2, 9, 9)


class Silent:
    def propose(self, ids, tokens, depth):
        return Proposals(Ragged.of([[]] * len(ids)))


@pytest.mark.parametrize(
    "name, options",
    [
        pytest.param("model", GPU, marks=pytest.mark.gpu),
        pytest.param("model", dict(depth="auto"), marks=pytest.mark.slow),
        pytest.param("model", dict(depth=16, max_num_batched_tokens=40), marks=pytest.mark.slow),
        pytest.param("model", dict(executor="ray", ray_address="local"), marks=pytest.mark.slow),
        pytest.param("pard", {}, marks=pytest.mark.slow),
        pytest.param("eagle3", {}, marks=pytest.mark.slow),
        ("dflash", {}),
        pytest.param("rubbish", dict(draft_config=dict(high=400), lookup="ngram"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_proposer_gives_the_same_output(name, options, tmp_path):
    target, draft = make_pair(tmp_path, "qwen3", num_hidden_layers=2 if name == "model" else LAYERS)
    if name == "pard":
        draft = make_pard(draft, tmp_path / name)
    elif name == "rubbish":
        draft = "tests.runtime.test_plugins:Rubbish"
    elif name != "model":
        draft = Oracle(name, target).save(tmp_path / name)
    batch, asked, expected = (part[:4] + part[-1:] for part in mixed(target))
    with engine((target, draft), **options) as llm:
        assert tokens(llm.generate(batch, asked)) == expected
        assert llm.stats().accepted > 20 or name == "rubbish" or options.get("depth") == "auto"


def random_parameters(rng):
    """Sampling settings that could end an output early, or push it to an edge."""
    marks = [*b'9-.0",]}e ']
    choices = dict(
        stop=[chr(each) for each in rng.sample(marks, 3)],
        stop_token_ids=rng.sample(marks, 3),
        logit_bias={rng.choice(marks): 6, EOS: 50},
        include_stop_str_in_output=True,
        skip_special_tokens=False,
        min_tokens=rng.randrange(40),
        ignore_eos=True,
        top_k=2,
        repetition_penalty=5,
    )
    return dict(rng.sample(sorted(choices.items()), 4))


@pytest.mark.parametrize("count", [24, pytest.param(600, marks=pytest.mark.slow)])
def test_an_output_that_stops_fits_its_schema_whatever_else_is_asked(llm, count):
    rngs = [random.Random(seed) for seed in range(count)]
    schemas = [random_schema(rng) for rng in rngs]
    asked = [
        params(dict(json=schema), temperature=3, seed=seed, max_tokens=250, **random_parameters(rng))
        for seed, (schema, rng) in enumerate(zip(schemas, rngs))
    ]
    for schema, result in zip(schemas, llm.generate([PROMPT] * count, asked)):
        assert result.finish_reason == "stop"
        assert_valid(result.text, schema)


@pytest.mark.parametrize(
    "schema",
    [
        dict(
            type="array",
            items=dict(type="integer", minimum=0, maximum=2),
            uniqueItems=True,
            minItems=2,
            maxItems=2,
        ),
        dict(
            type="object",
            propertyNames=dict(pattern="^[ab]$"),
            additionalProperties={"const": 1},
            minProperties=2,
        ),
    ],
    ids=["items", "keys"],
)
def test_an_output_that_repeats_what_must_differ_ends_in_an_error(llm, schema):
    results = llm.generate(
        PROMPT, params(dict(json=schema), temperature=99, seed=1, n=12, logit_bias={ord("}"): 100})
    )
    assert {result.finish_reason for result in results} == {"stop", "error"}
    for result in results:
        if result.error:
            assert "repeated" in result.error
        else:
            assert_valid(result.text, schema)


def test_max_tokens_cuts_at_every_position_and_says_length(llm):
    (whole,) = llm.generate(PROMPT, params(dict(json=PERSON)))
    assert whole.finish_reason == "stop"
    counts = [*range(1, 14), len(whole.token_ids) - 1]
    results = llm.generate([PROMPT] * len(counts), [params(dict(json=PERSON), max_tokens=n) for n in counts])
    assert [(r.token_ids, r.finish_reason) for r in results] == [
        (whole.token_ids[:n], "length") for n in counts
    ]


@pytest.mark.parametrize(
    "others, length",
    [({}, 2), (dict(min_tokens=9), 9), (dict(min_tokens=50), 30), (dict(ignore_eos=True), 30)],
    ids=str,
)
def test_the_end_is_put_off_only_as_far_as_the_grammar_goes(llm, others, length):
    (result,) = llm.generate(PROMPT, params(LETTERS, logit_bias={EOS: 100}, **others))
    assert (len(result.text), result.token_ids[-1], result.finish_reason) == (length, EOS, "stop")


def test_a_long_run_of_forced_text_fails_alone_when_it_is_reached(llm):
    (result,) = llm.generate(PROMPT, params(dict(regex="[ab]{3}c{9000}")))
    assert result.finish_reason == "error" and "the limit is 8192" in result.error


def test_bias_and_penalties_choose_only_among_legal_tokens(llm, pair):
    bias = {ord("!"): 100, ord("q"): 1.5, EOS: -100}
    biased, penalized = llm.generate(
        [PROMPT] * 2,
        [
            params(LETTERS, logit_bias=bias),
            params(dict(regex="[a-g]{7}"), logit_bias=dict.fromkeys(b"abcdefg", 100), repetition_penalty=100),
        ],
    )
    assert biased.token_ids == naive(pair[0], PROMPT, LETTERS, 64, bias=bias)
    assert sorted(penalized.text) == list("abcdefg")


def test_logprobs_are_the_models_own_and_each_choice_has_its_matcher(llm):
    results = llm.generate(PROMPT, params(dict(json=PERSON), n=3, temperature=1, seed=1, logprobs=1))
    assert len({result.text for result in results}) == 3
    for result in results:
        assert_valid(result.text, PERSON)
    (free,) = llm.generate([PROMPT + results[0].token_ids], SamplingParams(max_tokens=1, prompt_logprobs=1))
    assert [each.logprob for each in results[0].logprobs] == pytest.approx(
        [each.logprob for each in free.prompt_logprobs[len(PROMPT) :]], abs=1e-3
    )


def test_a_grammar_that_breaks_later_fails_alone(llm):
    asked = [params(dict(grammar=BREAKS_LATER), logit_bias={ord(letter): 100}) for letter in "bc"]
    broken, sound = llm.generate([PROMPT] * 2, asked)
    assert broken.finish_reason == "error" and re.search("grammar failed.*no choice", broken.error)
    assert re.fullmatch(r"ac\d{20}", sound.text)


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)}}
REFUSED = [
    (dict(json={"type": "text"}), "text"),
    (dict(json={"not": {}}), 'Unimplemented keys: ."not".$'),
    (dict(json={"allOf": [{"const": 2**53 + 1}]}), "beyond 2.53"),
    (dict(json={"type": "array", "items": {"const": 2**60}, "minItems": "1"}), "wrong type"),
    (dict(regex="a{20000}"), "no choice for 20000 bytes in a row; the limit is 8192"),
    (dict(choice=["word " * 4000]), "the limit is 8192"),
    (dict(grammar="root ::= other"), "'other' is not defined"),
    (dict(json={"$ref": "other.json"}), "'other.json' is outside the schema"),
    (dict(json={"$ref": "#"}), "no token can follow"),
    (dict(json=CHAIN), "too deep"),  # it overflows the stack
    (dict(regex="(a"), "regex"),
    (dict(regex="(?=a)b"), "look-around"),
    (dict(grammar="start: missing"), "missing"),
    (dict(grammar="no grammar at all"), "GBNF"),
    (dict(grammar='start: "a first word" x "!"\nx[max_tokens=3]: /[a-z]+/'), "max_tokens"),
    (
        dict(grammar="start: x\nx: " + " | ".join(f"/((a{{999}}){{999}}){{{i + 1}}}/" for i in range(99))),
        "complex|too many",
    ),
]


@pytest.mark.parametrize("constraint, cause", REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_grammar_is_refused_with_its_cause(llm, constraint, cause):
    with pytest.raises(BadField, match=cause) as refusal:
        llm.prepare(PROMPT, params(constraint))
    assert refusal.value.field == "structured_outputs"


@pytest.mark.parametrize(
    "constraint, cause",
    [
        ({}, "exactly one"),
        (dict(json_object=False), "exactly one"),
        (dict(regex="a", choice=["a"]), "regex and choice"),
        (dict(schema={}), "no field 'schema'"),
        ("{}", "must be an object"),
        (dict(json="{"), "not valid JSON"),
        (dict(json=[]), "must be an object"),
        (dict(json={"const": float("nan")}), "not JSON"),
        (dict(json={"const": "\ud800"}), "surrogate"),
        (dict(json={"title": "x" * 2**18}), "the limit is 262144"),
        (dict(regex="x" * (2**18 + 1)), "the limit is 262144"),
        (dict(choice=[]), "is empty"),
        (dict(choice="yes"), "must be a list"),
        (dict(choice=[1]), "must be a string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_constraint_is_refused_at_once(constraint, cause):
    with pytest.raises(BadField, match=cause) as refusal:
        params(constraint)
    assert refusal.value.field == "structured_outputs"


def test_choices_and_regexes_are_taken_as_they_are_spelled(llm):
    odd = ['"', "\\", "a/b\n", "\x7f\x00", "\U0001f600", "<|im_end|>", " | x", ""]
    results = llm.generate([PROMPT] * len(odd), [params(StructuredOutputsParams(choice=[c])) for c in odd])
    assert [result.text for result in results] == odd
    assert llm.generate(PROMPT, params(dict(regex="a/b\n\\.")))[0].text == "a/b\n."
    assert llm.generate(PROMPT, params(dict(regex=r"\d{9}\w{9}"), logit_bias={219: 100}))[0].text.isascii()


def test_the_checking_process_is_replaced_if_it_dies(llm):
    llm.prepare(PROMPT, params(dict(regex="first")))
    llm._grammars._process.kill()
    llm._grammars._process.wait()
    assert llm.generate(PROMPT, params(dict(regex="second")))[0].text == "second"


def test_a_stop_id_ends_the_output_wherever_the_grammar_may_end(llm):
    control, letter = 257, ord("q")
    favour = {control: 100, EOS: -100}
    for regex, length in ("[a-z]+", 1), ("[a-z]{7,}", 7):
        [result] = llm.generate(
            PROMPT, params(dict(regex=regex), stop_token_ids=[control], logit_bias=favour)
        )
        assert (result.finish_reason, result.stop_reason) == ("stop", control)
        assert re.fullmatch(regex, result.text) and len(result.text) == length
    early = params(dict(regex="[a-z]{4,}"), stop_token_ids=[letter], logit_bias={letter: 100})
    assert llm.generate(PROMPT, early)[0].text == "qqqq"  # until then, it is only a letter
