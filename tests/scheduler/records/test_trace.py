from collections import defaultdict
from itertools import pairwise

from nebulasd.scheduler.records.trace import timeline
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.profile import PAPER
from nebulasd.scheduler.sim.scenario import Conditions, Scenario, Traffic
from nebulasd.scheduler.sim.simulator import simulate


def test_no_two_spans_of_a_track_overlap():
    settings = Settings(**PAPER.settings, target_workers=2)
    scenario = Scenario(settings, (PAPER,), Traffic(requests=256, output_len=16), Conditions(jitter=0.02))
    tracks = defaultdict(list)
    for event in timeline(simulate(scenario).records)["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert len(tracks) == 4 * 5
    assert all(a[1] <= b[0] for spans in tracks.values() for a, b in pairwise(sorted(spans)))
