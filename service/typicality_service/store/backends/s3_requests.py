"""Send requests to one bucket, with timeouts and retries."""

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from itertools import count
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError
from obstore.store import S3Store

from typicality_service.store.backends.base import SHORT_RETRY_TIMEOUT
from typicality_service.store.backends.s3_connection import S3Connection
from typicality_service.store.backends.s3_failures import CREDENTIAL_CODES, S3Failure

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult

# In seconds.
INITIAL_BACKOFF = 0.1
MAX_BACKOFF = 4.0
# For the headers of a read. Other requests have only obstore's timeout, which includes sending the body.
RESPONSE_TIMEOUT = 4.0

logger = logging.getLogger("typicality.store")


class RequestSender:
    """Retries each transient failure for up to `retry_timeout` seconds.

    The timeout also counts from the first failure since any request last succeeded. An operation that gives
    up in an outage therefore does not wait again for each request of its clean-up.
    """

    def __init__(self, connection: S3Connection, bucket: str, retry_timeout: float) -> None:
        self.connection = connection
        self.bucket = bucket
        self.retry_timeout = retry_timeout
        self._outage_start: float | None = None
        self._response_timeout = RESPONSE_TIMEOUT

    def send_request[Result](self, request: Callable[[S3Store], Result]) -> Result:
        """Return the result of `request`, which must be safe to repeat.

        Raises:
            OSError: The last failure, as `S3Failure.to_exception` converts it.
        """
        first_failure_time = None
        backoff = INITIAL_BACKOFF
        for attempt_index in count():
            start_time = time.monotonic()
            try:
                result = request(self.connection.get_client(self.bucket))
            except (BaseError, FileNotFoundError, TimeoutError, ValueError) as error:
                failure = S3Failure.from_exception(error)
            else:
                self.connection.has_responded = True
                self._outage_start = None
                return result
            self.connection.has_responded |= failure.status is not None
            if failure.code in CREDENTIAL_CODES and attempt_index == 0:
                self.connection.reload_settings()  # a login may have replaced the credentials file
                continue
            if not failure.is_transient:
                self._outage_start = None
                break
            now = time.monotonic()
            # A stall counts against the timeout, but the time that a long transfer ran before it does not.
            failure_time = max(start_time, now - RESPONSE_TIMEOUT)
            first_failure_time = first_failure_time or failure_time
            self._outage_start = outage_start = self._outage_start or failure_time
            if now >= min(first_failure_time, outage_start) + self._get_retry_timeout(failure):
                break
            if attempt_index == 0:
                logger.info("retrying an S3 request", extra={"cause": failure.description})
            # SystemRandom, so that the jitter does not consume the user's seeded random stream.
            time.sleep(backoff * random.SystemRandom().uniform(0.5, 1))
            backoff = min(2 * backoff, MAX_BACKOFF)
        # Raised outside the `except` block, so that no traceback has the response's body.
        raise failure.to_exception()

    def open_object(self, client: S3Store, path: str, options: GetOptions | None = None) -> GetResult:
        """Make one attempt at a GET, within `send_request`. Raises TimeoutError if the headers are late."""
        future: Future[GetResult] = Future()

        def send_get() -> None:
            try:
                future.set_result(client.get(path, options=options))
            except BaseException as error:
                future.set_exception(error)

        # A call into obstore cannot be interrupted, so a stalled one is left to its own timeout.
        threading.Thread(target=send_get, daemon=True).start()
        start_time = time.monotonic()
        timeout = self._response_timeout
        is_done = bool(wait([future], timeout).done)
        # Adapt to an endpoint that is slow rather than stalled, within a fraction of `retry_timeout`.
        next_timeout = min(2 * (time.monotonic() - start_time), self.retry_timeout / 4)
        self._response_timeout = max(RESPONSE_TIMEOUT, next_timeout)
        if not is_done:
            raise TimeoutError(f"timed out after {timeout:.3g} s, in GET s3://{self.bucket}/{path}")
        return future.result()

    def _get_retry_timeout(self, failure: S3Failure) -> float:
        if failure.is_connect_error and not self.connection.has_responded:
            return SHORT_RETRY_TIMEOUT  # the endpoint is more likely wrong than restarting
        return self.retry_timeout
