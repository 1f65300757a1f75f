import io
import json
import math
import sys

import pytest

from nebulasd.bench.sim.scenarios import read_profile
from nebulasd.cli import main
from nebulasd.scheduler.sim.profile import RANGES
from tests.bench.commands import PROFILE, answer, edited, refusal

SMALL = "--requests 8 --output-len 41"


def test_the_papers_profile_brings_its_settings_and_its_window(capsys):
    result = answer(capsys, "simulate --profile paper --draft-workers 2 --target-workers 2 --free-migration")
    assert result["window_s"] == [1, 2.5]
    # The Ideal column of the paper's table 1, and figure 4.
    expected = dict(
        rounds_per_s=2219, draft_batch=96, target_batch=32, sm_activity=0.541, service_fraction=0.5
    )
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("load", ["--output-len 32", "--request-rate 2", "--concurrency 2"])
def test_a_load_that_does_not_span_the_papers_window_takes_the_steady_one(capsys, load):
    result = answer(capsys, f"simulate --requests 6 {load}")
    assert result["window_s"] != [1, 2.5] and result["rounds_per_s"] > 0


def test_a_version_1_profile_gives_what_its_numbers_say(capsys):
    result = answer(capsys, f"simulate --profile {PROFILE} --topology colocated --acceptance 1 {SMALL}")
    assert result["rounds_per_s"] == pytest.approx(8 / (4 * 0.001 + 0.020), rel=0.01)
    assert result["tokens_per_s"] == pytest.approx(5 * result["rounds_per_s"])
    assert result["sm_activity"] == pytest.approx((4 * 0.1333 + 20 * 0.8111) / 24, rel=0.01)


def test_flags_override_a_profiles_settings(capsys):
    result = answer(capsys, f"simulate --profile {PROFILE} --depth 2 {SMALL}")
    assert result["target_depth"] == 2
    assert result["sm_activity"] is None  # its curves were taken at depth 4


def test_the_engines_defaults_can_replace_the_papers(capsys):
    settings = answer(capsys, f"simulate --engine-defaults {SMALL}")["settings"]
    assert (settings["kv"], settings["depth"], settings["max_target_batch"]) == ("retain", "auto", None)


def test_each_node_has_its_own_profile(capsys, tmp_path):
    slow = edited(
        tmp_path / "slow.json", draft__cost__seconds=[0.01, 0.01, 0.04], target__cost__seconds=[1, 1, 4]
    )
    workers = "--draft-workers 1 --target-workers 2"
    result = answer(capsys, f"simulate --profile {PROFILE} --profile {slow} --gpus 2,1 {workers} {SMALL}")
    assert result["draft_ms"] > 30 and result["target_ms"] == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize(("topology", "workers"), [("pooled", 4), ("paired", 2), ("colocated", 4)])
def test_workers_fill_the_gpus_by_default(capsys, topology, workers):
    settings = answer(capsys, f"simulate --gpus 4 --topology {topology} {SMALL}")["settings"]
    assert (settings["draft_workers"], settings["target_workers"], settings["gpus"]) == (workers, workers, 4)


def test_table_trace_and_saved_result(capsys, tmp_path):
    assert main(f"simulate {SMALL} --trace {tmp_path}/trace.json --out {tmp_path}".split()) == 0
    assert "rounds_per_s" in capsys.readouterr().out
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"draft", "target", "fetch", "export", "request"} <= {event["name"] for event in events}
    assert json.loads((tmp_path / "simulate.json").read_text())["settings"]["requests"] == 8


