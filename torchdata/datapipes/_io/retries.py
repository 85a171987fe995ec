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
from http import HTTPStatus
from typing import Any, TypeVar

from torchdata.datapipes._io.redaction import Redaction, causes, public_name

T = TypeVar("T")

RETRY_VARIABLE = "TORCHDATA_RETRY_SECONDS"
_DEFAULT_RETRY_SECONDS = 60.0
# A host that has never answered is more likely mistyped than down.
_FIRST_CONTACT_SECONDS = 3.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 8.0
_LOG_EVERY_SECONDS = 10.0
_MOST_HOSTS = 4096

PHRASES = {status.value: status.phrase for status in HTTPStatus}
_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH)
# By name, so that no client library has to be imported: those of http.client, ssl, asyncio, aiohttp and botocore.
_NETWORK_ERRORS = frozenset(
    {"ConnectionError", "TimeoutError", "gaierror", "IncompleteRead", "BadStatusLine", "SSLEOFError"}
    | {"ClientConnectionError", "ClientPayloadError", "ConnectTimeoutError", "ReadTimeoutError", "IncompleteReadError"}
)

_logger = logging.getLogger("torchdata.datapipes")
# Not the global generator, whose state belongs to the user's seed.
_jitter = random.SystemRandom()
# For each host that was tried: None once it has answered, and until then the time of its first failure.
_silent_since: dict[str, float | None] = {}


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


def _retry_after(error: BaseException) -> float:
    """The seconds that the server asked us to wait, which it gives as a number or as a date."""
    # Loaded late, because it would slow down importing the package.
    from email.utils import mktime_tz, parsedate_tz

    text = str(_reply_in(error)[1].get("retry-after", "")).strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        if (date := parsedate_tz(text)) is not None:
            return mktime_tz(date) - time.time()
    return 0.0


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


class Target:
    """The file or folder that requests are about. `options` are its client's, whose secrets stay out of the log."""

    def __init__(
        self, url: object, *options: Mapping[str, Any], host: str | None = None, has_answered: bool = False
    ) -> None:
        self.name = public_name(url)
        self.redaction = Redaction(url, *options)
        self._host = host or "/".join(self.name.rpartition("::")[2].split("/")[:3])
        self._has_answered = has_answered
        self._logged_at = -math.inf

    def call(self, request: Callable[[], T]) -> T:
        """The result of `request`, repeated while it fails in a temporary way. Its last error is raised unchanged."""
        retries = Retries(self)
        while True:
            try:
                result = request()
            except Exception as error:
                if status_of(error) is not None:
                    self._answered()
                if not (is_temporary(error) and retries.pause(error)):
                    raise
            else:
                self._answered()
                return result

    def reason(self, error: BaseException) -> str:
        return self.redaction.scrub(failure_reason(error))

    def _answered(self) -> None:
        self._has_answered = True
        self._remember(None)

    def _remember(self, since: float | None) -> None:
        if len(_silent_since) >= _MOST_HOSTS:
            _silent_since.clear()
        _silent_since[self._host] = since

    def deadline(self, first_failure: float, error: BaseException) -> float:
        """When to stop repeating a request."""
        since = None if self._has_answered else _silent_since.get(self._host, first_failure)
        if since is None:
            return first_failure + retry_seconds()
        if any(isinstance(link, socket.gaierror) and link.errno == socket.EAI_NONAME for link in causes(error)):
            return -math.inf
        # Counted for the host and not for the file, so that skipping a dead host's files takes no wait for each.
        self._remember(since)
        return since + min(retry_seconds(), _FIRST_CONTACT_SECONDS)

    def log(self, error: BaseException, seconds: float) -> None:
        # In an outage, all the requests for one file fail together.
        if time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            message = "A request for %s failed: %s. Retrying for up to %.3g seconds (set by %s)."
            _logger.warning(message, self.name, self.reason(error), seconds, RETRY_VARIABLE)


class Retries:
    """One run of failures. Setting `stop` ends a pause at once."""

    def __init__(self, target: Target, stop: threading.Event | None = None) -> None:
        self._target = target
        self._stop = stop
        self._failures = 0
        self._first_failure = 0.0

    def reset(self) -> None:
        self._failures = 0

    def pause(self, error: BaseException) -> bool:
        """Wait before the next try. False means that there should be none."""
        now = time.monotonic()
        self._failures += 1
        if self._failures == 1:
            self._first_failure = now
            # A server may close a kept connection just as it is used again, which is not worth a pause or a warning.
            if isinstance(causes(error)[-1], (ConnectionResetError, BrokenPipeError)):
                return True
        left = self._target.deadline(self._first_failure, error) - now
        if left <= 0:
            return False
        self._target.log(error, left)
        longest = min(_LONGEST_PAUSE_SECONDS, retry_seconds() / 8)
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failures - 1, 16), longest) * _jitter.uniform(0.5, 1)
        return not (self._stop or threading.Event()).wait(min(pause + max(_retry_after(error), 0), left))
