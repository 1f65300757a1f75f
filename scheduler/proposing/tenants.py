"""One lookup for each tenant, so that one tenant's prompts and outputs never shape another's proposals."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nebulasd.scheduler.messages import NO_FLOATS, Ints, Proposals, Ragged, chain_parents
from nebulasd.scheduler.proposing.lookup import Lookup
from nebulasd.scheduler.tables.request_state import RequestState
from nebulasd.scheduler.tables.requests import RequestTable

MAX_TENANTS = 64  # the most tenants that have a lookup at one time


class _Tenant(NamedTuple):
    lookup: Lookup
    asking: set[int]  # ids of the unfinished requests that the lookup has been asked about


class TenantLookups:
    """An LRU cache of lookups. Only idle tenants are evicted; while all are busy, a new one gets none."""

    def __init__(self, make: Callable[[], Lookup], requests: RequestTable) -> None:
        self._make = make
        self._requests = requests
        self._tenants = OrderedDict({b"": _Tenant(make(), set())})

    def propose(self, rows: np.ndarray, depth: Ints) -> tuple[np.ndarray, Proposals]:
        """Return the rows that were asked about, grouped by tenant, and their proposals."""
        requests = self._requests
        sequences: dict[bytes, list[int]] = {}
        for sequence, state in enumerate(requests.state[rows].tolist()):
            sequences.setdefault(state.request.tenant, []).append(sequence)
        asked: list[int] = []
        answers = []
        for name, indices in sequences.items():
            if tenant := self._tenant(name):
                ids = requests.id[rows[indices]]
                tenant.asking.update(ids.tolist())
                answers.append(tenant.lookup.propose(ids, requests.texts(rows[indices]), depth[indices]))
                asked += indices
        return rows[asked], _joined(answers)

    def finish(self, state: RequestState) -> None:
        if tenant := self._tenant(state.request.tenant):
            tenant.asking.discard(state.id)
            if finish := getattr(tenant.lookup, "finish", None):
                finish(state.id, state.text(len(state.tokens)), prompt_len=len(state.request.prompt))

    def _tenant(self, name: bytes) -> _Tenant | None:
        tenants = self._tenants
        if name not in tenants:
            if len(tenants) == MAX_TENANTS:
                idle = next((other for other, tenant in tenants.items() if not tenant.asking), None)
                if idle is None:
                    return None
                del tenants[idle]
            tenants[name] = _Tenant(self._make(), set())
        tenants.move_to_end(name)
        return tenants[name]


def _joined(answers: list[Proposals]) -> Proposals:
    if len(answers) < 2:
        return answers[0] if answers else Proposals()
    counts, values = (np.concatenate(parts) for parts in zip(*(answer.tokens for answer in answers)))
    confidence = np.concatenate([answer.confidence for answer in answers])
    joined = Proposals(Ragged(counts, values), confidence if len(confidence) == len(values) else NO_FLOATS)
    if not any(len(answer.parents.counts) for answer in answers):
        return joined
    parents = [
        answer.parents.values if len(answer.parents.counts) else chain_parents(answer.tokens.counts)
        for answer in answers
    ]
    return joined._replace(parents=Ragged(counts, np.concatenate(parents).astype(np.int32)))
