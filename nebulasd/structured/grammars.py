"""Compiles `StructuredOutputsParams`, in a separate process, into a grammar that is safe to give a worker."""

import functools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path

from nebulasd import checks
from nebulasd.model.checkpoint.hub import fetch_tokenizer
from nebulasd.model.step.grammar import Vocabulary, digest_of
from nebulasd.structured.params import FIELD, StructuredOutputsParams


def require_llguidance(purpose: str) -> None:
    if not find_spec("llguidance"):
        raise ValueError(f"{purpose} needs llguidance; install NebulaSD with its `structured` extra")


class GrammarCompiler:
    """A thread-safe client of the checking process (`grammar_check.py`), which starts on first use."""

    def __init__(self, tokenizer: tuple[str, str | None], vocab_size: int, end_ids: Sequence[int]) -> None:
        """`tokenizer` is a name and a revision."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        self._ask = functools.lru_cache(256)(self._ask_process)

    def compile(self, params: StructuredOutputsParams, thinking: str | None, tenant: bytes) -> str:
        """Return the text for `Request.grammar`. `thinking` is the result of `thinking_rules`."""
        with checks.blaming(FIELD):
            reply = self._ask(*params.source(), thinking, tenant)
        if isinstance(reply, ValueError):
            raise checks.bad(FIELD, f"cannot be used: {reply}")
        return reply

    def close(self) -> None:
        if self._process and os.getpid() == self._owner:
            self._control_socket.close()
            self._process.kill()
            self._process.wait()

    def _ask_process(self, kind: str, text: str, thinking: str | None, tenant: bytes) -> str | ValueError:
        ours, theirs = Pipe()
        with ours:
            try:
                with theirs, self._lock:
                    if not self._process or self._process.poll() is not None:
                        self._start()
                    socket.send_fds(self._control_socket, [b"?"], [theirs.fileno()])
                ours.send((kind, text, thinking, tenant))
                return ours.recv()
            except (EOFError, OSError) as error:
                raise RuntimeError(f"the process that checks grammars failed: {error!r}") from None

    def _start(self) -> None:
        heading = self._heading
        self.close()
        self._control_socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).absolute().parents[2])]
        threads = dict(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")  # no threads: it forks
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nebulasd.structured.grammar_check", heading],
                env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(paths)},
                stdin=theirs.fileno(),
                stdout=2,
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )

    @functools.cached_property
    def _heading(self) -> str:
        name = self._tokenizer[0]
        require_llguidance(FIELD)
        if not self._end_ids:
            raise ValueError(f"{FIELD} needs an end token, and the target names none")
        file = Path(fetch_tokenizer(*self._tokenizer), "tokenizer.json").absolute()
        if not file.is_file():
            raise ValueError(f"{FIELD} needs a tokenizer.json, and {name} has none")
        ends = sorted(set(self._end_ids))
        return Vocabulary(
            str(file.parent), name, digest_of(file.read_bytes()), self._vocab_size, ends
        ).heading()
