"""The exceptions that Typicality raises, and their serialization as RFC 9457 problem details."""

from collections.abc import Mapping
from typing import Any, TypedDict

__all__ = [
    "AccessError", "BuildError", "BusyError", "ConflictError", "CorruptError", "InputError", "NotFoundError",
    "ServiceError", "TokenError", "TooLargeError", "TypicalityError",
]  # fmt: skip


class ProblemDetails(TypedDict):
    """The body of an error response. `title` is the exception's class name, and `detail` its message."""

    title: str
    status: int
    detail: str


class TypicalityError(Exception):
    """The base class of all Typicality's exceptions.

    Attributes:
        status: The HTTP status with which the service reports it.
    """

    status = 500

    def to_problem(self) -> ProblemDetails:
        """Serialize the exception as the service sends it."""
        return {"title": type(self).__name__, "status": self.status, "detail": str(self)}


class InputError(TypicalityError, ValueError):
    """The data, the labels or a parameter is invalid."""

    status = 422


class TooLargeError(InputError):
    """The input exceeds a configured limit or the available memory."""

    status = 413


class NotFoundError(TypicalityError, LookupError):
    """The index, name, upload or job does not exist."""

    status = 404


class ConflictError(TypicalityError):
    """The request conflicts with the stored state, for example with an existing name."""

    status = 409


class AccessError(TypicalityError):
    """The caller lacks permission for the operation."""

    status = 403


class TokenError(AccessError):
    """The access token is missing, invalid or revoked."""

    status = 401


class CorruptError(TypicalityError):
    """Stored or downloaded data is corrupt, or in a format that this release cannot read."""


class BuildError(TypicalityError):
    """A build failed or was cancelled."""


class ServiceError(TypicalityError):
    """The service or its store is unreachable, or failed."""

    status = 503


class ServiceNotInstalledError(TypicalityError):
    """The call runs the service's code in this process, and only the client is installed."""


class BusyError(ServiceError):
    """The service's job queue is full."""

    status = 429


def from_problem(problem: Mapping[str, Any]) -> TypicalityError:
    """Deserialize the result of `to_problem`. An unknown title gives a plain `TypicalityError`."""
    pending_classes = [TypicalityError]
    while pending_classes:
        error_class = pending_classes.pop(0)
        if error_class.__name__ == problem["title"]:
            return error_class(problem["detail"])
        pending_classes += error_class.__subclasses__()
    return TypicalityError(f"{problem['title']}: {problem['detail']}")
