import argparse
import json

import pytest
import torch

from nebulasd.bench import cli
from nebulasd.bench.common.flags import resolve
from nebulasd.bench.engine import hf, structured, throughput, turns
from nebulasd.bench.engine.throughput_goals import JudgedRun, judge
from nebulasd.bench.engine.turns import Measurement
from nebulasd.bench.engine.workloads import make_loads
from nebulasd.bench.sim.scenarios import read_recording
from nebulasd.model.network.loading import load_decoder
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import TARGET
from tests.model.test_hybrids import logits_of
from tests.runtime.support import setup_of
from tests.tiny import EOS, make_pair, reference


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """The baselines take every core, which would outlast the test."""
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.fixture
def models(pairs):
    target, draft = pairs["qwen3"]
    return dict(target=target, draft=draft, target_devices="cpu", draft_devices="cpu")


@pytest.fixture
def bench(models, tmp_path, monkeypatch):
    """What would have a process of its own runs in this one, which has imported transformers already."""
    monkeypatch.setattr(throughput, "isolated", lambda _, function, *args: function(*args))
    monkeypatch.setattr(throughput, "measure_machine", lambda *_: (1e13, 1e15))  # beyond any CPU
    named = [word for name, value in models.items() for word in ("--" + name.replace("_", "-"), value)]

    def run(*flags):
        cli.main(["bench", "throughput", "--quick", "--out", str(tmp_path), *named, *flags])
        return json.loads((tmp_path / "throughput.json").read_text())

    return run


def loads(models, *flags):
    parser = argparse.ArgumentParser()
    throughput.add_arguments(parser)
    setup, _ = resolve(Options(**models))
    return setup, make_loads(parser.parse_args(flags), setup.stages[TARGET], throughput.QUICK)


def test_structured_outputs_agree_are_judged_and_must_fit_their_schemas(bench, models, capsys):
    pytest.importorskip("llguidance")
    result = bench("--structured", "--depth", "4", "--requests", "2", "--concurrency", "1")
    assert [(row["system"], row.get("agreement")) for row in result["rows"]] == [
        ("engine", None),
        ("plain", 1),
    ]
    assert result["rows"][0]["acceptance"] == 1  # the first key is forced
    assert ["JSON under a schema" in goal["what"] for goal in result["settings"]["targets"]] == [True]
    assert "plain: 0 outputs fit their schemas; 2 were cut short" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="does not fit"):
        structured.validate(loads(models)[0].stages[TARGET], {"bad": [Measurement({}, [[*b"{}", EOS]])]})


def test_every_system_gives_the_same_tokens_at_every_concurrency(bench, capsys):
    systems = ["engine", "plain", "generate", "assisted", "generate_batch"]
    sweep = ["--concurrencies", "1,3", "--waves", "2", "--length-spread", "0.5"]
    rows = bench("--systems", ",".join(systems), "--depth", "2", "--kv", "evict", *sweep)["rows"]
    assert [(row["system"], row["requests"]) for row in rows] == [(s, n) for n in (2, 6) for s in systems]
    assert [row.get("agreement") for row in rows] == [None, 1, 1, 1, 1] * 2
    engine, plain = rows[5:7]
    assert engine["acceptance"] > 0 and engine["written_mib"] > 0 and engine["fetched_mib"] > 0
    # Eq. H.2 over the one request in flight, not over both of the run.
    assert rows[1]["service_fraction"] == pytest.approx(rows[1]["busy_share"])
    assert plain["acceptance"] is None and plain["over_floor"] > 1
    assert "plain decoding over its floor" not in capsys.readouterr().out


def test_variants_take_turns_and_the_recording_predicts_their_rounds(bench, tmp_path, monkeypatch, capsys):
    order, run = [], turns.EngineRig.run
    monkeypatch.setattr(
        turns.EngineRig, "run", lambda rig, *args: order.append(rig.client.options.depth) or run(rig, *args)
    )
    records = [dict(prompt=[65 + i] * 5, category=name) for i, name in enumerate(["editing", "qa"])]
    (tmp_path / "p.json").write_text(json.dumps(records))
    flags = f"--prompts {tmp_path / 'p.json'} --requests 3 --concurrency 1 --output-len 40 --systems plain"
    result = bench(*flags.split(), "--variant", "one=--depth 1 --draft-ahead off")
    assert order[2:] == [0, 1, 1, 0, 0, 1]
    assert [(row["category"], row["requests"]) for row in result["settings"]["by_category"]] == [
        ("editing", 2),
        ("qa", 1),
        ("all but editing", 1),
    ]
    assert "speed-up over plain" in capsys.readouterr().out

    first, second = read_recording(str(tmp_path / "rounds.json")).answers
    assert (first.category, first.tokens[:5].tolist(), len(first.agreed)) == ("editing", [65] * 5, 40)
    accepted = []
    for answer in (first, second, first):
        position = 1
        while position < 39:  # the last token needs no proposal
            accepted.append(answer.agreed[position])
            position += 1 + accepted[-1]
    assert 0 < sum(accepted) < len(accepted)
    assert result["rows"][1]["acceptance"] == pytest.approx(sum(accepted) / len(accepted))


