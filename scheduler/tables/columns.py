"""Tables whose columns are NumPy arrays, with one row for each request."""

import numpy as np
from numpy.typing import DTypeLike

NONE = -1


def column(blank: object, dtype: DTypeLike = np.int32) -> np.ndarray:
    """Declares a column in the body of a `Columns`, with the value of an unused row."""
    return np.full(1, blank, dtype)


class Columns:
    def __init__(self) -> None:
        declared = {name: getattr(type(self), name) for name in dir(type(self))}
        self._blanks = {name: blank for name, blank in declared.items() if isinstance(blank, np.ndarray)}
        for name, blank in self._blanks.items():
            setattr(self, name, blank[:0])

    def grow(self, size: int, view: "Columns") -> None:
        """Extend every column to `size` rows, and give `view` the columns that it declares, read-only.

        The old arrays stay valid memory, but no longer follow the table.
        """
        for name, blank in self._blanks.items():
            old = getattr(self, name)
            setattr(self, name, np.concatenate([old, blank.repeat(size - len(old), 0)], dtype=blank.dtype))
        for name in view._blanks:
            setattr(view, name, getattr(self, name).view())
            getattr(view, name).flags.writeable = False

    def clear(self, row: int) -> None:
        for name, blank in self._blanks.items():
            getattr(self, name)[row] = blank[0]
