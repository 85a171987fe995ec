"""Files over HTTP, through requests, with errors that hold no credentials."""

import re
from collections.abc import Mapping
from typing import Any

from torchdata.datapipes._io.download import RemoteFile, Reply
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.redaction import error_like
from torchdata.datapipes._io.retries import PHRASES, Target, failure_reason, status_of

DEFAULT_TIMEOUT_SECONDS = 60
CONNECT_TIMEOUT_SECONDS = 10
KEPT_CONNECTIONS = 80
# Other values of Content-Encoding, such as "utf-8" or "aws-chunked", are labels that do not change the bytes.
_ENCODINGS = frozenset({"gzip", "x-gzip", "deflate", "zstd", "br", "compress", "x-compress"})
# What servers answer to a range beyond the end, or to a Range header that they do not take.
_RANGE_REFUSALS = (400, 405, 406, 416, 501)
# Servers behind one name may each give their copy of a file another ETag. A new connection may reach the right one.
_TRIES_FOR_A_REPLICA = 32


def new_session() -> Any:
    import requests

    session = requests.Session()
    # A server that compresses on the fly tells no length and cannot resume.
    session.headers["Accept-Encoding"] = "identity"
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=KEPT_CONNECTIONS))
    # The hook is told what requests has made of the options and the environment. A user's `hooks` replace it.
    session.hooks["response"].append(lambda response, **settings: setattr(response, "settings", settings))
    return session


class HttpFile(RemoteFile):
    """The file at `url`. `options` are those of `requests.get`, and files with one `session` share connections."""

    def __init__(self, url: str, options: Mapping[str, Any], session: PerProcess[Any] | None = None) -> None:
        super().__init__(_HttpTarget(url, options))
        timeout = options.get("timeout") or (CONNECT_TIMEOUT_SECONDS, DEFAULT_TIMEOUT_SECONDS)
        self._url, self._options = url, {**options, "timeout": timeout, "stream": True}
        self._session = session or PerProcess(new_session)
        self._headers = dict(options.get("headers") or {})
        # The last request that reached the file, with its settings and whether it was redirected. The file's copies
        # share it. Sending it again saves a redirect's round trip and rate limit, and half of a request's CPU time.
        self._route: list[tuple[Any, dict[str, Any], bool] | None] = [None]

    def request(self, start: int, stop: int | None) -> Reply:
        for _ in range(_TRIES_FOR_A_REPLICA - 1):
            reply = self._request(start, stop)
            if self.version in (None, reply.version) or self.size not in (None, reply.size):
                return reply
            reply.body.close()
        return self._request(start, stop)

    def _request(self, start: int, stop: int | None) -> Reply:
        # A range that the user asks for is the whole file here.
        if (start or stop) and "range" not in map(str.lower, self._headers):
            try:
                body = self.body({"Range": f"bytes={start}-{'' if stop is None else stop - 1}"})
            except Exception as error:
                if status_of(error) not in _RANGE_REFUSALS:
                    raise
            else:
                if body.status != 206:
                    return reply_of(body)
                if span := _content_range(body.headers.get("Content-Range", "")):
                    return reply_of(body)._replace(start=span[0], stop=span[1], size=span[2])
                body.close()
        return reply_of(self.body({}))

    def body(self, headers: dict[str, str]) -> Any:
        """urllib3's response to one GET request with these further headers."""
        return self.get(headers).raw

    def get(self, headers: dict[str, str]) -> Any:
        session = self._session()
        if headers and (route := self._route[0]) is not None:
            request, settings, is_redirected = route
            try:
                (request := request.copy()).headers.update(headers)
                return self._checked(session.get_adapter(request.url).send(request, **settings))
            except OSError as error:
                self._route[0] = None
                # A signed address that a redirect led to may have expired, or the file may have moved.
                if not (is_redirected or status_of(error) in range(300, 400)):
                    raise
        response = self._checked(session.get(self._url, **{**self._options, "headers": {**self._headers, **headers}}))
        # A request that a function signs, or that a new cookie belongs in, cannot be sent again as it is.
        is_final = response.history or not (callable(self._options.get("auth")) or "Set-Cookie" in response.headers)
        if is_final and hasattr(response, "settings"):
            self._route[0] = response.request, response.settings, bool(response.history)
        return response

    def _checked(self, response: Any) -> Any:
        import requests

        if (status := response.status_code) < 300:
            return response
        response.close()
        # Callers look at `error.response.status_code`. The real response holds the request and its headers.
        bare = requests.Response()
        bare.status_code, bare.reason, bare.url = status, PHRASES.get(status, ""), self.target.name
        bare.headers.update(pair for pair in response.headers.lower_items() if pair[0] in ("retry-after", "ratelimit"))
        side = "Server Error" if status >= 500 else "Client Error" if status >= 400 else "Redirect"
        raise requests.HTTPError(f"{status} {side}: {bare.reason} for url: {bare.url}", response=bare)


class _HttpTarget(Target):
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
            # It is not from the network, but from a wrong argument, say.
            reason = self.scrub(str(error)).rstrip(".")
        name = self.name if "://" in self.name else re.sub(r"(?s)^[^/]*@|\?.*", "", self.name)
        return error_like(error, f"Cannot fetch {name}: {reason}.")


def reply_of(body: Any) -> Reply:
    """urllib3's response, taken as the whole file."""
    etag = body.headers.get("ETag")
    # A weak tag does not promise the same bytes.
    version = body.headers.get("Last-Modified") if etag is None else None if etag.startswith("W/") else etag
    encodings = body.headers.get("Content-Encoding", "").lower().replace(" ", "").split(",")
    return Reply(body, 0, None, body.length_remaining, version, tuple(filter(_ENCODINGS.__contains__, encodings)))


def _content_range(header: str) -> tuple[int, int, int | None] | None:
    """The start, the stop and the file's size in a Content-Range header."""
    if (match := re.fullmatch(r"(?i)bytes[ =](\d+)-(\d+)/(\d+|\*)", header.strip())) is None:
        return None
    start, stop, size = int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])
    # Some servers repeat the range that was asked for, even beyond the end.
    stop = stop if size is None else min(stop, size)
    return (start, stop, size) if start < stop else None
