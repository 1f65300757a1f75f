import os

import pytest

from nebulasd import LLM
from nebulasd.cli import main
from nebulasd.files import replacing


def test_an_output_is_written_whole_or_not_at_all(tmp_path):
    (file := tmp_path / "a.json").write_text("old")
    (link := tmp_path / "link").symlink_to(file)
    with pytest.raises(KeyboardInterrupt), replacing(link) as partial:
        partial.write_text("ha")
        raise KeyboardInterrupt
    assert file.read_text() == "old" and len(os.listdir(tmp_path)) == 2
    with replacing(link) as partial:
        partial.write_text("new")
    assert file.read_text() == "new" and link.is_symlink()


@pytest.mark.parametrize(
    "line",
    [
        "generate --prompts throughput.json --trace ./link",
        "generate Hi --json-schema throughput.json --trace throughput.json",
        "simulate --replay throughput.json --trace link",
        "bench throughput --prompts link --out .",
    ],
)
def test_no_output_replaces_an_input(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "throughput.json").write_text('{"prompt": "a"}')
    (tmp_path / "link").symlink_to("throughput.json")
    assert main(line.split()) == 2 and "which is an input" in capsys.readouterr().err


def test_a_trace_replaces_no_file_of_a_model(pairs):
    target = pairs["qwen3"][0]
    with pytest.raises(ValueError, match="which is an input"):
        LLM(target, "none", trace=f"{target}/config.json")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755, 0o444])
def test_a_replaced_file_keeps_its_mode_even_while_it_is_written(tmp_path, mode):
    (file := tmp_path / "a.json").touch()
    file.chmod(mode)
    with replacing(file) as partial:
        assert partial.stat().st_mode & 0o777 == mode | 0o200  # only its owner may gain a right
        partial.write_text("new")
    assert (file.stat().st_mode & 0o777, file.read_text()) == (mode, "new")
