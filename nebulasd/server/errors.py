"""Any failure of a request, as an HTTP status and a body in OpenAI's shape."""

import logging

from nebulasd.runtime.client import EngineError

log = logging.getLogger("nebulasd")


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        kind = "server_error" if status >= 500 else kind
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EngineError):
        return Refusal(503, str(error))
    if isinstance(error, ValueError):
        return Refusal(400, str(error))
    if isinstance(error, RecursionError):
        return Refusal(400, "the body is nested too deeply")
    log.error("a request failed", exc_info=error)
    return Refusal(500, "internal error; the server's log has the cause")
