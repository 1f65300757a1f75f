"""Joining a Ray cluster, or starting a private one."""

import logging
import os
import threading
from concurrent.futures import Future

CONNECT_S = 15

# For a cluster that stays on this machine: it listens on loopback only, and reports no usage. Ray asks
# cloud metadata services over plain HTTP even so; a proxy on port 0 makes that fail without a packet.
PRIVATE = dict(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_worker_niceness="0",  # otherwise Ray runs the workers at a lower priority than other programs
    http_proxy="http://127.0.0.1:0",
    no_proxy="127.0.0.1,localhost",
)


def connect(address: str | None) -> None:
    """Join or start a cluster. Call it before importing Ray, which reads its environment on import."""
    if address == "local":
        os.environ.update(PRIVATE)
    import ray

    quiet = dict(logging_level=logging.ERROR, log_to_driver=False)
    if address == "local":
        ray.init("local", include_dashboard=False, **quiet)
        return
    connected: Future[None] = Future()

    def join() -> None:  # in a thread, because Ray itself goes on trying for minutes
        try:
            ray.init(address or "auto", **quiet)
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    try:
        connected.result(CONNECT_S)
    except Exception as error:
        cause = str(error) or f"no answer in {CONNECT_S} s"
        raise ValueError(
            f"cannot reach a Ray cluster at {address or 'auto'} (--ray-address): {cause}"
        ) from None
