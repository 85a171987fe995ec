"""Opens URLs as streams."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.http_client import HttpFile, new_session
from torchdata.datapipes._io.per_process import PerProcess
from torchdata.datapipes._io.remote_sources import RemoteSource
from torchdata.datapipes.iter.storage.gdrive import is_drive_link, open_drive_file
from torchdata.datapipes.iter.storage.opening import DEFAULT_MOST_FAILURES, SkippingOpener


class _UrlReader(SkippingOpener):
    _unlisted = ("query_params",)

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        *,
        timeout: Any = None,
        skip_on_error: bool = False,
        max_consecutive_failures: int = DEFAULT_MOST_FAILURES,
        **kwargs: Any,
    ) -> None:
        for seconds in timeout if isinstance(timeout, tuple) else [timeout]:
            # Other objects, such as a `urllib3.Timeout`, are for requests to judge.
            if isinstance(seconds, str) or (isinstance(seconds, (float, Real)) and not 0 < float(seconds) < math.inf):
                raise ValueError(f"`timeout` must be a positive number of seconds or a pair, but got {timeout!r}.")
        self.source_datapipe = source_datapipe
        self.timeout = timeout
        self._set_skipping(skip_on_error, max_consecutive_failures)
        self.query_params = kwargs

    def _is_on_drive(self, url: str) -> bool:
        return False

    def _open(self, file_at: Callable[[str], HttpFile], item: Any) -> tuple[Any, StreamWrapper]:
        # As requests does, take bytes and URL objects too.
        url = item.decode() if isinstance(item, bytes) else str(item)
        if not isinstance(item, (str, bytes)) and not url.lower().startswith(("http://", "https://")):
            raise TypeError(f"{type(self).__name__} needs URLs as strings, but got a {type(item).__name__}.")
        is_on_drive = self._is_on_drive(url)
        name, source = open_drive_file(file_at, url) if is_on_drive else (item, RemoteSource.open(file_at(url)))
        return name, StreamWrapper(source.stream())

    def _opener(self) -> Callable[[Any], tuple[Any, StreamWrapper]]:
        options = {**self.query_params, "timeout": self.timeout}
        return partial(self._open, partial(HttpFile, options=options, session=PerProcess(new_session)))


@functional_datapipe("read_from_http")
class HttpReader(_UrlReader):
    """Yield `(url, stream)` for each URL. Other keyword arguments, such as `headers`, go to `requests.get`.

    >>> import http.server, pathlib, threading
    >>> _ = pathlib.Path("a.txt").write_text("hello")
    >>> with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
    ...     threading.Thread(target=server.handle_request, daemon=True).start()
    ...     urls = IterableWrapper([f"http://127.0.0.1:{server.server_port}/a.txt"])
    ...     [stream.read() for url, stream in urls.read_from_http()]
    [b'hello']

    `timeout` is the longest silence, 60 seconds if None. Content-Encoding is undone. A large file is fetched ahead in
    parallel ranges where the server serves them. Failed requests are retried for a minute, and a dropped download is
    resumed. With `skip_on_error`, a URL that cannot be opened is a warning, until `max_consecutive_failures` in a row.
    """

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        timeout: Any = None,
        skip_on_error: bool = False,
        *,
        max_consecutive_failures: int = DEFAULT_MOST_FAILURES,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            source_datapipe,
            timeout=timeout,
            skip_on_error=skip_on_error,
            max_consecutive_failures=max_consecutive_failures,
            **kwargs,
        )


@functional_datapipe("read_from_gdrive")
class GDriveReader(_UrlReader):
    r"""Yield `(file name, stream)` for each Google Drive link, confirming the virus-scan page of a large file.

    >>> import http.server, threading
    >>> class Drive(http.server.BaseHTTPRequestHandler):
    ...     def do_GET(self):
    ...         self.wfile.write(b"HTTP/1.0 200 OK\nContent-Disposition: attachment; filename=a.txt\n\nhello")
    >>> with http.server.HTTPServer(("127.0.0.1", 0), Drive) as server:
    ...     threading.Thread(target=server.handle_request, daemon=True).start()
    ...     links = IterableWrapper([f"http://127.0.0.1:{server.server_port}/uc?export=download&id=1"])
    ...     [(name, stream.read()) for name, stream in links.read_from_gdrive()]
    [('a.txt', b'hello')]

    A spent quota, or a link that leads to no file, is a `RuntimeError`. All else is as in `HttpReader`.
    """

    def _is_on_drive(self, url: str) -> bool:
        return True


@functional_datapipe("read_from_remote")
class OnlineReader(_UrlReader):
    """Read Google Drive links as `GDriveReader` does, and other URLs as `HttpReader` does.

    >>> list(IterableWrapper(["train.csv"]).read_from_remote())
    Traceback (most recent call last):
    requests.exceptions.MissingSchema: Cannot fetch train.csv: ...
    """

    def _is_on_drive(self, url: str) -> bool:
        return is_drive_link(url)
