"""Files over HTTP: GET requests whose bodies are whole and whose errors hold no credentials."""

import io
import os
import re
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from torchdata.datapipes._io.content_encoding import decoded, is_encoded
from torchdata.datapipes._io.download import FileChanged, RemoteFile, Reply
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.redaction import Redaction, error_like, public_name
from torchdata.datapipes._io.remote_sources import RemoteSource, SequentialSource, block_bytes, opened_source
from torchdata.datapipes._io.retries import PHRASES, Target, failure_reason, status_of

DEFAULT_TIMEOUT_SECONDS = 60
_CONNECT_TIMEOUT_SECONDS = 10
_KEPT_CONNECTIONS = 64
# What servers answer to a range of an empty file, or to a Range header that they do not take.
_RANGE_REFUSALS = (400, 405, 406, 416, 501)


class _Connections:
    """A session, closed when the last pass or stream that uses it is gone."""

    def __init__(self) -> None:
        import requests

        self.session = session = requests.Session()
        # A server that compresses on the fly tells no length and cannot resume.
        session.headers["Accept-Encoding"] = "identity"
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_KEPT_CONNECTIONS))
        weakref.finalize(self, _close_session, session, os.getpid()).atexit = False


def _close_session(session: Any, pid: int) -> None:
    if pid == os.getpid():
        session.close()


class HttpClient:
    """Opens URLs over shared connections. `options` are those of `requests.get`."""

    def __init__(self, timeout: Any, options: Mapping[str, Any]) -> None:
        if timeout is None:
            timeout = (min(_CONNECT_TIMEOUT_SECONDS, DEFAULT_TIMEOUT_SECONDS), DEFAULT_TIMEOUT_SECONDS)
        self._options = {**options, "timeout": timeout, "stream": True}
        self._connections = PerProcess(_Connections)

    def get(self, url: str, headers: Mapping[str, str] | None = None) -> Any:
        """A successful response whose body is unread."""
        with _RequestErrors(url, self._options):
            return Target(url, self._options).call(partial(self._get_once, url, headers or {}))

    def open(self, url: str, *, probe: bool = False) -> RemoteSource:
        """The file at `url`. The first request asks for its first block, or with `probe` for one byte."""
        given = {name.lower() for name in self._options.get("headers") or ()}
        first_bytes = None if given & {"range", "accept-encoding"} else 1 if probe else block_bytes()
        if first_bytes is not None:
            try:
                response = self.get(url, {"Range": f"bytes=0-{first_bytes - 1}"})
            except OSError as error:
                if status_of(error) not in _RANGE_REFUSALS:
                    raise
            else:
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    return self.body(url, response)
                first = _reply(response.raw)
                # A stream's ranges must be provably of one version. Otherwise one connection is safer.
                if first is not None and first.start == 0 and first.size is not None:
                    provable = probe or first.version is not None or first.stop == first.size
                    if provable and not is_encoded(_encoding(response.raw)):
                        file = _remote_file(self._target(url), response.raw, first, _Again(self, url, response))
                        return opened_source(file, first)
                response.close()
        return self.body(url, self.get(url))

    def body(self, url: str, response: Any) -> RemoteSource:
        """The decoded body of a response of `get`, over one connection at a time."""
        return resumable_body(self._target(url), response.raw, _Again(self, url, response))

    def _target(self, url: str) -> Target:
        return Target(url, self._options, has_answered=True)

    def _get_once(self, url: str, headers: Mapping[str, str]) -> Any:
        options = {**self._options, "headers": {**(self._options.get("headers") or {}), **headers}}
        return _checked(url, self._connections().session.get(url, **options))

    def _send_again(self, request: Any, headers: Mapping[str, str]) -> Any:
        request = request.copy()
        for name in ("Range", "If-Range"):
            request.headers.pop(name, None)
        request.headers.update(headers)
        session, options = self._connections().session, self._options
        proxies = dict(options.get("proxies") or {})
        settings = session.merge_environment_settings(
            request.url, proxies, True, options.get("verify"), options.get("cert")
        )
        return _checked(request.url, session.send(request, timeout=options["timeout"], **settings))


class _Again:
    """Repeats a request with other headers, straight at the place that it was redirected to while that works.

    That saves a round trip and the first server's rate limit, and keeps all ranges on one mirror.
    """

    def __init__(self, client: HttpClient, url: str, response: Any) -> None:
        self._client, self._url = client, url
        self._redirected = response.request if response.history else None

    def __call__(self, headers: dict[str, str]) -> Any:
        if (request := self._redirected) is not None:
            # A signed address expires.
            with suppress(OSError):
                return self._client._send_again(request, headers).raw
        self._redirected = None
        response = self._client._get_once(self._url, headers)
        self._redirected = response.request if response.history else None
        return response.raw


