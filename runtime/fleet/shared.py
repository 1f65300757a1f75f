"""Memory shared between processes. It is backed by memfd: it has no name, and no /dev/shm limit."""

import mmap
import os
from multiprocessing.reduction import DupFd
from typing import Any


class Fd:
    """A file descriptor that can be handed to a child process."""

    def __init__(self, number: int) -> None:
        self.number = number

    @classmethod
    def of_memory(cls) -> "Fd":
        """An empty file with no name."""
        return cls(os.memfd_create("nebulasd"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (DupFd(self.number),)

    def __del__(self, close: Any = os.close) -> None:
        close(self.number)


def _receive(duplicate: Any) -> Fd:
    return Fd(duplicate.detach())


class Arena:
    """A zeroed shared buffer, whose pages cost memory only once they are touched or pinned."""

    def __init__(self, size: int, fd: Fd | None = None) -> None:
        if fd is None:
            fd = Fd.of_memory()
            os.ftruncate(fd.number, size)
        self.fd = fd
        self.bytes = mmap.mmap(fd.number, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (len(self.bytes), self.fd)
