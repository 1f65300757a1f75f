"""Scripts and command lines as they are written for vLLM."""

import argparse
import json
import os
import shlex
import shutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

from nebulasd import LLM, SamplingParams, cli, vllm_names
from nebulasd.bench.cli import MODULES
from nebulasd.model.checkpoint import hub
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import Update
from nebulasd.server import serve
from nebulasd.vllm_names import command_line, engine_keywords
from tests.tiny import make_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def llm(pairs, engines):
    with LLM(model=pairs["qwen3"][0], draft="none", trust_remote_code=True) as llm:
        engines[0].answer = "one two three"
        yield llm


def drafting(**config):
    return {"speculative_config": config}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (dict(model="m", max_num_seqs=8), dict(target="m", max_target_batch=8)),
        (dict(dtype="half", max_model_len="4k"), dict(dtype="float16", max_model_len=4000)),
        (dict(dtype=torch.bfloat16, max_model_len="1.5K"), dict(dtype="bfloat16", max_model_len=1536)),
        (dict(dtype="float", max_model_len=-1), dict(dtype="float32", max_model_len=None)),
        (
            dict(data_parallel_size=2, distributed_executor_backend="mp"),
            dict(target_workers=2, executor="local"),
        ),
        (dict(pipeline_parallel_size=1, enable_lora=False, hf_token=None, speculative_config=None), {}),
        (drafting(model="d", num_speculative_tokens=5), dict(draft="d", depth=5)),
        (drafting(method="eagle3", model="d", draft_tensor_parallel_size=1), dict(draft="d")),
        (dict(spec_model="d", spec_tokens=3), dict(draft="d", depth=3)),
        (drafting(method="suffix", num_speculative_tokens=32), dict(draft="suffix", depth=16)),
        (
            drafting(method="ngram", num_speculative_tokens=5, prompt_lookup_max=4),
            dict(draft="ngram", depth=5, draft_config=dict(shortest=4, longest=4)),
        ),
        (
            drafting(model="ngram", prompt_lookup_min=2, prompt_lookup_max=5),
            dict(draft="ngram", draft_config=dict(shortest=2, longest=5)),
        ),
    ],
)
def test_keywords_are_translated(theirs, ours):
    assert engine_keywords(theirs) == ours


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(enable_lora=True), "enable_lora is supported only as False: merge"),
        (dict(pipeline_parallel_size=2), "pipeline_parallel_size .* tensor_parallel_size"),
        (dict(kv_cache_memory_bytes=1), "kv_cache_memory_bytes is not supported: set device_kv_tokens"),
        (dict(model="m", target="t"), "model sets target, which is given too"),
        (drafting(model="d") | dict(draft="e"), "speculative_config sets draft"),
        (drafting(method="medusa"), "the method 'medusa' is not supported; draft_model, eagle3"),
        (drafting(method="mtp", model="other"), "the method mtp takes no model"),
        (drafting(num_speculative_tokens=2), "needs a model"),
        (drafting(model="d", num_speculative_tokens=17), "num_speculative_tokens must be .* 1 to 16"),
        (drafting(model="d", temperature=1), "'temperature' is not supported"),
        (drafting(model="d", prompt_lookup_max=3), "need the method ngram"),
        (drafting(model="d", method="ngram"), "takes no model"),
        (dict(speculative_config="ngram"), "speculative_config must be an object"),
    ],
)
def test_what_we_lack_is_refused_by_name(keywords, message):
    with pytest.raises(ValueError, match=message):
        LLM(**keywords)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "m --max_model_len 4k --dtype=half -tp 2",
            "m --max-model-len=4000 --dtype=float16 --tensor-parallel-size 2",
        ),
        ("--model a_b --max-num-seqs 8 --max-model-len -1", "--target=a_b --max-target-batch=8"),
        ("--enable-auto-tool-choice m --tool-call-parser hermes --no-enable-lora", "m"),
        ("""--speculative_config '{"model": "d", "num_speculative_tokens": 5}'""", "--draft=d --depth=5"),
        ("-sc.method suffix --speculative-config.num_speculative_tokens=4", "--draft=suffix --depth=4"),
        (
            "--stop-token-ids 1 --dtype auto a_b -- --model --a_b",
            "--stop-token-ids 1 --dtype=auto a_b -- --model --a_b",
        ),
    ],
)
def test_flags_are_translated(theirs, ours):
    assert command_line(["serve", *shlex.split(theirs)]) == ["serve", *ours.split()]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tool-call-parser pythonic", "tool_call_parser is supported only as"),
        ("--hf-token SECRET", "hf_token is not supported: set HF_TOKEN"),
        ("--model m --target t", "model sets target"),
        ("--model --port 0", "--model needs a value"),
        ("--speculative-config {", "--speculative-config is not valid JSON"),
    ],
)
def test_a_flag_that_we_lack_is_refused_without_its_value(line, message, capsys):
    assert cli.main(["serve", *line.split()]) == 2
    error = capsys.readouterr().err
    assert message in error and "SECRET" not in error


def test_an_unknown_flag_gets_the_nearest(capsys):
    with pytest.raises(SystemExit):
        cli.main(["serve", "--max-num-batch-tokens", "64"])
    assert "the nearest flag is --max-num-batched-tokens" in capsys.readouterr().err


def test_no_flag_of_ours_is_taken_for_one_of_vllms():
    theirs = {*vllm_names.ENGINE, *vllm_names.RENAMED, *vllm_names.SPECULATIVE}
    for module in [
        "terminal.generate",
        "terminal.chat",
        "server.serve",
        *(f"bench.{name}" for name in MODULES.values()),
    ]:
        parser = argparse.ArgumentParser()
        import_module(f"nebulasd.{module}").add_arguments(parser)
        flags = {flag[2:].replace("-", "_") for flag in parser._option_string_actions}
        assert not flags & theirs, module


