"""Convert every exception to an application/problem+json response."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from typicality.errors import InputError, NotFoundError, ServiceError, TokenError, TypicalityError
from typicality_service.api.schemas import Problem

MEDIA_TYPE = "application/problem+json"
MAX_REPORTED_ERRORS = 5
PROBLEM_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": "An error", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for status in ("4XX", "5XX")
}


def make_problem_response(
    error: TypicalityError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    headers = dict(headers or {})
    if isinstance(error, ServiceError):
        headers["Retry-After"] = "2"
    if isinstance(error, TokenError):
        headers["WWW-Authenticate"] = "Bearer"
    problem = error.to_problem() | {"status": status or error.status}
    return Response(json.dumps(problem), problem["status"], headers, MEDIA_TYPE)


def install_error_handlers(app: FastAPI) -> None:
    for error_class in (TypicalityError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_class, _handle_exception)


async def _handle_exception(_: Request, error: Exception) -> Response:
    match error:
        case TypicalityError():
            return make_problem_response(error)
        case RequestValidationError():
            details = error.errors()[:MAX_REPORTED_ERRORS]
            messages = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in details]
            return make_problem_response(InputError("; ".join(messages)))
        case HTTPException(__cause__=TypicalityError() as cause):  # raised while FastAPI read the body
            return make_problem_response(cause)
        case HTTPException():
            error_class = NotFoundError if error.status_code == 404 else InputError
            return make_problem_response(error_class(error.detail), error.status_code, error.headers)
        case ClientDisconnect():
            return make_problem_response(
                InputError("the client disconnected before the request was complete"), 400
            )
    return make_problem_response(
        TypicalityError("internal server error; see the service's log for the cause")
    )
