"""Gathers the sampling inputs that only some of a batch's requests need."""

import numpy as np

from nebulasd.scheduler.messages import NO_EXTRAS, Extras, Ragged, Request
from nebulasd.scheduler.tables.blocks import flatten
from nebulasd.scheduler.tables.requests import RequestTable


def extras_of(requests: RequestTable, rows: np.ndarray) -> Extras:
    """Return the token histories, logit biases and banned ids that sampling these rows needs."""
    if not np.count_nonzero(requests.has_extras[rows]):
        return NO_EXTRAS
    history, biases, banned = [], [], []
    for state, length in zip(requests.state[rows], requests.length[rows].tolist()):
        request: Request = state.request
        outputs = length - len(request.prompt)
        needs_history = request.sampling.penalized or (request.prompt_logprobs and not outputs)
        history.append(state.tokens[: length if needs_history else 0])
        biases.append(dict(request.sampling.logit_bias))
        banned.append(request.stop_ids if outputs < request.sampling.min_tokens else frozenset())
    return Extras(
        history=Ragged(np.array([len(tokens) for tokens in history], np.int32), flatten(history)),
        bias_ids=Ragged.of(biases),
        bias=np.array([value for bias in biases for value in bias.values()], np.float32),
        banned=Ragged.of(banned),
    )
