"""GET requests whose bodies are whole and whose errors hold no credentials."""

import io
import re
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from torchdata.datapipes._io.redaction import Redaction, causes, error_like, public_name
from torchdata.datapipes.iter.storage.content_encoding import decoded
from torchdata.datapipes.iter.storage.download import CannotResume, ChunkStream, Download, Reply, failure_reason

DEFAULT_TIMEOUT_SECONDS = 60
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class HttpClient:
    """The connections of one pass. `options` are those of `requests.get`."""

    def __init__(self, timeout: Any, options: Mapping[str, Any]) -> None:
        import requests

        self._requests = requests
        self._session = requests.Session()
        # A server that compresses on the fly tells no length and cannot resume.
        self._session.headers["Accept-Encoding"] = "identity"
        self._options = {**options, "timeout": DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout, "stream": True}

    def close(self) -> None:
        self._session.close()

    def get(self, url: str, extra_headers: Mapping[str, str] | None = None) -> Any:
        """A successful response whose body is unread."""
        options = {**self._options, "headers": {**(self._options.get("headers") or {}), **(extra_headers or {})}}
        with _RequestErrors(url, self._options):
            try:
                response = self._session.get(url, **options)
            except self._requests.ConnectionError as error:
                # A server may close a kept connection just as it is used again.
                if not isinstance(causes(error)[-1], (ConnectionResetError, BrokenPipeError)):
                    raise
                response = self._session.get(url, **options)
        if response.status_code >= 300:
            response.close()
            raise self._status_error(url, response.status_code)
        return response

    def body(self, url: str, response: Any) -> io.BufferedReader:
        return resumable_body(public_name(url), response.raw, lambda headers: self.get(url, headers).raw)

    def _status_error(self, url: str, status: int) -> Exception:
        # Callers look at `error.response.status_code`. The real response holds the request and its headers.
        bare = self._requests.Response()
        bare.status_code, bare.reason, bare.url = status, _PHRASES.get(status, ""), public_name(url)
        side = "Server Error" if status >= 500 else "Client Error" if status >= 400 else "Redirect"
        return self._requests.HTTPError(f"{status} {side}: {bare.reason} for url: {bare.url}", response=bare)


class _RequestErrors(Redaction):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._name = public_name(url if "://" in url else re.sub(r"(?s)^[^/]*@|\?.*", "", url))

    def replacement(self, error: Exception) -> Exception:
        reason = failure_reason(error)
        if reason == "timed out":
            reason += ". Raise `timeout` if the server is slow"
        elif isinstance(error, ValueError):
            reason += ". Check that the URL starts with http:// or https://, and that the headers are valid"
        elif not hasattr(error, "request"):
            # Not from the network: a wrong argument, say.
            reason = self.scrub(str(error))
        return error_like(error, f"Cannot fetch {self._name}: {reason}.")


def resumable_body(name: str, first: Any, get: Callable[[dict[str, str]], Any]) -> io.BufferedReader:
    """The decoded body of the urllib3 response `first`. `get(headers)` repeats its request with more headers."""
    # The user may have asked for a range.
    base, last, _ = _content_range(first) or (0, "", None)
    version = _version(first.headers)
    encoding = first.headers.get("Content-Encoding", "")

    def resume(offset: int) -> Reply:
        headers = {"Range": f"bytes={base + offset}-{last}"}
        response = get(headers if version is None else {**headers, "If-Range": version})
        start, _, total = _content_range(response) or (None, "", None)
        if start == base + offset and response.headers.get("Content-Encoding", "") == encoding:
            return Reply(response, total if last == "" else None, _version(response.headers))
        response.close()
        changed = version is not None and _version(response.headers) not in (None, version)
        raise CannotResume("the file has changed on the server" if changed else "the server does not serve ranges")

    download = Download(name, Reply(first, first.length_remaining, version), resume)
    try:
        chunks = decoded(iter(download), encoding, name)
    except OSError:
        download.close()
        raise
    return io.BufferedReader(ChunkStream(name, chunks, download.close), 1 << 16)


def _content_range(response: Any) -> tuple[int, str, int | None] | None:
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
    if response.status != HTTPStatus.PARTIAL_CONTENT or match is None:
        return None
    return int(match[1]), match[2], None if match[3] == "*" else int(match[3])


def _version(headers: Mapping[str, str]) -> str | None:
    etag = headers.get("ETag")
    # A weak tag does not promise the same bytes.
    return headers.get("Last-Modified") if etag is None else None if etag.startswith("W/") else etag
