"""Where shards live outside the page cache: on a cold disk, behind a slow mount, or on a distant server.

The mount and the server run in a process of their own, which is this module.
"""

import errno
import os
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from typing import Any

COLD, MOUNT, HTTP = "cold", "mount", "http"

_READ_SECONDS = 0.002
_REPLY_SECONDS = 0.03
_BYTES_PER_SECOND = 40e6
_SEND_BYTES = 1 << 19
_START_SECONDS = 30


class Unavailable(Exception):
    """This system cannot provide a place. The message says why."""


def evict(paths: Iterable[str]) -> None:
    """Drop files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _check_eviction(folder: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
        file.write(bytes(1 << 16))
        os.fsync(file.fileno())
        with suppress(OSError, AttributeError):
            evict([file.name])
            try:
                os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
            except BlockingIOError:
                return
    raise Unavailable("files in TMPDIR cannot be seen to leave the page cache")


@contextmanager
def _running(*arguments: object) -> Iterator[str]:
    """Runs this module, and gives the line with which it says that it is ready."""
    command = [sys.executable, __file__, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        with process as _, process.stdout as output:  # type: ignore[union-attr]
            try:
                if not (select.select([output], [], [], _START_SECONDS)[0] and (line := output.readline())):
                    errors.seek(0)
                    raise Unavailable(
                        f"its process did not start ({(errors.read().splitlines() or ['no output'])[-1]})"
                    )
                yield line.strip()
            finally:
                process.kill()


@contextmanager
def reachable(place: str | None, folder: Path) -> Iterator[str]:
    """The folder or URL under which the files in `folder` are found at `place`."""
    if place == HTTP:
        with _running(HTTP, folder) as url:
            yield url
    elif place == MOUNT:
        if not (find_spec("mfusepy") and shutil.which("fusermount3")):
            raise Unavailable("it needs mfusepy and FUSE 3")
        with tempfile.TemporaryDirectory() as point:
            try:
                with _running(MOUNT, folder, point):
                    yield point
            finally:
                subprocess.run(["fusermount3", "-uzq", point], check=False)
    else:
        if place == COLD:
            _check_eviction(folder)
        yield str(folder)


class _SlowStore(BaseHTTPRequestHandler):
    """Serves the working folder as an object store does: late, by range, and at a limited rate on each connection."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(_REPLY_SECONDS)
        if ".." in self.path or not os.path.isfile(path := self.path.lstrip("/")):
            return self.send_error(404)
        with open(path, "rb") as file, suppress(ConnectionError):
            size = os.fstat(file.fileno()).st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            at, stop = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {at}-{stop - 1}/{size}")
            self.send_header("Content-Length", str(stop - at))
            self.send_header("ETag", '"1"')
            self.end_headers()
            while at < stop:
                began = time.monotonic()
                sent = self.connection.sendfile(file, at, min(_SEND_BYTES, stop - at))
                at += sent
                time.sleep(max(sent / _BYTES_PER_SECOND - (time.monotonic() - began), 0))

    def log_message(self, *arguments: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def _serve() -> None:
    with _Server(("127.0.0.1", 0), _SlowStore) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


def _mount(point: str) -> None:
    import mfusepy

    folder = Path.cwd()

    class SlowFolder(mfusepy.Operations):  # type: ignore[misc]
        use_ns = True

        def init(self, path: str) -> None:
            print("mounted", flush=True)

        def getattr(self, path: str, fh: int | None = None) -> dict[str, int]:
            if not (file := folder / path[1:]).exists():
                raise mfusepy.FuseOSError(errno.ENOENT)
            status = file.stat()
            return {"st_mode": status.st_mode, "st_size": status.st_size, "st_mtime": status.st_mtime_ns}

        def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
            time.sleep(_READ_SECONDS)
            return os.pread(fh, size, offset)

        def open(self, path: str, flags: int) -> int:
            return os.open(folder / path[1:], os.O_RDONLY)

        def release(self, path: str, fh: int) -> int:
            os.close(fh)
            return 0

    mfusepy.FUSE(SlowFolder(), point, foreground=True, ro=True, kernel_cache=True)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    _serve() if sys.argv[1] == HTTP else _mount(sys.argv[3])
