"""The one retry policy of every store: which failures pass, how long to wait for that, and what to log."""

import errno
import logging
import math
import os
import random
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any, TypeVar

from torchdata.datapipes._io.redaction import Redaction, causes, shown

T = TypeVar("T")

RETRY_VARIABLE = "TORCHDATA_RETRY_SECONDS"
_DEFAULT_RETRY_SECONDS = 60.0
# A host that has never answered is more likely mistyped than down.
_FIRST_CONTACT_SECONDS = 3.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 8.0
_LOG_EVERY_SECONDS = 10.0
_MOST_HOSTS = 4096
# The Hugging Face Hub renews its limits this often. Waiting for that does not count as an outage.
_RATE_LIMIT_SECONDS = 300

PHRASES = {status.value: status.phrase for status in HTTPStatus}
_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH)
# By name, so that no client has to be imported: those of http.client, ssl, asyncio, aiohttp, botocore and Azure.
_NETWORK_ERRORS = frozenset(
    {"ConnectionError", "TimeoutError", "gaierror", "IncompleteRead", "BadStatusLine", "SSLEOFError"}
    | {"ClientConnectionError", "ClientPayloadError", "ConnectTimeoutError", "ReadTimeoutError", "IncompleteReadError"}
    | {"HTTPClientError", "ServiceRequestError", "ServiceResponseError"}
)

_logger = logging.getLogger("torchdata.datapipes")
# Not the global generator, whose state belongs to the user's seed.
_jitter = random.SystemRandom()
# For each host that was tried: None once it has answered, and until then the time of its first failure.
_silent_since: dict[str, float | None] = {}
# In a thread that reads ahead, an event that is set once nobody wants its results.
unwanted: ContextVar[threading.Event | None] = ContextVar("unwanted", default=None)


def retry_seconds() -> float:
    """For how long after its first failure a request is repeated. 0 turns retries off."""
    text = os.environ.get(RETRY_VARIABLE, "").strip()
    with suppress(ValueError):
        if 0 <= (seconds := float(text or _DEFAULT_RETRY_SECONDS)) < math.inf:
            return seconds
    raise ValueError(f"{RETRY_VARIABLE} must be a number of seconds, or 0 for no retries, but it is {text!r}.")


def _reply_in(error: BaseException) -> tuple[int | None, Mapping[str, Any]]:
    """The status and headers of the HTTP reply that caused `error`, wherever its library keeps them."""
    for link in causes(error):
        holder = link if getattr(link, "response", None) is None else link.response  # type: ignore[attr-defined]
        if isinstance(holder, dict):
            metadata = holder.get("ResponseMetadata", {})
            status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
        else:
            status = next(filter(None, (getattr(holder, name, None) for name in ("status_code", "status", "code"))), 0)
            headers = getattr(holder, "headers", None)
        if isinstance(status, int) and 300 <= status < 600:
            return status, headers if hasattr(headers, "get") else {}  # type: ignore[return-value]
    return None, {}


def status_of(error: BaseException) -> int | None:
    return _reply_in(error)[0]


def is_temporary(error: BaseException) -> bool:
    """Whether the same request may succeed later."""
    if (status := status_of(error)) is not None:
        return status in (408, 429) or (status >= 500 and status not in (501, 505))
    chain = causes(error)
    names = {cls.__name__ for link in chain for cls in type(link).__mro__}
    if isinstance(error, (FileNotFoundError, PermissionError)) or "SSLCertVerificationError" in names:
        return False
    return bool(names & _NETWORK_ERRORS) or any(getattr(link, "errno", None) in _NETWORK_ERRNOS for link in chain)


def file_error(error: BaseException) -> type[OSError] | None:
    """Python's own error for a reply that means a missing or a forbidden file."""
    # gcsfs tells a refusal only by this word.
    status = 403 if str(error).startswith("Forbidden") else status_of(error)
    return PermissionError if status in (401, 403) else FileNotFoundError if status in (404, 410) else None


