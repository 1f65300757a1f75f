"""An account with many requests does not hold up one with few."""

from dataclasses import replace

import numpy as np
import pytest

from nebulasd.scheduler.tables.accounts import fair_share
from tests.runtime.support import engine, greedy, prompts, references


def test_accounts_take_turns_in_each_homes_batch():
    accounts, homes = np.array([0, 0, 0, 0, 1, 1, 0, 0, 0]), np.array([0, 0, 0, 0, 0, 0, 1, 1, 1])
    assert fair_share(accounts, homes, np.arange(9.0), most=2).tolist() == [0, 4, 6, 7]


@pytest.mark.parametrize("scarce", [dict(max_target_batch=2), dict(device_kv_tokens=256, host_kv_tokens=256)])
def test_a_late_account_overtakes_a_flood(pairs, monkeypatch, scarce):
    batch, ended = prompts([20] * 41), []
    with engine(pairs["qwen3"], **scarce) as llm:
        client = llm._router.client
        submit = client.submit
        monkeypatch.setattr(client, "submit", lambda all: submit([*all[:-1], replace(all[-1], account=1)]))
        for chunk in llm.stream(batch, greedy(30)):
            if chunk.result:
                ended.append((chunk.index, chunk.result.token_ids))
    assert [index for index, _ in ended].index(40) < 10
    assert [dict(ended)[index] for index in (0, 39, 40)] == references(
        pairs["qwen3"], [batch[0], *batch[39:]], 30
    )
