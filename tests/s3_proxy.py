"""A loopback proxy that injects faults between an S3 client and a real S3 server."""

import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes = b""
    headers: tuple = ()


def make_error_response(status, code, message="", other_elements=""):
    """An error in AWS's format, whose body has two lines."""
    elements = f"<Code>{code}</Code><Message>{message}</Message>{other_elements}"
    return Response(status, f'<?xml version="1.0" encoding="UTF-8"?>\n<Error>{elements}</Error>'.encode())


# A fault is a `Response`, which is sent instead of forwarding the request, or one of these strings.
STALL = "stall"  # no response until `S3Proxy.clear_faults`
DROP_REQUEST = "drop request"
DROP_RESPONSE = "drop response"  # after the server has executed the request
TRUNCATE_RESPONSE = "truncate response"  # after half of the body
SLOW_DOWN = make_error_response(503, "SlowDown", "Please reduce your request rate.")
CONFLICT = make_error_response(409, "ConditionalRequestConflict")


@dataclass
class Request:
    """`fault` is the one that the request got, or None."""

    method: str
    path: str
    headers: Message
    arrival_time: float = field(default_factory=time.monotonic)
    fault: Response | str | None = None


class S3Proxy(ThreadingHTTPServer):
    """Forwards each request, unless `choose_fault(request)` returns a fault. `requests` records them all."""

    request_queue_size = 128

    def __init__(self, upstream_address):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.upstream_address = upstream_address
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.stall_ended = threading.Event()
        self.clear_faults()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.clear_faults()
        self.shutdown()
        self.server_close()

    def clear_faults(self):
        """Forward every later request, and close the connections that are stalled."""
        self.choose_fault = lambda request: None
        stall_ended, self.stall_ended = self.stall_ended, threading.Event()
        stall_ended.set()

    def inject_faults(self, faults, method=None):
        """Give `faults` to the next requests, or to the next ones that have `method`."""
        remaining_faults = iter(faults)
        self.choose_fault = lambda request: (
            next(remaining_faults, None) if method in (None, request.method) else None
        )


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # the client timed out, or was killed
            super().handle()

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers)
        self.server.requests.append(request)
        stall_ended = self.server.stall_ended
        request.fault = fault = self.server.choose_fault(request)
        if isinstance(fault, Response):
            self.write_response(fault)
        elif fault is None:
            self.write_response(self.forward_request(body))
        else:
            self.close_connection = True
            if fault == STALL:
                stall_ended.wait()
            elif fault == DROP_RESPONSE:
                self.forward_request(body)
            elif fault == TRUNCATE_RESPONSE:
                self.write_response(self.forward_request(body), is_truncated=True)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def forward_request(self, body):
        """The Host header is forwarded too, so the signature stays valid."""
        with closing(HTTPConnection(self.server.upstream_address)) as connection:
            connection.request(self.command, self.path, body or None, dict(self.headers))
            response = connection.getresponse()
            return Response(response.status, response.read(), tuple(response.getheaders()))

    def write_response(self, response, is_truncated=False):
        self.send_response_only(response.status)
        for name, value in ({"Content-Length": len(response.body)} | dict(response.headers)).items():
            if name not in ("Connection", "Transfer-Encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body[: len(response.body) // 2] if is_truncated else response.body)
