"""HTTP requests to the service: authentication, retries, and conversion of error responses to exceptions."""

import random
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from typicality.errors import InputError, ServiceError, TypicalityError, from_problem

if TYPE_CHECKING:
    import httpx2

RETRYABLE_STATUS_CODES = {429, 502, 503, 504}
# The durations are in seconds.
# Applies until the first response: a service that has never responded is more likely absent than restarting.
INITIAL_RETRY_TIMEOUT = 2.0
INITIAL_BACKOFF = 0.1
MAX_BACKOFF = 2.0
CONNECT_TIMEOUT = 5
MIN_REQUEST_TIMEOUT = 10
FAIL_FAST_REQUEST_TIMEOUT = 5


class Transport:
    """Every API request is safe to repeat, so each is retried for up to `retry_timeout` seconds."""

    def __init__(self, url: str, token: str | None, retry_timeout: float) -> None:
        import httpx2  # imported here, so that processes without a Client do not load it

        if token and not (token.isascii() and token.isprintable()):
            raise InputError("token must contain only printable ASCII characters")
        try:
            service_url = httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise InputError(f"the service's URL is not valid: {error}") from error
        if service_url.scheme not in ("http", "https"):
            raise InputError(f"the service's URL must start with http:// or https://, not {url!r}")
        if service_url.query or url.endswith("/v1"):
            raise InputError("the service's URL must end before /v1, and have no query string")
        try:
            self.http = httpx2.Client(
                base_url=f"{url}/v1",
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=httpx2.Timeout(max(retry_timeout, MIN_REQUEST_TIMEOUT), connect=CONNECT_TIMEOUT),
            )
        except (httpx2.InvalidURL, ValueError) as error:
            raise InputError(
                "HTTP_PROXY, HTTPS_PROXY and ALL_PROXY must each be an http://, https://, socks5:// or "
                f"socks5h:// URL: {error}"
            ) from error
        self.url = str(service_url.copy_with(username=None, password=None))  # for error messages
        self.retry_timeout = retry_timeout
        self.has_connected = False

    def send_request(
        self,
        method: str,
        path: str,
        *,
        body: Callable[[], Iterable[bytes]] | None = None,
        fail_fast: bool = False,
        **request_options: Any,
    ) -> httpx2.Response:
        """Return the successful response, or raise the error of the last attempt.

        `body` is called once per attempt. `fail_fast` shortens the timeouts, for a caller with a fallback.
        """
        import httpx2

        if fail_fast:
            request_options["timeout"] = FAIL_FAST_REQUEST_TIMEOUT
        backoff = INITIAL_BACKOFF
        deadline = None
        while True:
            retry_after = 0.0
            try:
                response = self.http.request(
                    method, path, content=body() if body else None, **request_options
                )
            except UnicodeEncodeError as error:
                raise InputError(f"a string in the request is not valid Unicode: {error}") from error
            except httpx2.RequestError as error:
                failure: TypicalityError = ServiceError(f"cannot reach the service at {self.url}: {error!r}")
            else:
                self.has_connected = True
                if response.is_success:
                    return response
                failure = self._parse_error(response)
                if response.status_code not in RETRYABLE_STATUS_CODES:
                    raise failure
                retry_after = _parse_retry_after(response)
            if deadline is None:
                deadline = time.monotonic() + self._get_retry_timeout(fail_fast)
            # SystemRandom, so that the jitter does not consume the user's seeded random stream.
            delay = retry_after + backoff * random.SystemRandom().uniform(0.5, 1)
            if time.monotonic() + delay > deadline:
                raise failure
            time.sleep(delay)
            backoff = min(2 * backoff, MAX_BACKOFF)

    def _get_retry_timeout(self, fail_fast: bool) -> float:
        if self.has_connected and not fail_fast:
            return self.retry_timeout
        return min(self.retry_timeout, INITIAL_RETRY_TIMEOUT)

    def _parse_error(self, response: httpx2.Response) -> TypicalityError:
        if response.headers.get("Content-Type") == "application/problem+json":
            return from_problem(response.json())
        return ServiceError(f"{self.url} returned HTTP {response.status_code} {response.reason_phrase}")


def _parse_retry_after(response: httpx2.Response) -> float:
    header = response.headers.get("Retry-After", "")
    return float(header) if header.isdecimal() else 0.0
