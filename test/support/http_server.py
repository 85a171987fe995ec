"""An HTTP server on loopback that misbehaves to order."""

import http.server
import re
import threading
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit


@dataclass
class Resource:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    # "ETag", "Last-Modified" or None.
    validator: str | None = "ETag"
    ranges: bool = True
    # A longer range is answered with its start.
    longest_range: int | None = None
    # "length", "chunked", or "close" for a body that ends with the connection.
    framing: str = "length"
    # For each of the next replies, the count of bytes after which the connection drops.
    drops: list = field(default_factory=list)
    # Keep a dropped connection open and silent.
    stalls: bool = False
    # Replaces the body after a drop.
    next_body: bytes | None = None


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.path)
        self.server.request_headers.append(self.headers)
        self.server.clients.add(self.client_address)
        resource = self.server.routes.get(unquote(urlsplit(self.path).path), self.server.other_paths)
        resource = resource(self) if callable(resource) else resource
        if resource is None:
            self.close_connection = True
        else:
            self.send(resource)

    do_HEAD = do_POST = do_PUT = do_GET

    def send(self, resource):
        body, status, headers = resource.body, resource.status, dict(resource.headers)
        checksum = zlib.crc32(body)
        version = f'"{checksum}"' if resource.validator == "ETag" else self.date_time_string(checksum)
        if resource.validator:
            headers[resource.validator] = version
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range") or self.headers.get("x-ms-range", ""))
        if wanted and status == 200 and resource.ranges:
            first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
            last = min(last, first + (resource.longest_range or len(body)) - 1)
            if first < len(body):
                headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            body, status = body[first : last + 1], 206 if first < len(body) else 416
        framings = {"length": ("Content-Length", len(body)), "chunked": ("Transfer-Encoding", "chunked")}
        self.send_response(status)
        for name, value in [*headers.items(), framings.get(resource.framing, ("Connection", "close"))]:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        drop = resource.drops.pop(0) if resource.drops else None
        if drop is not None and resource.next_body is not None:
            resource.body = resource.next_body
        chunked = resource.framing == "chunked"
        self.wfile.write((b"%x\r\n" % len(body) if chunked else b"") + body[:drop])
        if drop is None:
            self.wfile.write(b"\r\n0\r\n\r\n" if chunked else b"")
        else:
            self.close_connection = True
            if resource.stalls:
                self.server.stopping.wait()


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.routes, self.requests, self.request_headers, self.clients = {}, [], [], set()
        self.other_paths = Resource(status=404)
        self.stopping = threading.Event()

    def add(self, path, resource):
        """Serve a `Resource`, or what a function of the request returns, and give its URL. None hangs up."""
        self.routes[path] = resource
        return self.url + path


@contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.005,))
    thread.start()
    try:
        yield server
    finally:
        getattr(server, "stopping", threading.Event()).set()
        server.shutdown()
        thread.join()
        server.server_close()


def http_server(request):
    """A running `Server` that lasts as long as pytest's `request`."""
    request.getfixturevalue("monkeypatch").setenv("no_proxy", "127.0.0.1")
    return kept(request, serving(Server()))


def kept(request, context):
    value = context.__enter__()
    request.addfinalizer(lambda: context.__exit__(None, None, None))
    return value
