"""The request log, and `Visit`: the id, token counts and times of one HTTP request."""

import json
import logging
import re
import secrets
import select
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from nebulasd.output import Output
from nebulasd.server.access import Caller
from nebulasd.server.calls.errors import Refusal
from nebulasd.server.metrics import Metrics, Stopwatch

CLIENT_LEFT = 499  # the status in the log of a request whose client has gone
# An error message is cut at the first match before it is logged, since the rest may quote the client's text.
_QUOTATION = re.compile(r"""(?<!\w)['"]|, not |: |\n""")

request_log = logging.getLogger("nebulasd.requests")


class Visit:
    def __init__(self, route: str, id_prefix: str, metrics: Metrics) -> None:
        """`route` is the route's pattern and not the path, which is client text and must not be logged."""
        self.id = id_prefix + secrets.token_hex(16)
        self.route = route
        self.stopwatch = Stopwatch(metrics)
        self.headers = {"X-Request-Id": self.id}  # to add to the reply
        self.caller = Caller()
        self.outputs: list[Output] = []
        self.ignored: tuple[str, ...] = ()  # unknown fields of the body that were ignored
        self.refusal: Refusal | None = None

    def log(self, status: int) -> None:
        if request_log.isEnabledFor(logging.INFO):
            fields = {"id": self.id, "route": self.route, "status": status, **self._counts()}
            if (first := self.stopwatch.first_token) is not None:
                fields["first_token_s"] = f"{first - self.stopwatch.arrival:.3f}"
            fields["total_s"] = f"{time.monotonic() - self.stopwatch.arrival:.3f}"
            if self.ignored:
                fields["ignored"] = json.dumps(",".join(self.ignored)[:200])
            if self.refusal and self.route != "none":  # an unknown route's error quotes the path
                fields["reason"] = json.dumps(_QUOTATION.split(str(self.refusal), 1)[0][:200].strip())
            request_log.info("%s", " ".join(f"{name}={value}" for name, value in fields.items()))

    def _counts(self) -> dict[str, object]:
        if not self.outputs:
            return {}
        firsts = self.outputs[:: self.outputs[0].params.n]
        stats = [output.result.stats for output in self.outputs if output.result]
        endings = {output.result.finish_reason if output.result else "abort" for output in self.outputs}
        return {
            "choices": len(self.outputs),
            "finish": ",".join(sorted(endings)),
            "prompt_tokens": sum(len(output.request.prompt) for output in firsts),
            "cached_tokens": sum(output.result.stats.cached_tokens for output in firsts if output.result),
            "output_tokens": self.stopwatch.tokens,
            "drafted": sum(each.drafted for each in stats),
            "accepted": sum(each.accepted for each in stats),
        }


class _NeverWaiting(logging.StreamHandler):
    """Drops log lines while the stream is a full pipe, since a blocked event loop would stall all clients."""

    dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._is_full():
            self.dropped += 1
            return
        if self.dropped:
            record.msg += f" dropped_lines={self.dropped}"
            self.dropped = 0
        super().emit(record)

    def _is_full(self) -> bool:
        try:
            return not select.select([], [self.stream], [], 0)[1]
        except (OSError, ValueError):  # the stream has no file descriptor
            return False


@contextmanager
def logging_requests() -> Iterator[None]:
    handler = _NeverWaiting(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    request_log.addHandler(handler)
    request_log.setLevel(logging.INFO)
    request_log.propagate = False
    try:
        yield
    finally:
        request_log.removeHandler(handler)
        request_log.setLevel(logging.NOTSET)
        request_log.propagate = True
