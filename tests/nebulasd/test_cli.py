import io
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from nebulasd.cli import main
from nebulasd.scheduler.messages import Update
from nebulasd.text.tokenizer import Tokenizer
from tests.nebulasd.helpers import CPU_FLAGS, PATIENCE_S, ScriptedClient, events, fetch, send
from tests.runtime.support import alive, wait_until
from tests.tiny import reference


@pytest.fixture
def generate(tool_model, engines):
    return lambda *arguments: main(["generate", "--target", tool_model, "--draft", "none", *arguments])


@pytest.mark.parametrize("arguments", [["--help"], ["generate", "--help"], ["serve", "--help"]])
def test_help_imports_neither_torch_nor_transformers(arguments):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nebulasd", *arguments], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert run.returncode == 0 and run.stdout.startswith("usage: nebulasd")
    assert "argparse" in imported and not imported & {"torch", "transformers"}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--prompts", "damaged.jsonl"], "damaged.jsonl, line 2"),
        (["--prompts", "missing.txt"], "cannot read missing.txt"),
        (["Hi", "--temperature", "-1"], "temperature"),
        (["Hi", "--depth", "17"], "depth"),
        ([""], "prompt 1 is empty"),
        (["Hi", "--chat-template-kwargs", "false"], "--chat-template-kwargs"),
    ],
)
def test_bad_input_exits_with_2_before_any_model_loads(
    generate, engines, capsys, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "damaged.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    assert generate(*arguments) == 2 and not engines
    assert message in capsys.readouterr().err


def test_a_flag_is_not_guessed_from_its_beginning(generate, capsys):
    with pytest.raises(SystemExit, match="2"):
        generate("--prompt", "Hi")
    assert "unrecognized arguments: --prompt" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--apikey", "hunter2"], ["--apikey=hunter2"]])
def test_the_value_of_a_misspelled_flag_is_not_printed(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *flags])
    assert capsys.readouterr().err.endswith("arguments: --apikey; the nearest flag is --api-key\n")


def test_a_port_in_use_is_reported_before_any_model_loads(engines, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 2 and not engines
    assert "--port" in capsys.readouterr().err


def test_a_prompt_that_is_too_long_is_named(generate, capsys):
    assert generate("short", "x" * 600) == 2
    assert "prompt 2: prompt has at least 619 tokens" in capsys.readouterr().err


@pytest.fixture
def answered(monkeypatch):
    """The requests of a run, each of which is answered at once."""
    seen = []

    def submit(engine, requests):
        seen.extend(requests)
        engine.send([Update(request.id, list(b"ok"), finish="length") for request in requests])

    monkeypatch.setattr(ScriptedClient, "submit", submit)
    return seen


def test_invalid_records_are_named_and_can_be_skipped(generate, answered, capsys, tmp_path):
    records = [{"id": id, "prompt": text} for id, text in enumerate(["a", "x" * 600, "", [9999], "b"])]
    (file := tmp_path / "p.json").write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]")
    assert generate("--prompts", str(file)) == 2 and not answered
    assert "line 4, item 3: the prompt is empty" in capsys.readouterr().err
    assert generate("--prompts", str(file), "--skip-invalid", "--json") == 0
    out, err = capsys.readouterr()
    assert [json.loads(line)["id"] for line in out.splitlines()] == [0, 4]
    assert "line 3, item 2: prompt has at least 619" in err and "line 5, item 4: prompt token id" in err
    assert err.endswith("skipped 3 of 5 records as invalid\n")
    assert generate("x" * 600, "--skip-invalid") == 2


def test_a_records_system_text_and_tools_reach_the_model(generate, answered, capsys, tmp_path):
    records = [
        {"id": "a\n\x1b[2J", "system": "S", "prompt": "Hi", "tools": [{"name": "clock"}]},
        {"custom_id": "b", "body": {"prompt": "Once"}},
    ]
    (file := tmp_path / "p.json").write_text(json.dumps(records))
    assert generate("--prompts", str(file)) == 0
    chat, raw = (bytes(id for id in request.prompt if id < 256) for request in answered)
    assert chat.endswith(b'[{"name": "clock"}]\nsystem\nS\nuser\nHi\nassistant\n') and raw == b"Once"
    assert capsys.readouterr().out.startswith("--- 'a\\n\\x1b[2J' (length)\n")


def test_the_beginning_token_can_be_turned_off(generate, answered, monkeypatch):
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, limit, add: [256] * add + [97])
    assert generate("a", "--raw") == generate("a", "--raw", "--no-add-special-tokens") == 0
    assert [request.prompt for request in answered] == [[256, 97], [97]]


def test_one_prompt_streams_through_the_chat_template(generate, engines, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.StringIO())  # reading `capsys` loses concurrent writes
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(generate, "Hi", "--top-k", "5", "--stop", "!")
        wait_until(lambda: engines)
        request = engines[0].next_request()
        engines[0].send([Update(request.id, list(b"Hel"))])
        wait_until(lambda: out.getvalue() == "Hel")
        engines[0].send([Update(request.id, list(b"lo!"), drafted=4, accepted=2)])
        assert status.result() == 0
    err = capsys.readouterr().err
    assert out.getvalue() == "Hello\n" and "6 tokens" in err and "acceptance 50.0%" in err
    assert request.prompt[:8] == [257, *b"user\nHi"] and request.sampling.top_k == 5


