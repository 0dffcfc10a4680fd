"""Serve the web page's static files, and the API's interactive documentation."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

# Forbids resources from other origins, and framing. regl compiles its draw calls, so it needs eval.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; script-src 'self' 'unsafe-eval'; img-src 'self' data:; "
    "frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)


class PageFiles(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(
            {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"}
        )
        return response


def install_page(app: FastAPI) -> None:
    page = PageFiles(directory=Path(__file__).parents[1] / "static")
    app.mount("/page", page)

    async def serve_home_page(request: Request) -> Response:
        return await page.get_response("index.html", request.scope)

    async def serve_api_documentation(_: Request) -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title=f"{app.title} API")

    app.add_route("/", serve_home_page, name="home", include_in_schema=False)
    app.add_route("/docs", serve_api_documentation, name="docs", include_in_schema=False)