def test_only_systems_with_the_same_weights_are_compared(bench):
    result = bench("--quantization", "int4", "--output-len", "24", "--variant", "fine=--quantization int8")
    assert [(row["system"], row.get("agreement")) for row in result["rows"]] == [
        ("engine", None),
        ("plain", 1),
        ("fine", None),
    ]


def test_the_drafting_targets_keep_edits_apart():
    auto = Options(draft="small", lookup="suffix")
    ours = dict(engine=auto, two=Options(draft="small", depth=2), four=Options(draft="small", depth=4))
    ours |= dict(alone=Options(draft="suffix"), plain=Options(draft="none", depth=0))
    rates = {"editing": (60, 20, 30, 25, 10), "qa": (9, 9, 9, 9, 10), "all but editing": (18, 15, 12, 11, 10)}
    by_category = [
        dict(zip(ours, task_rates), category=name, concurrency=1) for name, task_rates in rates.items()
    ]
    rows = [dict(system=system, concurrency=1, decode_tokens_per_s=1) for system in ours]
    judged = judge(rows, JudgedRun(options=auto, on_gpu=False, ours=ours, by_category=by_category))
    assert [(row["measured"], row["target"]) for row in judged] == [
        (1.8, ">= 2"),
        (1.2, ">= 1"),
        (2.5, ">= 4"),
        (0.9, ">= 0.97"),
    ]


def test_synthetic_acceptance_and_random_weights_are_named_in_every_table(bench, capsys):
    flags = ["--synthetic-acceptance", "1", "--load-format", "dummy", "--depth", "3", "--request-rate", "100"]
    result = bench("--systems", "engine", *flags)
    assert result["settings"]["synthetic_acceptance"] == result["rows"][0]["acceptance"] == 1
    titles = [line for line in capsys.readouterr().out.splitlines() if line and not line.startswith("|")]
    assert len(titles) == 3
    assert all("synthetic acceptance 1" in title and "random weights" in title for title in titles)


def test_other_tokens_in_float32_fail_the_run(bench, monkeypatch, tmp_path):
    def ours(options, loads, synthetic):
        outputs = [[1, 2, 3, 4], [1, 2 + (options.topology == "paired"), 3, 4]]
        return [Measurement(dict(overall_tokens_per_s=1.0), outputs)]

    monkeypatch.setattr(turns, "alone", ours)
    with pytest.raises(RuntimeError, match="paired gave other tokens than engine"):
        bench("--systems", "engine,colocated,paired")
    rows = json.loads((tmp_path / "throughput.json").read_text())["rows"]
    assert [row.get("agreement") for row in rows] == [None, 1, 5 / 8]


@pytest.mark.parametrize("arch", ["qwen3", "llama"])
def test_transformers_gets_the_engines_random_weights(pairs, arch):
    setup, _ = resolve(
        Options(target=pairs[arch][0], draft="none", target_devices="cpu", load_format="dummy")
    )
    theirs = hf.load_model(setup.stages[TARGET], "cpu", dummy=True)
    ours = load_decoder(pairs[arch][0], torch.device("cpu"), torch.float32, dummy=True)
    assert torch.equal(theirs.get_input_embeddings().weight, ours.embedding.float())
    x = torch.ones(1, ours.config.mlp)
    torch.testing.assert_close(theirs.model.layers[1].mlp.down_proj(x), ours.layers[1].mlp.down(x))
    assert theirs.num_parameters() == ours.config.parameters


def test_a_prompts_file_goes_through_the_chat_template_and_repeats(models, tmp_path):
    (tmp_path / "p.json").write_text('["hi", [5, 6]]')
    setup, (load,) = loads(models, "--prompts", str(tmp_path / "p.json"), "--requests", "3")
    chat = [257, *b"user\nhi", 258, 10, 257, *b"assistant\n"]
    assert load.prompts == [chat, [5, 6], chat]
    ((outputs, _),) = hf.serve("generate", setup, "cpu", [load])
    assert outputs == [reference(models["target"], prompt, 8) for prompt in load.prompts]


@pytest.fixture
def rows():
    rates = dict(engine=100, plain=50, paired=80, colocated=125, ray=90, generate_batch=40)
    return [
        dict(system=system, concurrency=level, overall_tokens_per_s=rate, rounds_per_s=rate - 50)
        | dict(over_floor=rate / 40, busy_share=rate / 104, kv_wait_share=rate / 1e4, start_s=rate)
        for level in (1, 256)
        for system, rate in rates.items()
    ]


