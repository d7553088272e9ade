"""A proxy in front of a loopback S3 server, which does to requests what networks and busy servers do."""

import http.client
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

ERRORS = {
    "throttle": (503, "SlowDown"),
    "bare-429": (429, None),
    "server-error": (500, "InternalError"),
    "invalid-digest": (400, "InvalidDigest"),
    "expired": (400, "ExpiredToken"),
    "error-in-200": (200, "InternalError"),
    "denied": (403, "AccessDenied"),
    "archived": (403, "InvalidObjectState"),
    "unsupported": (501, "NotImplemented"),
}


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    size: int

    @property
    def operation(self):
        if "partNumber" in self.query:
            return "part"
        if self.method == "POST":
            return "complete" if "uploadId" in self.query else "create"
        return "list" if self.method == "GET" and self.query else self.method.lower()

    @property
    def is_probe(self):
        return ".trainflow-probe" in self.path


@dataclass
class Proxy:
    """`fault` takes each request and gives None, a key of ERRORS, `corrupt`, `drop`, `lose-reply` or `cut-reply`."""

    endpoint: str = ""
    requests: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    in_flight: set = field(default_factory=set)

    def fault(self, request):
        return None

    def edit(self, request, status, headers, content):
        """The reply as another kind of server would give it."""
        return status, headers, content

    def fail(self, fault, operation, path="", times=1):
        """Inject a fault into the next few such requests."""
        left = iter(range(times))
        self.fault = lambda request: (
            fault
            if (request.operation, request.is_probe) == (operation, False)
            and path in request.path
            and next(left, None) is not None
            else None
        )

    def seen(self, operation, path=""):
        return [one for one in self.requests if one.operation == operation and path in one.path and not one.is_probe]


def _flip(body):
    middle = len(body) // 2
    return body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :] if body else body


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        self.server.proxy.in_flight.add(self)
        try:
            self._relay()
        finally:
            self.server.proxy.in_flight.discard(self)

    def _relay(self):
        proxy, url = self.server.proxy, urlsplit(self.path)
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return self.hang_up()
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(url.path), parse_qs(url.query, keep_blank_values=True), headers, length)
        proxy.requests.append(request)
        if fault := proxy.fault(request):
            proxy.faults.append(fault)
        if fault == "drop":
            return self.hang_up()
        if fault in ERRORS:
            status, code = ERRORS[fault]
            text = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode() if code else b""
            return self.answer(status, [("Content-Length", len(text))], text)

        upstream = http.client.HTTPConnection(self.server.upstream)
        try:
            damaged = fault == "corrupt" and self.command == "PUT"
            upstream.request(self.command, self.path, _flip(body) if damaged else body, dict(self.headers))
            reply = upstream.getresponse()
            content = reply.read()
        finally:
            upstream.close()
        if fault == "lose-reply":
            return self.hang_up()
        if fault == "corrupt" and request.operation == "get" and reply.status < 300:
            content = _flip(content)
        dropped = {"transfer-encoding", "connection"} | (set() if self.command == "HEAD" else {"content-length"})
        reply_headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in dropped]
        status, reply_headers, content = proxy.edit(request, reply.status, reply_headers, content)
        if self.command != "HEAD":
            reply_headers.append(("Content-Length", len(content)))
        self.answer(status, reply_headers, content[: len(content) // 2] if fault == "cut-reply" else content)
        return self.hang_up() if fault == "cut-reply" else None

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def answer(self, status, headers, content):
        self.server.proxy.in_flight.discard(self)  # The client's next request may come before this call returns.
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


@contextmanager
def proxy_to(endpoint):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.upstream, server.proxy = urlsplit(endpoint).netloc, Proxy(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.proxy
        finally:
            server.shutdown()
