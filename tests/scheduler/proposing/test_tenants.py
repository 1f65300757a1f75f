from dataclasses import replace
from weakref import WeakSet

import numpy as np

from nebulasd.scheduler.messages import Request
from nebulasd.scheduler.proposing.suffix import SuffixLookup
from nebulasd.scheduler.proposing.tenants import MAX_TENANTS, TenantLookups
from nebulasd.scheduler.tables.requests import RequestTable


def live(requests, *submitted):
    for request in submitted:
        requests.submit(request)
    rows = requests.offer(len(submitted))
    requests.admit(rows, len(rows), 0.0)
    return rows


def test_each_tenant_of_a_batch_is_proposed_only_its_own_outputs():
    requests = RequestTable(64, share_prefixes=True)
    lookups = TenantLookups(SuffixLookup, requests)
    for id, tenant in enumerate([b"a", b"b"]):
        (row,) = live(requests, Request(id, [1], 9, tenant=tenant))
        requests.state[row].tokens.extend([5, 6, 10 + id])
        lookups.finish(requests.state[row])
    asking = Request(0, [5, 6], 9)
    rows = live(
        requests, *(replace(asking, id=id, tenant=bytes([name])) for id, name in enumerate(b"bcab", 2))
    )
    rows, proposals = lookups.propose(rows, np.ones(4, np.int32))
    found = dict(zip(requests.id[rows].tolist(), map(list, proposals.tokens.split())))
    assert found == {2: [11], 3: [], 4: [10], 5: [11]} and len(proposals.confidence) == 3


def test_any_number_of_tenants_hold_a_bounded_number_of_lookups_and_a_busy_one_keeps_its_own():
    def make():
        made.add(lookup := SuffixLookup())
        return lookup

    made, requests = WeakSet(), RequestTable(64, share_prefixes=True)
    lookups, count = TenantLookups(make, requests), 3 * MAX_TENANTS
    rows = live(requests, *(Request(id, [1], 9, tenant=id.to_bytes(2)) for id in range(count)))
    depth = np.ones(count, np.int32)
    assert lookups.propose(rows, depth)[0].tolist() == rows[:MAX_TENANTS].tolist()
    for row in rows[1:]:
        lookups.finish(requests.state[row])
    assert len(made) == MAX_TENANTS and sum(0 in lookup._own for lookup in made) == 1