def failure_reason(error: BaseException) -> str:
    """Why a request failed, in words that do not quote the request."""
    if (status := status_of(error)) is not None:
        return f"{status} {PHRASES.get(status, '')}".strip()
    chain = causes(error)
    if any(isinstance(link, TimeoutError) for link in chain):
        return "timed out"
    root = chain[-1]
    if type(root).__name__ in ("IncompleteRead", "IncompleteReadError"):
        return "the connection ended early"
    return root.strerror if isinstance(root, OSError) and isinstance(root.strerror, str) else type(error).__name__


class Target(Redaction):
    """The file or folder that requests are about. Their errors lose the credentials in `url` and `options`."""

    def __init__(self, url: object, *options: Mapping[str, Any], host: str | None = None) -> None:
        super().__init__(url, *options)
        self.name = shown(url)
        self.host = host or "/".join(self.name.rpartition("::")[2].split("/")[:3])
        self.logged_at, self.has_answered = -math.inf, False
        if len(_silent_since) > _MOST_HOSTS:
            _silent_since.clear()

    def call(self, request: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """The result of `request`, which is repeated while it fails in a way that may pass."""
        retries = Retries(self, threading.Event())
        with self:
            while True:
                try:
                    result = request(*arguments, **options)
                except Exception as error:
                    if status_of(error) is not None:
                        _silent_since[self.host] = None
                    if not (is_temporary(error) and retries.pause(error)):
                        raise
                else:
                    _silent_since[self.host], self.has_answered = None, True
                    return result

    def reason(self, error: BaseException) -> str:
        return self.scrub(failure_reason(error))


class Retries:
    """One run of failures. Setting `stop` ends a pause at once."""

    def __init__(self, target: Target, stop: threading.Event) -> None:
        self._target, self._stop = target, stop
        self.failures, self.has_failed = 0, False

    def pause(self, error: BaseException) -> bool:
        """Wait before the next try. False means that there should be none."""
        target, seconds, now = self._target, retry_seconds(), time.monotonic()
        self.failures, self.has_failed = self.failures + 1, True
        if self.failures == 1:
            self._first_failure = now
            # A server may close a kept connection just as it is used again, which is not worth a pause or a warning.
            if isinstance(causes(error)[-1], (ConnectionResetError, BrokenPipeError)):
                return True
        asked, is_rate_limit = _asked_pause(_reply_in(error)[1])
        left = self._first_failure + seconds - now + (_RATE_LIMIT_SECONDS if is_rate_limit and seconds else 0)
        # Counted for the host and not for the file, so that skipping a dead host's files takes no wait for each.
        if not target.has_answered and (since := _silent_since.setdefault(target.host, now)) is not None:
            is_unknown = any(getattr(link, "errno", None) == socket.EAI_NONAME for link in causes(error))
            left = 0 if is_unknown else min(left, since + _FIRST_CONTACT_SECONDS - now)
        if left <= 0 or ((is_unwanted := unwanted.get()) and is_unwanted.is_set()):
            return False
        # In an outage, all the requests for one file fail together.
        if now - target.logged_at >= _LOG_EVERY_SECONDS:
            target.logged_at = now
            message = "A request for %s failed: %s. Retrying for up to %.3g seconds (set by %s)."
            _logger.warning(message, target.name, target.reason(error), left, RETRY_VARIABLE)
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(self.failures - 1, 16), _LONGEST_PAUSE_SECONDS, seconds / 8)
        return not self._stop.wait(min(pause * _jitter.uniform(0.5, 1) + asked, left))


def _asked_pause(headers: Mapping[str, Any]) -> tuple[float, bool]:
    """The seconds that a reply asks us to wait, and whether that is until a spent rate limit is renewed."""
    import urllib3

    if spent := re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("ratelimit", "")):
        return int(spent[1]), True
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(headers.get("retry-after", "0")), False
    return 0, False
