import json

from nebulasd.bench.cli import main


def rows(tmp_path, name, *flags):
    main(["bench", name, "--quick", "--out", str(tmp_path), *flags])
    result = json.loads((tmp_path / f"{name}.json").read_text())
    assert result["version"] == 1 and result["hardware"]["cores"] >= 1
    return result["rows"]


def models(pairs):
    target, draft = pairs["qwen3"]
    return "--target", target, "--draft", draft, "--target-devices", "cpu", "--draft-devices", "cpu"


def test_planning(tmp_path):
    (row,) = rows(tmp_path, "planning")
    assert row["live_requests"] == 512 and 0 < row["plan_ms_per_batch"] < row["engine_ms_per_verification"]


def test_recovery(tmp_path, pairs, capfd):
    found = rows(tmp_path, "recovery", *models(pairs))
    assert [row["killed"] for row in found] == ["draft", "target"]
    assert capfd.readouterr().err.count("SIGKILL") == 2


def test_footprint(tmp_path, pairs):
    engine, queue = rows(tmp_path, "footprint", *models(pairs), "--queue", "20")
    assert engine["memory_gb"] > 0.1 and queue["queued"] == 20
