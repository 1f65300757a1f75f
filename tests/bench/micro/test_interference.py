import json
import threading
from multiprocessing import Pipe

import torch

from nebulasd.bench import cli
from nebulasd.bench.micro import copies, interference
from nebulasd.bench.micro.copies import Way
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup.layout import StageModel
from nebulasd.runtime.worker.movers import kv_tensor


def test_every_way_runs_beside_both_stages_and_says_that_it_is_a_cpu(pairs, tmp_path, capsys):
    target, draft = pairs["llama"]
    models = ["--target", target, "--draft", draft, "--target-devices", "cpu", "--draft-devices", "cpu"]
    cli.main(["bench", "interference", "--quick", *models, "--sizes-mib", "1,2", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "interference.json").read_text())["rows"]
    whole, chunked = ["stream", "thread", "process"], ["thread, 1 MiB chunks", "process, 1 MiB chunks"]
    assert sorted((row["stage"], row["direction"], row["mib"], row["way"]) for row in rows) == sorted(
        (stage, direction, mib, way)
        for stage in ("draft", "target")
        for direction in ("h2d", "d2h")
        for mib, ways in ((1, whole), (2, whole + chunked))
        for way in ways
    )
    printed = capsys.readouterr().out
    assert "say nothing of a GPU" in printed and "favour neither --transfer" in printed
    assert printed.count("not measured") == 4


def test_every_way_moves_the_same_tokens_in_its_own_direction(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    stage = StageModel(model="any", config=None, dtype="float32", kv_width=8192, max_len=1)  # 2 blocks a MiB
    arena, store = Arena(7 * 16 * stage.token_bytes), Arena(5 * 16 * stage.token_bytes)
    pool, host, ways = kv_tensor(arena, stage), kv_tensor(store, stage), copies.all_ways([1])
    pipes = {way: Pipe() for way in ways if way.mover == "process"}
    ours, theirs = ({way: pair[end] for way, pair in pipes.items()} for end in (0, 1))
    dma = threading.Thread(target=copies.dma_main, args=(theirs, stage, store))
    dma.start()
    try:
        for way, move in copies.connect(ways, ours, pool, arena, host).items():
            pool.fill_(1), host.fill_(2)
            move(copies.scattered(70, first_block=2, blocks=5))
            moved = int((pool == 2).all(-1).sum()), int((host == 1).all(-1).sum())
            assert moved == ((70, 0) if way.direction == "h2d" else (0, 70)), way
            assert (pool[:2] == 1).all()
    finally:
        for pipe in ours.values():
            pipe.close()
        dma.join()


def results(changes, spread=0.001):
    """At 1 GiB every way slows a stage by 2% and copies 50 GB/s, but for `changes`."""
    rows = []
    for way in copies.all_ways([8, 32]):
        slowdown, rate = changes.get(way, (0.02, 50))
        row = dict(way._asdict(), mib=1024, mode="graphs", gb_per_s=rate, of_one_copy=rate / 50)
        for mode, median in ("graphs", slowdown), ("eager", 9 * (way.mover == "stream")):
            slowdowns = [median + spread * step for step in (-1, -0.5, 0, 0.5, 1)]
            rows.append(row | dict(mode=mode, slowdown=median, slowdowns=slowdowns))
    return rows, rows


def test_the_gentlest_way_is_favoured_only_beyond_the_spread():
    fetches = {Way("process", "h2d"): (0.3, 55), Way("process", "h2d", 8): (0.015, 40)}
    for rough, gentle in ("stream", "process"), ("process", "stream"):
        changes = fetches | {Way(rough, "d2h"): (0.2, 60)}
        assert interference.favoured(results(changes)[0]) == (gentle, 8)
        assert interference.favoured(results(changes, spread=0.1)[0]) == (None, None)
    assert interference.favoured(results({})[0]) == (None, None)


def test_targets_judge_only_the_ways_that_the_engine_uses():
    unused = {
        way: (0.5, 1) for way in (Way("thread", "d2h"), Way("process", "h2d"), Way("process", "d2h", 32))
    }
    judged = interference.judge(*results(unused | {Way("stream", "h2d"): (0.04, 40)}))
    assert [(row["measured"], row["verdict"]) for row in judged] == [
        (0.04, "missed"),
        (0.8, "missed"),
        (0.02, "met"),
        (1.0, "met"),
    ]
