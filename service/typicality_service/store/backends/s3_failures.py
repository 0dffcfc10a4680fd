"""Classify and describe obstore's exceptions, which have the status and AWS's error code only as text."""

import html
import re
from dataclasses import dataclass
from io import UnsupportedOperation
from typing import Self

from obstore.exceptions import AlreadyExistsError

TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# S3 also sends these with status 200, 400 or 404. NoSuchUpload follows a completion whose response was lost.
TRANSIENT_CODES = {"InternalError", "NoSuchUpload", "RequestTimeout", "ServiceUnavailable", "SlowDown"}
CREDENTIAL_CODES = {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}
# The values of obstore's HttpErrorKind. "Unknown" is omitted, because it includes invalid settings.
NETWORK_CAUSES = {
    "Connect": "cannot connect",
    "Timeout": "timed out",
    "Request": "the connection was closed",
    "Interrupted": "the connection was closed",
    "Decode": "the response is incomplete",
}
ERROR_CLASSES: dict[int | None, type[OSError]] = {
    403: PermissionError,
    404: FileNotFoundError,
    501: UnsupportedOperation,
}


@dataclass(frozen=True)
class S3Failure:
    """A failed request.

    Attributes:
        description: The cause and the request. Of the response's body it has only the code and the message,
            because other elements echo the access key id, the signature and the session token.
        status: The HTTP status, or None if there was no response.
        code: AWS's error code, such as "SlowDown", or "".
        is_transient: Whether the same request may succeed later.
        is_connect_error: Whether name resolution, the TCP connection or the TLS handshake failed.
    """

    description: str
    status: int | None = None
    code: str = ""
    is_transient: bool = False
    is_connect_error: bool = False

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        if isinstance(error, TimeoutError):
            return cls(str(error), is_transient=True)
        text, _, debug_text = str(error).partition("\n\nDebug source:")
        text = re.sub(r"(?<=://)[^/\s]*@", "", text)  # an endpoint's user name and password
        request = _search_group(r"Error performing ([A-Z]+ http\S+)", text)
        suffix = f", in {request}" if request else ""
        status_text = _search_group(r"status code: (\d{3})", text)
        code = _search_group(r"(?:<Code>|\(code: )([\w.]+)", text)
        if status_text or code:
            status = int(status_text or 200)
            message = html.unescape(_search_group(r"<Message>([^<]*)", text)).rstrip(".")
            description = f"HTTP {status} {code}".rstrip() + (f" ({message})" if message else "") + suffix
            # A put-if-absent raises AlreadyExistsError only if the conflicting object does not exist.
            is_conflict = isinstance(error, AlreadyExistsError) or status == 409
            is_transient = is_conflict or status in TRANSIENT_STATUSES or code in TRANSIENT_CODES
            return cls(description, status, code, is_transient)
        kind = _search_group(r"HttpError \{\s*kind: (\w+)", debug_text)
        if kind in NETWORK_CAUSES:
            # Connect's own timeout has the kind Timeout.
            is_connect_error = kind == "Connect" or bool(re.search(r"Error\(\s*Connect,", debug_text))
            cause = NETWORK_CAUSES["Connect" if is_connect_error else kind]
            reason = _search_group(r'(?:message|error): "([^"]*)"', debug_text)
            description = cause + (f" ({reason})" if reason else "") + suffix
            return cls(description, is_transient=True, is_connect_error=is_connect_error)
        return cls(text.partition("\n")[0])

    def to_exception(self) -> OSError:
        return ERROR_CLASSES.get(self.status, OSError)(self.description)


def _search_group(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