@pytest.mark.parametrize("line", ["m", "--model m", "--target m", "--port 1 m", ""])
def test_vllms_api_key_is_read_however_the_model_is_named(line, monkeypatch):
    monkeypatch.setattr(os, "environ", {"VLLM_API_KEY": "k"})
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    assert serve._service(parser.parse_args(command_line(["serve", *line.split()])[1:])).api_keys == ("k",)


def test_an_offline_script_runs_with_only_its_import_changed(pairs, capsys):
    target, draft = pairs["qwen3"]
    prompts, params = ["Hello, my", "The future"], SamplingParams(temperature=0.8, top_p=0.95, max_tokens=12)
    config = {"model": draft, "method": "draft_model", "num_speculative_tokens": 3}
    runs = []
    for speculative_config in (
        config,
        {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4},
    ):
        with LLM(model=target, speculative_config=speculative_config, seed=7, target_devices="cpu") as llm:
            runs.append(llm.generate(prompts * 2, sampling_params=params, use_tqdm=True))
    assert [output.prompt for output in runs[0]] == prompts * 2
    drafted, looked_up = ([output.outputs[0].token_ids for output in run] for run in runs)
    assert drafted == looked_up and drafted[:2] != drafted[2:]
    assert all(output.stats.drafted for output in runs[0])
    assert "4/4" in capsys.readouterr().err


def test_a_result_says_what_stopped_it(llm, engine):
    def stopped(**params):
        (output,) = llm.generate({"prompt_token_ids": [1, 2]}, SamplingParams(**params))[0].outputs
        return output.text, output.finish_reason, output.stop_reason

    assert stopped() == ("one two three", "stop", None)
    assert stopped(stop=["three", "two"]) == ("one ", "stop", "two")
    engine.answer, engine.submit = (
        None,
        lambda requests: engine.send([Update(requests[0].id, [65, 66], finish="stop")]),
    )
    assert stopped(stop_token_ids=[66]) == ("A", "stop", 66)


def test_chat_takes_vllms_keywords(llm):
    (result,) = llm.chat(messages=HELLO, sampling_params=SamplingParams(), add_generation_prompt=False)
    tokenizer = llm.get_tokenizer()
    assert result.prompt == tokenizer.apply_chat_template(HELLO, tokenize=False)
    with pytest.raises(ValueError, match="lora_request is not supported: merge"):
        llm.generate("a", lora_request=object())
    with pytest.raises(TypeError, match="parms"):
        llm.generate("a", parms=None)


def test_using_the_tokenizer_does_not_change_the_engine(llm):
    llm.get_tokenizer()("a long prompt", truncation=True, max_length=2)
    assert len(llm.encode("a long prompt")) == 13


def test_a_tokenizer_and_a_template_replace_the_targets(pairs, engines, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["Hello"])
    tokenizer.save_pretrained(tmp_path)
    template = "{% for m in messages %}\n{{ m.content }}!\n{% endfor %}"
    (tmp_path / "saved.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    for given in (template, tmp_path / "saved.jinja"):
        with LLM(pairs["qwen3"][0], "none", tokenizer=tmp_path, chat_template=given) as llm:
            assert llm.encode_chat(HELLO) == tokenizer.encode("Hello!\n")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (dict(chat_template="missing.jinja"), "chat_template 'missing.jinja' .* No such file"),
        (dict(chat_template="{% for %}{{ 1 }}"), "is no Jinja template in UTF-8: Expected"),
        (dict(tokenizer=Path(__file__).parent), "has no tokenizer.json"),
    ],
)
def test_a_bad_tokenizer_or_template_is_refused_at_the_start(pairs, engines, option, message):
    with pytest.raises(ValueError, match=message):
        LLM(pairs["qwen3"][0], "none", **option)


def test_overrides_reach_the_workers_as_an_edited_config_does(pairs, tmp_path):
    target, overrides = pairs["llama"][0], {"num_hidden_layers": 1}
    edited = Path(shutil.copytree(target, tmp_path / "edited"), "config.json")
    edited.write_text(json.dumps(json.loads(edited.read_text()) | overrides))
    answers = []
    for options in (dict(model=target, hf_overrides=overrides), dict(model=edited.parent)):
        with LLM(**options, target_devices="cpu") as llm:
            answers += llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8, logprobs=1))
    assert answers[0].token_ids == answers[1].token_ids
    (output,) = answers[0].outputs
    chosen = [top[id].logprob for id, top in zip(output.token_ids, output.logprobs)]
    assert output.cumulative_logprob == pytest.approx(sum(chosen))
    assert chosen == pytest.approx([each.logprob for each in answers[1].logprobs])


def test_quantization_is_a_promise_about_the_checkpoint():
    options = Options(target="Qwen/Qwen3-8B", load_format="dummy", quantization="awq")
    with pytest.raises(ValueError, match="quantization is awq, but Qwen/Qwen3-8B is not quantized"):
        options.target_config()
    quantized = replace(options, hf_overrides={"quantization_config": {"quant_method": "awq"}})
    assert quantized.target_config().quantization.bits == 4


def test_a_revision_names_the_config_and_the_tokenizer(pairs, engines, monkeypatch):
    asked = []
    monkeypatch.setattr(
        hub,
        "snapshot",
        lambda name, revision: asked.append(revision) or hub.Snapshot(name, Path(pairs["llama"][0])),
    )
    LLM("some/model", "none", revision="v2").close()
    assert asked == ["v2", "v2"]
