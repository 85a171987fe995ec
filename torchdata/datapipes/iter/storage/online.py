"""Opens URLs as streams."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from numbers import Real
from typing import IO, Any

from torch.utils.data import IterDataPipe, functional_datapipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes.iter.storage.gdrive import is_drive_link, open_drive_file
from torchdata.datapipes.iter.storage.http_client import HttpClient
from torchdata.datapipes.utils.lengths import SameLength


class _UrlReader(SameLength[tuple[str, StreamWrapper]]):
    _run_state = ("_skipped",)
    _unlisted = ("query_params",)
    # A disk cache watches this count, so that it does not record an entry with a file missing.
    _skipped = 0

    def __init__(
        self, source_datapipe: IterDataPipe, *, timeout: Any = None, skip_on_error: bool = False, **kwargs: Any
    ) -> None:
        for seconds in timeout if isinstance(timeout, tuple) else [timeout]:
            # Other objects, such as a `urllib3.Timeout`, are for requests to judge.
            if isinstance(seconds, str) or (isinstance(seconds, (float, Real)) and not 0 < float(seconds) < math.inf):
                raise ValueError(f"`timeout` must be a positive number of seconds or a pair, but got {timeout!r}.")
        self.source_datapipe = source_datapipe
        self.timeout = timeout
        self.skip_on_error = skip_on_error
        self.query_params = kwargs

    def _is_on_drive(self, url: str) -> bool:
        raise NotImplementedError

    def _open(self, client: HttpClient, item: Any) -> tuple[Any, IO[bytes]]:
        # As requests does, take bytes and URL objects too.
        url = item.decode() if isinstance(item, bytes) else str(item)
        if not isinstance(item, (str, bytes)) and not url.lower().startswith(("http://", "https://")):
            raise TypeError(f"{type(self).__name__} needs URLs as strings, but got a {type(item).__name__}.")
        if self._is_on_drive(url):
            return open_drive_file(client, url)
        return item, client.body(url, client.get(url))

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        with closing(HttpClient(self.timeout, self.query_params)) as client:
            for url in items:
                try:
                    name, body = self._open(client, url)
                except Exception as error:
                    if not self.skip_on_error:
                        raise
                    self._skipped += 1
                    warnings.warn(f"{str(error).removesuffix('.')}, skipping...", stacklevel=1)
                else:
                    yield name, StreamWrapper(body)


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

    `timeout` is the longest silence, 60 seconds if None. Content-Encoding is undone. A dropped download is resumed
    where the server serves ranges, and otherwise `read` raises `ConnectionError`. With `skip_on_error`, a URL that
    cannot be opened is a warning.
    """

    def __init__(
        self, source_datapipe: IterDataPipe, timeout: Any = None, skip_on_error: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(source_datapipe, timeout=timeout, skip_on_error=skip_on_error, **kwargs)

    def _is_on_drive(self, url: str) -> bool:
        return False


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
