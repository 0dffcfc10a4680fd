"""Relative Location headers, which stay valid behind a reverse proxy that strips a path prefix."""

from urllib.parse import urlsplit, urlunsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RelativeLocationMiddleware:
    """Rewrites each Location, from a route or a trailing-slash redirect, relative to the request's URL."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_relative_location(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if "location" in headers:
                    location = urlsplit(headers["location"])
                    root = "../" * (scope["raw_path"].count(b"/") - 1) or "./"
                    path = root + location.path.removeprefix("/")
                    headers["location"] = urlunsplit(("", "", path, location.query, location.fragment))
            await send(message)

        await self.app(scope, receive, send_with_relative_location)
