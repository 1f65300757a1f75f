"""Forecasts a load's throughput and latency from simulating only its start, so that `plan` takes seconds."""

import numpy as np

from nebulasd.bench.common.report import Row
from nebulasd.bench.sim.scenarios import in_flight
from nebulasd.scheduler.messages import TARGET
from nebulasd.scheduler.records.metrics import steady_window
from nebulasd.scheduler.records.speculation import figures
from nebulasd.scheduler.sim.scenario import Scenario
from nebulasd.scheduler.sim.simulator import Outcome, Simulation

STEPS = 30  # batches with no prompt in them, for each target, after which a closed loop counts as steady
MAX_BATCHES = 1200


def forecast(scenario: Scenario) -> Row:
    """Return the load's rates, assuming that each request that has begun ends at the steady window's pace.

    So prefill time counts, even if the window holds no prefill, and the drain at the load's end does not.
    """
    outcome = _start_of(scenario)
    traffic = scenario.traffic
    start, end = steady_window(outcome.records)
    batches = [(record.compute[1], record.generated) for record in outcome.records if record.compute]
    before, by_end = (sum(tokens for at, tokens in batches if at <= time) for time in (start, end))
    seconds = max(end - start, 1e-9)
    rate = max(by_end - before, 1) / seconds
    begun = [i for i, timing in enumerate(outcome.timings) if timing.tokens and timing.first <= end]
    decoding_s = sum(
        max(0, min(outcome.timings[i].last, end) - max(outcome.timings[i].first, start)) for i in begun
    )
    tpot_s = decoding_s / (rate * seconds)
    ttft_s = float(np.mean([(t.first if t.tokens else outcome.seconds) - t.arrived for t in outcome.timings]))
    request_s = ttft_s + tpot_s * (traffic.output_len - 1)
    if not traffic.request_rate and begun:
        total = int(scenario.draw()[2][begun].sum())
        sustained = total / max(end + (total - by_end) / rate, 1e-9)
        tpot_s = tpot_s * rate / sustained  # other requests' prefills delay a request
        rate = sustained
        request_s = in_flight(traffic) * traffic.output_len / rate
    return dict(tokens_per_s=rate, tpot_ms=1e3 * tpot_s, request_ms=1e3 * request_s) | figures(outcome.stats)


def _start_of(scenario: Scenario) -> Outcome:
    """Simulate until the load ends, is steady, or has run too many batches."""
    simulation = Simulation(scenario)
    until = 0.01
    targets = sum(place[0] == TARGET for place in scenario.places())
    while (outcome := simulation.run(until)).seconds >= until:
        steps = sum(record.rounds == record.rows > 0 for record in outcome.records)
        steady = steps >= STEPS * targets and not scenario.traffic.request_rate
        # Many workers need more batches for as many rounds.
        if steady or (len(outcome.records) >= MAX_BATCHES * max(1, targets // 8) and outcome.stats.rounds):
            break
        until *= 1.1
    return outcome