def _checked(url: str, response: Any) -> Any:
    import requests

    status = response.status_code
    if status < 300:
        return response
    response.close()
    # Callers look at `error.response.status_code`. The real response holds the request and its headers.
    bare = requests.Response()
    bare.status_code, bare.reason, bare.url = status, PHRASES.get(status, ""), public_name(url)
    if "Retry-After" in response.headers:
        bare.headers["Retry-After"] = response.headers["Retry-After"]
    side = "Server Error" if status >= 500 else "Client Error" if status >= 400 else "Redirect"
    raise requests.HTTPError(f"{status} {side}: {bare.reason} for url: {bare.url}", response=bare)


class _RequestErrors(Redaction):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._name = public_name(url if "://" in url else re.sub(r"(?s)^[^/]*@|\?.*", "", url))

    def replacement(self, error: Exception) -> Exception | None:
        import requests

        if isinstance(error, requests.HTTPError) and error.request is None:
            return None
        reason = type(error).__name__ if isinstance(error, requests.TooManyRedirects) else failure_reason(error)
        if reason == "timed out":
            reason += ". Raise `timeout` if the server is slow"
        elif isinstance(error, requests.RequestException) and isinstance(error, ValueError):
            reason += ". Check that the URL starts with http:// or https://, and that the headers are valid"
        elif not hasattr(error, "request") and not type(error).__module__.startswith("urllib3"):
            # Not from the network: a wrong argument, say.
            reason = self.scrub(str(error)).rstrip(".")
        return error_like(error, f"Cannot fetch {self._name}: {reason}.")


def resumable_body(target: Target, response: Any, get: Callable[[dict[str, str]], Any]) -> RemoteSource:
    """The decoded body of a urllib3 response. `get(headers)` repeats its request once, with more headers."""
    first = _reply(response) or Reply(response, 0, None, None, None)
    if first.stop is None:
        file = _remote_file(target, response, first, get)
    else:
        # The user has asked for a range, which then is the file.
        base, length = first.start, first.stop - first.start
        whole = _remote_file(target, response, first, get)

        def get_part(start: int, stop: int | None) -> Reply:
            reply = whole.get(base + start, base + length)
            end = None if reply.stop is None else reply.stop - base
            return reply._replace(start=reply.start - base, stop=end, size=None)

        file = RemoteFile(target, get_part, length, first.version)
        first = Reply(response, 0, length, length, first.version)
    encoding = _encoding(response)
    decode = partial(decoded, header=encoding, name=target.name) if is_encoded(encoding) else None
    return SequentialSource(file, first, decode)


def _remote_file(target: Target, response: Any, first: Reply, get: Callable[[dict[str, str]], Any]) -> RemoteFile:
    size, version, encoding = first.size, first.version, _encoding(response)

    def get_range(start: int, stop: int | None) -> Reply:
        headers = {"Range": f"bytes={start}-{'' if stop in (None, size) else stop - 1}"}  # type: ignore[operator]
        try:
            # With a date in If-Range, servers may send the whole file although it has not changed.
            response = get({**headers, "If-Range": version} if version and version.startswith('"') else headers)
        except OSError as error:
            if status_of(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            # The file ends here, which the download holds against the size that it knows.
            return Reply(io.BytesIO(), start, start, start, None)
        reply = _reply(response)
        if reply is None or _encoding(response) != encoding:
            response.close()
            raise FileChanged if reply else ConnectionError(0, "the server's Content-Range is not valid")
        return reply

    return RemoteFile(target, get_range, size, version)


def _reply(response: Any) -> Reply | None:
    """What a urllib3 response holds, or None if it does not say which range that is."""
    etag = response.headers.get("ETag")
    # A weak tag does not promise the same bytes.
    version = response.headers.get("Last-Modified") if etag is None else None if etag.startswith("W/") else etag
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        return Reply(response, 0, None, response.length_remaining, version)
    span = content_range(response.headers.get("Content-Range", ""))
    return None if span is None else Reply(response, *span, version)


def content_range(header: str) -> tuple[int, int, int | None] | None:
    """The start, the stop and the file's size in a Content-Range header."""
    match = re.fullmatch(r"(?i)bytes[ =](\d+)-(\d+)/(\d+|\*)", header.strip())
    if match is None:
        return None
    start, stop, size = int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])
    # Some servers repeat the range that was asked for, even beyond the end.
    stop = stop if size is None else min(stop, size)
    return (start, stop, size) if start < stop else None


def _encoding(response: Any) -> str:
    return str(response.headers.get("Content-Encoding", ""))
