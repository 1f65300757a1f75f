"""Maps every failure of a request to a `Refusal`: an HTTP status and a message."""

import logging

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError

from nebulasd.checks import BadField, TooLong
from nebulasd.runtime.client import EngineError

log = logging.getLogger("nebulasd")
http_log = logging.getLogger("nebulasd.http")  # aiohttp logs here


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.code = code
        self.param = param


def openai_error(refusal: Refusal) -> dict[str, object]:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = "server_error" if refusal.status >= 500 else kinds.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def busy(message: str) -> Refusal:
    return Refusal(429, message, headers={"Retry-After": "1"})


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EngineError):
        return Refusal(503, str(error))
    if isinstance(error, BadField):
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        return Refusal(400, str(error), code=code, param=error.field)
    if isinstance(error, ValueError):
        return Refusal(400, str(error))
    if isinstance(error, RecursionError):
        return Refusal(400, "the body is nested too deeply")
    log.error("a request failed", exc_info=error)
    return Refusal(500, "internal error; the server's log has the cause")


def _without_the_request(record: logging.LogRecord) -> bool:
    """Strip the details from logged HTTP parse errors, since they quote a line that may hold an API key."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError | RequestPayloadError):
        record.msg = f"{record.getMessage()}: it is not valid HTTP ({type(error).__name__})"
        record.args = record.exc_info = None
    return True


http_log.addFilter(_without_the_request)
