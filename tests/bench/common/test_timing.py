import itertools
import time

import torch

from nebulasd.bench.common import timing


def test_a_disturbance_does_not_lower_a_cpus_limit(monkeypatch):
    now, durations = [0.0], itertools.chain([0.008] * 10, itertools.repeat(0.002))
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def call():
        now[0] += next(durations)

    assert round(timing._limit_seconds(call, torch.device("cpu")), 6) == 0.002
