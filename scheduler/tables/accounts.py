"""Fair shares. An account, such as an API key, cannot hold the others up by sending many requests."""

from itertools import islice

import numpy as np


class Accounts:
    def __init__(self) -> None:
        self._orders: dict[int, dict[int, int]] = {}  # by account: each unfinished request's id and order

    @property
    def are_several(self) -> bool:
        return len(self._orders) > 1

    def arrive(self, account: int, id: int, arrival: int) -> int:
        """Register a request and return its `order`. The lowest is served first, and preempted last.

        The busiest account's requests go to the back. Another account's k-th unfinished request gets the same
        order as the busiest account's k-th.
        """
        orders = self._orders.setdefault(account, {})
        busiest = max(self._orders.values(), key=len)
        if len(busiest) > len(orders):
            orders[id] = next(islice(busiest.values(), len(orders), None))
        else:
            orders[id] = arrival
        return orders[id]

    def leave(self, account: int, id: int) -> None:
        del self._orders[account][id]
        if not self._orders[account]:
            del self._orders[account]


def fair_share(accounts: np.ndarray, homes: np.ndarray, ready_at: np.ndarray, most: int) -> np.ndarray:
    """Return the indices of up to `most` requests for each home. Accounts take turns, oldest wait first."""
    by_account = np.lexsort((ready_at, accounts, homes))
    turn = np.empty(len(accounts), int)
    turn[by_account] = _rank_in_group(homes[by_account], accounts[by_account])
    by_turn = np.lexsort((ready_at, turn, homes))
    return np.sort(by_turn[_rank_in_group(homes[by_turn]) < most])


def _rank_in_group(*keys: np.ndarray) -> np.ndarray:
    """For each entry of the sorted `keys`, count the entries before it that have the same keys."""
    places = np.arange(len(keys[0]))
    starts_group = np.logical_or.reduce([key != np.roll(key, 1) for key in keys])
    return places - np.maximum.accumulate(np.where(starts_group, places, 0))
