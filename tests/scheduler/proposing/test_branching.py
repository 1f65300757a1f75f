"""What the tuner learns from a tree's branches."""

import numpy as np

from nebulasd.scheduler import messages as m
from tests.scheduler.policies.test_confidence import on_a_cpu
from tests.scheduler.test_scripts import D, T, request


def test_branches_do_not_make_the_drafters_trunks_look_unsure():
    s = on_a_cpu(depth="auto")
    s.submit(request(length=2))
    s.run(T, [50])
    draft = s.start(D)
    tree = m.Proposals(
        m.Ragged.of([[51, 70, 71]]),
        np.array([0.9, 0.05, 0.01], np.float32),
        kept=np.zeros(1, np.int32),
        parents=m.Ragged.of([[-1] * 3]),
    )
    s.step(m.Done(batch=draft.batch, began=s.now, at=s.now, proposals=tree))
    calibration = s.scheduler.state.tuner.calibration
    s.run(T, [51, 52])
    assert calibration.sample(0.7)[0].min() > 0.8
