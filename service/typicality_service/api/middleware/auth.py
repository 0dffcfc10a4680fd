"""Authentication and authorization.

A service with tokens requires one. A loopback service without tokens accepts any local program, but not a
browser page from another origin.
"""

import re

from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from typicality.errors import AccessError, TooLargeError, TypicalityError
from typicality_service.api.errors import make_problem_response
from typicality_service.settings import is_loopback
from typicality_service.store.store import DEFAULT_PROJECT
from typicality_service.store.tokens import Grant, TokenStore

PROTECTED_PREFIXES = ("/v1", "/metrics")
ANONYMOUS_GRANT: Grant = {"name": None, "project": DEFAULT_PROJECT, "write": True}
MAX_JSON_BYTES = 2**20
UPLOAD_PATH_PATTERN = re.compile(r"/v1/uploads(/[^/]+/parts/[^/]+)?")  # these routes limit their own bodies


class AuthMiddleware:
    """Authorizes each request before its body is read, and stores its grant in `request.state.grant`."""

    def __init__(self, app: ASGIApp, tokens: TokenStore, requires_token: bool) -> None:
        self.app = app
        self.tokens = tokens
        self.requires_token = requires_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(PROTECTED_PREFIXES):
            try:
                grant = await run_in_threadpool(self._authenticate, Headers(scope=scope))
                scope["state"]["grant"] = grant
                if scope["method"] not in ("GET", "HEAD") and not grant["write"]:
                    raise AccessError("this token is read-only")
            except TypicalityError as error:
                await make_problem_response(error)(scope, receive, send)
                return
            if not UPLOAD_PATH_PATTERN.fullmatch(scope["path"]):
                receive = _limit_body_size(receive)
        await self.app(scope, receive, send)

    def _authenticate(self, headers: Headers) -> Grant:
        # A store with tokens requires them on loopback too, because a proxy may forward remote requests.
        self.requires_token = self.requires_token or self.tokens.has_tokens()
        if self.requires_token:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            return self.tokens.authenticate(token.strip() if scheme.lower() == "bearer" else "")
        host = headers.get("host", "")
        # With DNS rebinding, another site's name resolves to 127.0.0.1 and its pages pass the origin check.
        if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            raise AccessError("without tokens, the Host header must be localhost or a loopback address")
        is_same_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
        if not is_same_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise AccessError("requests from a page on another origin are not allowed")
        return ANONYMOUS_GRANT


def _limit_body_size(receive: Receive) -> Receive:
    received_bytes = 0

    async def receive_and_count() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > MAX_JSON_BYTES:
            raise TooLargeError(f"a request other than an upload may have at most {MAX_JSON_BYTES:,} bytes")
        return message

    return receive_and_count
