"""How a constraint and a prompt become a grammar, over a scripted engine."""

import shutil

import pytest

from nebulasd import LLM, SamplingParams
from nebulasd.checks import BadField
from nebulasd.cli import main
from nebulasd.model.step.grammar import Matcher
from nebulasd.structured import grammars
from nebulasd.structured.params import json_rule, mark_rule
from tests.nebulasd.helpers import ScriptedClient
from tests.tiny import EOS

pytest.importorskip("llguidance")

CHAT = [{"role": "user", "content": "</think>"}]
YES = SamplingParams(structured_outputs=dict(choice=["yes"]))


def matches(llm, prompt, text, params=YES):
    matcher = Matcher(llm.prepare(prompt, params)[0].request.grammar)
    matcher.follow(0, llm.tokenizer.encode(text, 512))
    return matcher.ready and matcher.parser.is_accepting()


@pytest.mark.parametrize("kind", ["letters", "added", "special"])
def test_the_grammar_starts_after_the_thinking(kind, tool_model, marked, engines):
    replies = ["yes", '<think>\n{"a"\n</think>\n\nyes', "so no</think>\n\nyes", "<think>no", "a</think>no"]
    tokenizer = None if kind == "letters" else marked[kind].name
    with LLM(tool_model, "none", tokenizer=tokenizer, hf_overrides=dict(vocab_size=300)) as llm:

        def legal(prompt):
            return [matches(llm, prompt, reply) for reply in replies]

        def chat(**switch):
            return llm.encode_chat(CHAT, chat_template_kwargs=switch)

        assert legal(chat()) == [True, True, False, False, False]
        assert legal(chat(enable_thinking=True))[::2] == [False, True, False]
        assert legal(chat(enable_thinking=False)) == legal("raw") == [True, False, False, False, False]

        mark = mark_rule(llm.tokenizer, "<tool_call>")
        call = f"start: {mark} body\nbody: {json_rule('it', {'const': [1, 2]})}"
        calling = SamplingParams(structured_outputs=dict(grammar=call))
        assert matches(llm, chat(), "<think></think><tool_call>[1, 2]", calling)
        quoting = SamplingParams(structured_outputs=dict(regex=r"<\|im_end\|>\d"))
        matcher = Matcher(llm.prepare(chat(enable_thinking=True), quoting)[0].request.grammar)
        matcher.follow(0, llm.tokenizer.encode("</think>\n\n", 512))
        assert matcher.ready and EOS not in matcher.forced(16)
        vocabulary = Matcher(llm.prepare("raw", YES)[0].request.grammar).vocabulary
        assert (vocabulary.size, vocabulary.ends) == (300, [256, EOS])


def test_what_is_missing_is_named_and_other_requests_run(pairs, engines, monkeypatch, tmp_path):
    folder = shutil.copytree(pairs["qwen3"][0], tmp_path / "target")
    with LLM(folder, "none") as llm:
        with monkeypatch.context() as patch:
            patch.setattr(grammars, "find_spec", lambda name: None)
            with pytest.raises(BadField, match="`structured` extra"):
                llm.prepare("a", YES)
            assert llm.prepare("a", None)
        (folder / "tokenizer.json").unlink()
        with pytest.raises(BadField, match=r"needs a tokenizer\.json"):
            llm.prepare("a", YES)


def test_a_model_that_does_not_reason_answers_at_once_and_closing_ends_the_checker(pairs, engines):
    with LLM(pairs["qwen3"][0], "none") as llm:
        assert matches(llm, llm.encode_chat(CHAT), "yes")
        assert not matches(llm, llm.encode_chat(CHAT), "<think></think>yes")
    assert llm._grammars._process.returncode is not None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_takes_a_schema_as_editors_save_it(encoding, pairs, engines, tmp_path, monkeypatch):
    file = tmp_path / "schema.json"
    file.write_text('{\r\n\t"const": "é"\r\n}\r\n', encoding)
    monkeypatch.setattr(grammars.GrammarCompiler, "compile", lambda self, wanted, *_: repr(wanted.json))
    monkeypatch.setattr(
        ScriptedClient, "answer", property(lambda self: "x", lambda self, _: None), raising=False
    )
    models = ["--target", pairs["qwen3"][0], "--draft", "none"]
    assert main(["generate", "Hi", *models, "--json-schema", str(file)]) == 0
    assert engines[0].next_request().grammar == "{'const': 'é'}"


@pytest.mark.parametrize(
    "data, cause",
    [(b'{"type": }', "line 1 column 10"), (b'{"const": "\xe9"}', "save it as UTF-8"), (b"null", "an object")],
)
def test_a_bad_schema_file_is_named_before_any_model_loads(data, cause, engines, tmp_path, capsys):
    (tmp_path / "schema.json").write_bytes(data)
    assert main(["generate", "Hi", "--json-schema", str(tmp_path / "schema.json")]) == 2 and not engines
    error = capsys.readouterr().err
    assert "schema.json" in error and cause in error
