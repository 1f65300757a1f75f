"""Starting and stopping: clear errors, and nothing left behind."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import psutil
import pytest

from nebulasd import EngineError
from tests.runtime.support import alive, engine, greedy, prompts, wait_until

pytestmark = pytest.mark.own_forks

SCRIPT = """
import os, sys, time
from nebulasd import LLM
llm = LLM(target=sys.argv[1], draft=sys.argv[2], draft_devices="cpu", target_devices="cpu", kv="evict")
if (child := os.fork()) == 0:  # keeps the engine's pipe open
    time.sleep(60)
    os._exit(0)
print(child, flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("stopped", [False, True])
def test_nothing_outlives_a_killed_parent(pairs, stopped):
    """Also when the engine is killed with it, and all the others are stopped."""
    with subprocess.Popen([sys.executable, "-c", SCRIPT, *pairs["llama"]], stdout=subprocess.PIPE) as parent:
        fork = int(parent.stdout.readline())
        family = [p for p in psutil.Process(parent.pid).children(recursive=True) if p.pid != fork]
        mapped = [area.path for process in family for area in process.memory_maps()]
        if stopped:
            for process in family:
                process.suspend()
            wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in family))
        parent.kill()
        if stopped:
            family[0].kill()
    assert len(family) >= 5 and not [path for path in mapped if path.startswith("/dev/shm")]
    wait_until(lambda: not any(map(alive, family)), 20)
    os.kill(fork, signal.SIGKILL)


def test_a_dead_engine_is_an_error_and_takes_its_workers_along(pairs):
    with engine(pairs["llama"]) as llm:
        workers = [psutil.Process(worker.pids[0]) for worker in llm.workers()]
        stream = llm.stream(prompts([5] * 64), greedy(500))
        next(stream)
        workers[0].parent().parent().kill()  # past the fork server
        with pytest.raises(EngineError, match="died"):
            list(stream)
        wait_until(lambda: not any(map(alive, workers)), 20)


def test_a_worker_that_fails_to_load_tells_the_caller_once(pairs, tmp_path, capfd):
    from safetensors.torch import load_file, save_file

    target = shutil.copytree(pairs["llama"][0], tmp_path / "target")
    weights = load_file(target / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "new")
    (tmp_path / "new").replace(target / "model.safetensors")
    before = psutil.Process().children(recursive=True)
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        engine((target, pairs["llama"][1]), target_workers=2)
    assert "Traceback" not in capfd.readouterr().err
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(target_devices="cuda:99"), "cuda:99.*--target-devices"),
        (dict(topology="paired", draft_workers=1, target_workers=2), "1 and 2"),
        (dict(host_kv_tokens=2**30), "bytes.*--host-kv-tokens"),
        (dict(device_kv_tokens=2**30), "bytes.*--device-kv-tokens"),
        (dict(draft="none", draft_workers=1), "draft_workers"),
        (dict(max_model_len=513), "513.*512"),
        (dict(trace="/no/such/folder/trace.json"), "trace"),
    ],
    ids=str,
)
def test_impossible_settings_are_refused_with_their_numbers(pairs, options, message):
    with pytest.raises(ValueError, match=message):
        engine(pairs["qwen3"], **options)


def test_a_trace_has_every_lane_and_one_requests_path(pairs, tmp_path):
    with engine(pairs["qwen3"], kv="evict", transfer="stream", trace=tmp_path / "trace.json") as llm:
        rounds = llm.generate(prompts([20]), greedy(30))[0].stats.rounds
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] == "X"]
    assert {"draft", "target", "fetch", "export", "FILLING", "READY", "COMPUTING", "EXPORTING"} == set(names)
    assert names.count("target") == rounds + 1 and all(event.get("dur", 0) >= 0 for event in events)
    arrows = "".join(event["ph"] for event in events if event["name"] == "request")
    assert arrows == "s" + "t" * (names.count("COMPUTING") - 2) + "f"


def engine_and_fork_server(llm):
    fork_server = psutil.Process(llm.workers()[0].pids[0]).parent()
    return fork_server.parent(), fork_server


@pytest.mark.parametrize(
    ("victim", "how", "cause"),
    [
        (0, signal.SIGSTOP, "engine process gave no sign of life"),
        (1, signal.SIGSTOP, "fork server was stopped"),
        (1, signal.SIGKILL, "fork server died"),
    ],
)
def test_a_stopped_engine_or_a_lost_fork_server_is_a_dead_engine(pairs, victim, how, cause):
    with engine(pairs["llama"], draft="none", depth=0, hang_timeout_s=2) as llm:
        processes = engine_and_fork_server(llm)
        family = processes[0].children(recursive=True)
        processes[victim].send_signal(how)
        if how == signal.SIGSTOP:
            with pytest.raises(EngineError, match=cause):
                llm.resize(target_workers=2)  # it waits for both
        wait_until(lambda: llm.error)  # which is what /health reports
        with pytest.raises(EngineError, match=cause):
            llm.generate([[1]], greedy(1))
    wait_until(lambda: not any(map(alive, family)), 20)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_the_parent_goes_on(pairs):
    with engine(pairs["llama"], draft="none", depth=0) as llm:
        before = llm.generate([[1]], greedy(5))[0].token_ids
        if (child := os.fork()) == 0:
            refused = 0
            try:
                signal.alarm(60)
                for call in (llm.stats, llm.workers, llm.resize, lambda: llm.generate([[1]])):
                    with pytest.raises(EngineError, match="forked child"):
                        call()
                    refused += 1
                llm.close()
            finally:
                os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
        assert llm.generate([[1]], greedy(5))[0].token_ids == before


@pytest.mark.own_forks
def test_a_caller_with_many_open_files_and_a_long_temporary_folder(pairs, tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 90)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setattr(tempfile, "tempdir", None)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as files:
        for _ in range(1100):
            files.enter_context(open(os.devnull))
        with engine(pairs["qwen3"], draft="none") as llm:
            assert len(llm.generate([1], greedy(3))[0].token_ids) == 3
