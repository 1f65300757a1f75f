import argparse
import json

from nebulasd.bench.engine import serving


def test_every_mode_delivers_every_token(pairs, tmp_path, capsys):
    parser = argparse.ArgumentParser()
    serving.add_arguments(parser)
    flags = ["--target", pairs["qwen3"][0], "--draft", "none", "--target-devices", "cpu", "--streams", "8"]
    serving.run(parser.parse_args(flags, argparse.Namespace(quick=True, out=tmp_path)))
    rows = json.loads((tmp_path / "serving.json").read_text())["rows"]
    modes = ["offline", "streams", "streams, one client stalled"]
    assert [(row["mode"], row["tokens"]) for row in rows] == [(mode, 8 * 16) for mode in modes]
    assert "share_of_offline" in capsys.readouterr().out