@pytest.mark.parametrize(
    ("flags", "field"),
    [
        ("--gpus 4,x", "gpus"),
        ("--gpus 0", "gpus"),
        ("--gpus 99999999999", "gpus"),
        ("--profile paper --profile paper --gpus 4", "gpus"),
        ("--topology paired --draft-workers 1 --target-workers 2", "draft_workers"),
        ("--input-len 100000", "input_len"),
        ("--requests 1000000 --input-len 50000", "input_len"),
        ("--network-latency-ms 1e308", "network_latency_ms"),
        ("--acceptance 1.5", "acceptance"),
        ("--gpus 1 --target-workers 2 --profile missing.json", "missing.json"),
        ("--trace /missing/trace.json", "trace"),
    ],
)
def test_impossible_settings_are_named(capsys, flags, field):
    assert field in refusal(capsys, f"simulate {flags}")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("version", 4),
        ("head", "yes"),
        ("draft__cost__one_pass", 1),
        ("overlap", 0.5),
        ("target", None),
        ("draft__cost__seconds", [0.001, "fast", 0.004]),
        ("target__cost__tokens", [1, 1024, 256]),
        ("target__cost__fetch_bytes_per_s", 0),
        ("device_bytes", float("nan")),
        ("settings__dept", 4),
        ("device_bytes", 1e17),
        ("max_rows", 2**40),
        ("latency_s", 1e17),
        ("target__cost__tokens", [1, 256, 1e17]),
        ("draft__cost__context_s", 1e17),
        pytest.param("settings__slack_ms", 10**400, id="slack_ms"),
    ],
)
def test_a_damaged_profile_names_file_and_field(capsys, tmp_path, field, value):
    file = edited(tmp_path / "damaged.json", **{field: value})
    message = refusal(capsys, f"simulate --profile {file}")
    assert str(file) in message and field.replace("__", ".") in message


@pytest.mark.parametrize(
    "content", [b"", PROFILE.read_bytes()[:200], b"\x89PNG\r\n", b"[" * 100_000], ids=len
)
def test_a_file_that_is_not_json_is_named(capsys, tmp_path, content):
    (file := tmp_path / "other.json").write_bytes(content)
    assert f"{file} is not JSON" in refusal(capsys, f"simulate --profile {file}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_reads_the_same(tmp_path, encoding):
    (file := tmp_path / "saved.json").write_text(PROFILE.read_text(), encoding, newline="\r\n")
    assert read_profile(str(file)) == read_profile(str(PROFILE))


def test_a_number_of_thousands_of_digits_is_named(capsys, tmp_path):
    (file := tmp_path / "long.json").write_text(PROFILE.read_text().replace("2048", "9" * 5000))
    assert "max_tokens must be a number from 32 to" in refusal(capsys, f"simulate --profile {file}")


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("name", ["latency_s", "context_s", "seconds", "fetch_bytes_per_s", "device_bytes"])
def test_a_number_at_either_end_of_its_range_runs(capsys, tmp_path, name, end):
    value = RANGES[name][end]
    changes = {
        "latency_s": dict(latency_s=value),
        "seconds": dict(target__cost__seconds=[value] * 3, target__cost__context_s=0),
        "device_bytes": dict(device_bytes=max(value, 2e10), target__cost__token_bytes=1),
    }.get(name, {f"target__cost__{name}": value})
    flags = f"--profile {edited(tmp_path / 'edge.json', **changes)} --requests 4 --output-len 12"
    assert 0 < answer(capsys, f"simulate {flags}")["overall_tokens_per_s"] < math.inf
    assert 0 < answer(capsys, f"plan --gpus 1 {flags}")["plans"][0]["tokens_per_s"] < math.inf


def test_a_profiles_name_prints_in_an_ascii_locale(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO(), "ascii"))
    assert main(f"simulate --profile {edited(tmp_path / 'p.json', name='café')} {SMALL}".split()) == 0
    assert rb"caf\xe9" in out.getvalue()


def test_a_profile_cannot_name_code_to_run(capsys, tmp_path):
    file = edited(tmp_path / "profile.json", settings__policy="examples.policy:ShortestFirst")
    assert "settings.policy names a class" in refusal(capsys, f"simulate --profile {file}")


def test_a_result_of_version_1_can_be_compared_with_one_of_today(capsys, tmp_path):
    """The first release wrote the kept file, with the same flags. Never edit it."""
    answer(capsys, f"simulate --requests 16 --output-len 32 --out {tmp_path}")
    old, new = (
        json.loads(f.read_text()) for f in (PROFILE.with_name("result-v1.json"), tmp_path / "simulate.json")
    )
    assert old["version"] == new["version"] and old.keys() == new.keys()
    assert old["settings"].items() <= new["settings"].items()
    assert {key: new["rows"][0][key] for key in old["rows"][0]} == {
        key: pytest.approx(value) for key, value in old["rows"][0].items()
    }
