"""How soon service resumes after a worker is killed under load, when its stage has another worker."""

import argparse
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from nebulasd.bench.common.engine_rig import EngineRig
from nebulasd.bench.common.report import Row, save, table
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import TARGET
from nebulasd.scheduler.sim.scenario import Traffic

TARGET_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Traffic, "load")
    add_flags(parser, Options)


def kill_one(rig: EngineRig, traffic: Traffic, stage: str) -> tuple[float, float, float]:
    """Kill the stage's worker with the most KV, a third of the way through a load. See `recovery_s`."""
    client = rig.client
    while any(worker.state != "ready" for worker in client.workers()):
        time.sleep(0.1)
    third = client.stats().generated + traffic.requests * traffic.output_len // 3
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(rig.run, traffic)
        while client.stats().generated < third and not serving.done():
            time.sleep(0.005)
        victim = max((w for w in client.workers() if w.stage == stage), key=lambda w: w.kv_blocks_used)
        killed = time.monotonic()
        os.kill(victim.pids[0], signal.SIGKILL)
        records = serving.result().records
    ran = [(r.compute[1] - killed, r.requests) for r in records if r.stage == TARGET and r.compute]
    return recovery_s([(at, ids.tolist()) for at, ids in ran if ids is not None])


def recovery_s(batches: list[tuple[float, list[int]]]) -> tuple[float, float, float]:
    """Return three times: from the kill to the next token, from the kill until every request in progress
    has had a token, and the longest gap between a request's tokens before the kill.

    `batches` has each target batch's end, in seconds after the kill, and the ids of its requests.
    """
    waits: dict[int, float] = {}  # each request's first token after the kill
    last: dict[int, float] = {}  # and its last one before the kill
    usual = 0.0
    for at, ids in sorted(batches):
        if at > 0:
            waits = dict.fromkeys(ids, at) | waits
        else:
            usual = max(usual, *(at - last.get(id, at) for id in ids))
            last |= dict.fromkeys(ids, at)
    if not waits:
        raise ValueError("the load ended before a worker was killed; raise --output-len")
    first = min(waits.values())
    return first, max((waits[id] for id in last.keys() & waits.keys()), default=first), usual


def run(args: argparse.Namespace) -> None:
    options = from_args(args, Options, draft_workers=2, target_workers=2, depth=2)
    # A tiny model could finish four requests before the kill; later ones wait for this process to send them.
    count = dict(requests=16, concurrency=4) if args.quick else dict(requests=4)
    traffic = from_args(args, Traffic, **count, input_len=32, output_len=36)
    if options.executor != "local":
        raise ValueError("--executor must be local: this benchmark signals the workers itself")
    rows: list[Row] = []
    with EngineRig(options) as rig:
        for stage in dict.fromkeys(worker.stage for worker in rig.client.workers()):
            kills = [kill_one(rig, traffic, stage) for _ in range(1 if args.quick else 3)]
            first, every, usual = zip(*kills)
            rows.append(
                dict(killed=stage, kills=len(first), next_token_median_s=statistics.median(first))
                | dict(next_token_max_s=max(first), target_s=TARGET_S, every_request_max_s=max(every))
                | dict(undisturbed_max_s=max(usual))
            )
        settings = asdict(rig.client.options) | asdict(traffic)
    table(rows, f"After SIGKILL of a worker ({settings['draft']} drafting for {settings['target']})")
    save(args.out, "recovery", settings, rows)