def test_each_target_is_the_ratio_of_the_right_systems(rows):
    judged = [
        (
            row.get("concurrency"),
            row["what"].split()[0],
            round(row["measured"], 2),
            row["target"],
            row["verdict"],
        )
        for row in judge(rows, JudgedRun(options=Options(), on_gpu=True, acceptance=0.8))
    ]
    assert {
        (1, "plain", 1.25, "<= 1.45", "met"),
        (1, "depth", 2, ">= 1.6", "met"),
        (1, "exposed", 0.01, "<= 0.02", "met"),
        (256, "GPU", 0.96, ">= 0.95", "met"),
        (256, "Ray", 0.8, ">= 0.85", "missed"),
        (256, "pooled", 0.8, ">= 0.95", "missed"),
        (256, "depth", 2, ">= 0.97", "met"),
        (256, "engine", 2.5, ">= 2", "met"),
        (None, "start-up", 100, "<= 60", "missed"),
    } <= set(judged)
    assert not {(1, "GPU"), (1, "engine"), (256, "plain")} & {row[:2] for row in judged}


@pytest.mark.parametrize(
    ("changes", "dropped"),
    [
        (dict(devices=2), {"engine"}),
        (dict(paced=True), {"GPU", "Ray", "pooled", "depth", "engine"}),
        (dict(options=Options(draft="none", executor="ray")), {"depth", "Ray"}),
    ],
)
def test_a_comparison_that_is_unfair_or_cannot_fail_is_not_judged(rows, changes, dropped):
    def judged(**changes):
        run = JudgedRun(**dict(options=Options(), on_gpu=True) | changes)
        return {row["what"].split()[0] for row in judge(rows, run)}

    assert judged() - judged(**changes) == dropped


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--systems vllm", "--systems"),
        ("--systems generate --request-rate 1", "--request-rate"),
        ("--systems assisted --synthetic-acceptance 0.5", "--synthetic-acceptance"),
        ("--systems engine,paired --draft-workers 2 --target-workers 1", "draft_workers"),
        ("--synthetic-acceptance nan", "--synthetic-acceptance"),
        ("--concurrencies 1,x", "--concurrencies"),
        ("--concurrencies 2 --requests 4", "--requests"),
        ("--concurrencies 2 --waves 0", "--waves"),
        ("--waves 2", "--waves"),
        ("--peer http://127.0.0.1:1", "NAME=URL"),
        ("--peer plain=http://127.0.0.1:1", "already named"),
        ("--peer a=http://127.0.0.1:1 --request-rate 1", "--request-rate"),
        ("--peer a=http://127.0.0.1:1 --systems generate", "--peer"),
        ("--variant fixed", "NAME=FLAGS"),
        ("--variant plain=--depth=2", "is taken"),
        ("--variant a=--depth=99", "--variant a: depth"),
        ("--variant a=--target=other", "--variant a: unrecognized"),
        ("--variant a=--draft=/missing", "/missing"),
        ("--stop-at-end --systems generate", "--stop-at-end"),
        ("--input-len 510", "--input-len"),
        ("--prompts p.txt --input-len 5", "--input-len"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(bench, monkeypatch, flags, named):
    monkeypatch.delattr(turns, "EngineRig")
    with pytest.raises(ValueError, match=named):
        bench(*flags.split())


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_transformers_gets_the_engines_random_weights_in_recurrent_layers_too(name, tmp_path):
    stage = setup_of((make_pair(tmp_path, name)[0], "none")).stages[TARGET]
    ours = load_decoder(stage.model, torch.device("cpu"), torch.float32, dummy=True)
    text = list(range(20))
    theirs = hf.load_model(stage, "cpu", dummy=True)(torch.tensor([text])).logits[0]
    torch.testing.assert_close(logits_of(ours, text), theirs, atol=1e-4, rtol=1e-4)


def test_trees_are_judged_against_a_variant_that_differs_only_in_taking_chains():
    ours = dict(engine=Options(draft="small"), chain=Options(draft="small", tree_size="chain"))
    ours |= dict(other=Options(draft="other", tree_size="chain"))
    rows = [
        dict(system=system, concurrency=level, decode_tokens_per_s=rate, overall_tokens_per_s=rate + 1)
        for level in (1, 8)
        for system, rate in zip(ours, (5, 4, 1))
    ]
    judged = judge(rows, JudgedRun(options=ours["engine"], on_gpu=False, ours=ours))
    assert [(row["measured"], row["target"]) for row in judged] == [(1.25, ">= 1.03"), (1.2, ">= 0.99")]
