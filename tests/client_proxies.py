"""Loopback proxies between a client and the API: a TCP relay, a SOCKS5 proxy and a prefix-stripping proxy."""

import http.client
import re
import socket
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

PREFIX = "/typicality"
PART_REQUEST_PATTERN = re.compile(rb"PUT /v1/uploads/[^/]+/parts/(\d+) HTTP")


@contextmanager
def run_proxy(handler_class, upstream_url):
    """Yield a server that forwards to the loopback port `server.upstream_port`, and to no other address."""
    with ThreadingTCPServer(("127.0.0.1", 0), handler_class) as server:
        server.daemon_threads = True
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        server.upstream_port = urlsplit(upstream_url).port
        server.bytes_by_part = Counter()
        server.interruptions = {}
        server.requested_hosts = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class RelayHandler(StreamRequestHandler):
    """Relays a connection, and counts the bytes that the client sends for each part in `bytes_by_part`.

    `interruptions` maps a part's index to `(offset, action)`. Once that many bytes of the part have arrived,
    the relay calls `action` and cuts the connection.
    """

    def handle(self):
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream,
        ):
            threading.Thread(target=self.relay_responses, args=(upstream,), daemon=True).start()
            try:
                self.relay_requests(upstream)
            finally:
                upstream.shutdown(socket.SHUT_RDWR)

    def relay_responses(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(2**20):
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)

    def relay_requests(self, upstream):
        server = self.server
        index = None
        while data := self.request.recv(2**20):
            body = data
            if re.match(rb"(GET|POST|PUT) /v1/", data):
                match = PART_REQUEST_PATTERN.match(data)
                index = int(match[1]) if match else None
                body = data.partition(b"\r\n\r\n")[2]
            if index is not None:
                server.bytes_by_part[index] += len(body)
                if (
                    index in server.interruptions
                    and server.bytes_by_part[index] >= server.interruptions[index][0]
                ):
                    server.interruptions.pop(index)[1]()
                    return
            upstream.sendall(data)


class SocksHandler(RelayHandler):
    """Accepts a SOCKS5 CONNECT to a host name, which it records in `requested_hosts`."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])  # the authentication methods
        self.wfile.write(b"\x05\x00")
        address_type = self.rfile.read(4)[3]
        address = self.rfile.read(self.rfile.read(1)[0] if address_type == 3 else 4)
        self.rfile.read(2)  # the port
        self.server.requested_hosts.append(
            address.decode() if address_type == 3 else socket.inet_ntoa(address)
        )
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        super().handle()


class PrefixHandler(BaseHTTPRequestHandler):
    """Strips PREFIX from the path, and changes no header or body. Any other path gets 404."""

    def forward_request(self):
        if not self.path.startswith(f"{PREFIX}/"):
            self.send_error(404)
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as upstream:
            upstream.request(self.command, self.path.removeprefix(PREFIX), body, dict(self.headers))
            response = upstream.getresponse()
            content = response.read()
        with suppress(ConnectionError):  # a browser aborts stale requests
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = forward_request

    def log_message(self, *_):
        pass