def test_results_are_printed_in_order_as_they_finish_and_survive_a_death(generate, engines, capsys):
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(generate, "a", "b", "c", "d", "--json")
        wait_until(lambda: engines)
        ids = [engines[0].next_request().id for _ in range(4)]
        engines[0].send([Update(ids[place], [48 + place], finish="length") for place in (3, 1, 0)])
        engines[0].die()
        assert status.result() == 1
    out, err = capsys.readouterr()
    assert [json.loads(line)["text"] for line in out.splitlines()] == ["0", "1"]
    assert err == "nebulasd: error: the engine process died\n"


def test_a_failed_request_exits_with_1_after_the_others(generate, capsys, monkeypatch):
    def submit(engine, requests):
        failure = Update(requests[0].id, [], finish="error", error="logits are NaN")
        engine.send([failure, Update(requests[1].id, list(b"fine"), finish="length")])

    monkeypatch.setattr(ScriptedClient, "submit", submit)
    assert generate("a", "b") == 1
    out, err = capsys.readouterr()
    assert "--- prompt 2 (length)\nfine" in out and "prompt 1: logits are NaN" in err


@pytest.mark.parametrize("ending", ["the last answer", "a second signal"])
def test_sigterm_drains_the_server(tool_model, engines, monkeypatch, ending):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.setenv("NEBULASD_API_KEY", "secret\n")
    call = "/v1/completions", {"prompt": "a", "stream": True}, {"Authorization": "Bearer secret"}

    def client():
        wait_until(lambda: "Serving" in log.getvalue() and log.getvalue().endswith("\n"))
        url = log.getvalue().split()[-1]
        with closing(send(url, *call)) as connection:
            try:
                id = engines[0].next_request().id
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: "Draining" in log.getvalue())
            refusals = fetch(url, "/health")[0], fetch(url, *call)[0]
            if ending == "a second signal":
                os.kill(os.getpid(), signal.SIGTERM)
                wait_until(lambda: engines[0].cancelled == [id])
            else:
                engines[0].send([Update(id, list(b"whole"), finish="length")])
                (event,) = events(connection.getresponse().read().decode())
                assert event["choices"][0]["text"] == "whole"
        assert refusals == (503, 503)

    flags = ["--target", tool_model, "--draft", "none", "--port", "0", "--drain-timeout-s", "120"]
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(client)
        assert main(["serve", *flags]) == 0 and engines[0].closed
        served.result()


@pytest.mark.usefixtures("interruptible")
def test_a_real_run_keeps_its_results_and_leaves_nothing_behind_after_ctrl_c(pairs):
    target, draft = pairs["qwen3"]
    command = [sys.executable, "-m", "nebulasd", "generate", "--target", target, "--draft", draft, *CPU_FLAGS]
    command += ["--raw", "--json", "--ignore-eos"]
    # The first prompt leaves room for four tokens. The others' results overfill the pipe, so the run
    # cannot end before the signal.
    records = [{"id": "first", "prompt": "x" * 508}, *[{"prompt": "y"}] * 64]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        process.stdin.write("\n".join(map(json.dumps, records)))
        process.stdin.close()
        result = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        process.stdout.read()
        assert process.wait(PATIENCE_S) == 1
        errors = process.stderr.read()
    assert errors.endswith("nebulasd: interrupted\n") and "Traceback" not in errors
    assert len(children) >= 3
    wait_until(lambda: not any(map(alive, children)))
    assert result.keys() == {"index", "id", "text", "token_ids", "prompt_token_ids", "finish_reason", "stats"}
    assert (result["id"], result["token_ids"]) == ("first", reference(target, b"x" * 508, 4))


def test_a_script_with_no_guard_and_no_close_runs_once_and_ends_quietly(pairs, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import threading, nebulasd, torch\n"
        "print('started')\n"
        "made = []\n"
        f"start = lambda: made.append(nebulasd.LLM({pairs['qwen3'][0]!r}, 'ngram', target_devices='cpu'))\n"
        "thread = threading.Thread(target=start)\n"
        "thread.start(), thread.join()\n"
        "stream = made[0].stream('Hi', nebulasd.SamplingParams(ignore_eos=True))\n"
        "print(bool(next(stream).token_ids), torch.cuda.is_initialized())\n"
        "print(*(pid for worker in made[0].workers() for pid in worker.pids))\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0 and "Traceback" not in run.stderr and "Warning" not in run.stderr
    started, generated, pids = run.stdout.splitlines()
    assert (started, generated) == ("started", "True False") and pids
    wait_until(
        lambda: not any(alive(each) for each in psutil.process_iter() if str(each.pid) in pids.split())
    )


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_help_has_the_models_first_and_the_papers_flags_apart(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert text.index("  --quantization") < text.index("as in the paper") < text.index("  --topology")


@pytest.mark.parametrize("name", ["./nope", "/no/such/folder", "~/nope"])
def test_a_folder_that_is_not_there_is_called_that(name, capsys):
    assert main(["serve", name, "--port", "0"]) == 2
    assert "does not exist" in capsys.readouterr().err


def test_a_missing_llguidance_shows_before_any_model_loads(generate, engines, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("nebulasd.structured.grammars.find_spec", lambda _: None)
    (schema := tmp_path / "schema.json").write_text('{"type": "integer"}')
    assert generate("Hi", "--json-schema", str(schema)) == 2
    assert "needs llguidance" in capsys.readouterr().err and not engines
