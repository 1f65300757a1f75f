"""Models and environments at the edge of what runs."""

import os
import subprocess
import sys

import pytest

from nebulasd import SamplingParams
from nebulasd.runtime.setup import machine, preflight
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import TARGET
from tests.runtime.support import engine, setup_of
from tests.tiny import make_pair, reference


def test_a_vocabulary_of_a_few_tokens(tmp_path):
    pair = make_pair(tmp_path, "llama", vocab_size=7, eos_token_id=6)
    params = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True, logprobs=20)
    with engine(pair) as llm:
        assert llm.generate([[1, 2, 3]], params)[0].token_ids == reference(pair[0], [1, 2, 3], 9)


def test_numbas_switch_for_debugging_does_not_reach_the_workers(pairs):
    flags = ["--target", pairs["llama"][0], "--draft", "none", "--target-devices", "cpu", "--max-tokens", "2"]
    command = [sys.executable, "-m", "nebulasd", "generate", "Hi", *flags]
    run = subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_card_before_ampere_is_refused_before_any_download(monkeypatch):
    cards = [machine.Gpu("Tesla T4", 2**34, 0, (7, 5)), machine.Gpu("A100", 2**36, 1, (8, 0))]
    for module in "preflight", "placement":
        monkeypatch.setattr(f"nebulasd.runtime.setup.{module}.gpus", lambda: cards)
    for check in "_compiler", "_headers", "_driver":
        monkeypatch.setattr(preflight, check, lambda: None)
    with pytest.raises(ValueError, match=r"cuda:0 is a Tesla T4 of compute capability 7\.5"):
        preflight.check_machine(Options(target="some/model", draft="none"))
    preflight.check_machine(Options(target="some/model", draft="none", target_devices="cuda:1"))


def test_gemma_never_runs_in_float16(tmp_path):
    target = make_pair(tmp_path, "gemma3_text")[0]
    half = dict(hf_overrides=dict(dtype="float16"))
    assert setup_of((target, "none"), ["cuda:0"], **half).stages[TARGET].dtype == "bfloat16"
    with pytest.raises(ValueError, match="overflows float16"):
        setup_of((target, "none"), dtype="float16")
