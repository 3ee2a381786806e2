"""Repeat a request that a busy store refused or cut short."""

import errno
import logging
import re
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import TypeVar

import tenacity

T = TypeVar("T")

_logger = logging.getLogger("shardinit")

MAX_ATTEMPTS = 12
MAX_SECONDS = 330  # the hub counts requests over five minutes, and collectives wait for ten
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.02, max=10)
_BUSY = {408, 429, *range(500, 600)} - {501, 505}
# By name, because each store has an HTTP client of its own, and none of them need be installed.
_CUT_ANSWERS = {
    *("ConnectionResetError", "ConnectionAbortedError", "IncompleteRead", "TimeoutError"),
    *("ClientPayloadError", "ServerDisconnectedError"),  # aiohttp
    *("ReadError", "ReadTimeout", "RemoteProtocolError", "ChunkedEncodingError"),  # httpx, requests
    *("IncompleteReadError", "ReadTimeoutError", "ResponseStreamingError"),  # botocore
}


def retried(
    request: Callable[[], T], name: str, only: Callable[[BaseException], bool] = lambda _: True
) -> T:
    """Return `request()`, repeated while `is_transient`. The last error is raised as it is.

    Each retry is logged with `name`, which must hold no secret. `only` narrows which errors count.
    """

    def log(state: tenacity.RetryCallState) -> None:
        error, pause = _error_of(state), state.upcoming_sleep
        level = logging.WARNING if pause >= 5 else logging.INFO
        reason = status_of(error) or type(error).__name__  # its text may show a signed URL
        _logger.log(level, "Asking for %s again in %.2f s, after %s", name, pause, reason)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: is_transient(error) and only(error)),
        wait=lambda state: retry_after(_error_of(state)) + _BACKOFF(state),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS) | tenacity.stop_before_delay(MAX_SECONDS),
        before_sleep=log,
        reraise=True,
    )(request)


def is_transient(error: BaseException) -> bool:
    """Return whether the store was busy, or broke off its answer."""
    return _is_cut(error) or status_of(error) in _BUSY


def _is_cut(error: BaseException) -> bool:
    while isinstance(error, FileNotFoundError) and error.__cause__:  # as fsspec wraps any failure
        error = error.__cause__
    is_reset = isinstance(error, OSError) and error.errno in (errno.ECONNRESET, errno.EPIPE)
    return is_reset or any(kind.__name__ in _CUT_ANSWERS for kind in type(error).__mro__)


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status, from wherever aiohttp, the hub, Azure, S3 or GCS keeps it."""
    if _is_cut(error):  # aiohttp gives these a code of 400, which no server sent
        return None
    for each in _with_causes(error):
        response = getattr(each, "response", None)
        found = [
            getattr(each, "status", None) or getattr(each, "code", None),
            *(getattr(owner, "status_code", None) for owner in (each, response)),
        ]
        if isinstance(response, dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        for status in found:
            if isinstance(status, int) and HTTPStatus.BAD_REQUEST <= status < 600:
                return status
    return None


def retry_after(error: BaseException) -> float:
    """Return the seconds that the store asked us to wait, or 0."""
    for each in _with_causes(error):
        headers = getattr(getattr(each, "response", each), "headers", None) or {}
        text = str(headers.get("Retry-After", "")).strip()
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            return float(text)
        if date := parsedate_tz(text):
            return max(0.0, mktime_tz(date) - time.time())
        if used_up := re.search(r"r=0;\s*t=([0-9]+)", headers.get("RateLimit", "")):  # the hub's
            return float(used_up[1])
    return 0.0


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _error_of(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error
