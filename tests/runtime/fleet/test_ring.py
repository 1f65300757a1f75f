import dataclasses
import random
from copy import copy

import numpy as np
import pytest

from nebulasd.runtime.fleet.ring import Ring, encode
from nebulasd.runtime.worker.calibrate import synthetic_run
from nebulasd.scheduler import messages as m

INTS = np.arange(3, dtype=np.int32)
FLOATS = np.array([-np.inf, 0.5, 1], np.float32)
MESSAGES = [
    synthetic_run(m.DRAFT, 3, 5, 20, 2, 64),
    synthetic_run(m.TARGET, 100, 9, 300, 2, 64),  # larger than the ring
    m.Prepare(1, 2**40, INTS),
    m.Export(1, 3, INTS[:0]),
    m.Started(4, 0.1),
    m.Fetched(4, 0.1, 0.2),
    m.Exported(4, 0.1, 0.2),
    m.Done(
        batch=5, began=0.1, at=0.2, verified=m.Verified(m.Ragged(INTS, INTS[:1]), INTS, INTS, INTS, FLOATS)
    ),
    m.Done(batch=6, began=0.1, at=0.2, proposals=m.Proposals(m.Ragged(INTS, INTS), FLOATS, INTS.astype(int))),
]


def ends(size):
    producer = Ring(size)
    consumer = copy(producer)
    consumer.backlog = bytearray()
    return producer, consumer


def content(message):
    if dataclasses.is_dataclass(message):
        return type(message), [content(value) for value in vars(message).values()]
    return [*map(content, message)] if isinstance(message, tuple) else np.asarray(message).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_a_full_ring_and_coalesced_doorbells_lose_nothing(seed):
    rng, (producer, consumer) = random.Random(seed), ends(1000)
    sent, received = rng.choices(MESSAGES, k=60), []
    for message in sent:
        producer.send(message)
        if rng.random() < 0.3:
            received += consumer.receive()
    assert producer.backlog
    while producer.backlog:
        received += consumer.receive()
        producer.flush()
    received += consumer.receive()
    assert list(map(content, received)) == list(map(content, sent))


def test_a_writer_that_dies_half_way_publishes_nothing():
    producer, consumer = ends(1000)
    producer.send(MESSAGES[4])
    producer.backlog += encode(MESSAGES[2])[:30]
    producer.flush()
    assert consumer.receive() == [MESSAGES[4]] and consumer.receive() == []
