"""The client of the REST API."""

import os
from contextlib import suppress
from typing import Any, Self, Unpack, cast
from urllib.parse import quote

from typicality.audit import AuditReport
from typicality.audit.auditor import run_audit
from typicality.client.cache import IndexCache
from typicality.client.downloader import CacheAlias, Downloader
from typicality.client.jobs import JobRecord
from typicality.client.transport import Transport
from typicality.client.upload import EncodedRequest, encode_request
from typicality.client.uploader import Uploader
from typicality.core.hashing import digest_json
from typicality.core.progress import ProgressCallback, ProgressOption, open_progress_bar
from typicality.core.types import Array
from typicality.core.validation import check_number, check_reference
from typicality.errors import BuildError, NotFoundError, ServiceError, from_problem
from typicality.index import Index
from typicality.index.placement import Placement
from typicality.request.backend import IndexRecord, IndexSummary, emit_build_warnings
from typicality.request.build_request import BuildRequest, check_base_index, open_build_request
from typicality.request.options import BuildOptions, ExtendOptions, PerRowValues, PlaceOptions

DEFAULT_URL = "http://127.0.0.1:8000"
POLL_INTERVAL = 0.3  # seconds between progress updates of a job


class Client:
    """Builds and downloads indexes over REST, and caches them on disk so that each is downloaded once.

    Besides the errors that it lists, every method that sends a request raises `ServiceError` if the service
    stays unavailable, and `AccessError` if the token is invalid or lacks the permission.

    Args:
        url: The service's URL. Defaults to TYPICALITY_URL, or else to http://127.0.0.1:8000.
        token: The bearer token. Defaults to TYPICALITY_TOKEN.
        cache: The directory for downloaded indexes. Defaults to TYPICALITY_CACHE, or else to the user's
            cache directory.
        patience: The retry timeout of a request, in seconds, while the service is busy or restarting.

    Raises:
        InputError: `url`, `token`, `patience` or a proxy variable such as ALL_PROXY is invalid.

    Example:
        >>> with typicality.Client("http://127.0.0.1:8000") as client:
        ...     index = client.build(X, labels=y, name="digits")
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        cache: str | os.PathLike[str] | None = None,
        patience: float = 120,
    ) -> None:
        url = (url or os.environ.get("TYPICALITY_URL") or DEFAULT_URL).rstrip("/")
        token = (token or os.environ.get("TYPICALITY_TOKEN") or "").strip()
        self._transport = Transport(url, token, check_number("patience", patience, 0))
        self._send_request = self._transport.send_request
        cache_scope = digest_json([url, token])  # a different token may belong to a different project
        self._downloader = Downloader(self._transport, IndexCache(cache), cache_scope)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the HTTP connections. Leaving a `with` block also does so."""
        self._transport.http.close()

    def build(
        self,
        data: Any,
        labels: PerRowValues = None,
        *,
        progress: ProgressOption = None,
        **options: Unpack[BuildOptions],
    ) -> Index:
        """Build the index of a dataset on the service, and download it.

        Data that the service already has is not uploaded again, and an interrupted upload resumes. If the
        service is unavailable and the cache holds the result of the same request, that result is returned
        with a warning. A KeyboardInterrupt cancels the job.

        Args:
            data: As in `typicality.build`, or a file:// or s3:// URL that the service reads directly.
            labels: One class, regression target, vector or label set per row, or the name of their column.
                None or NaN marks an unlabelled row.
            progress: As in `typicality.build`.
            **options: `ids`, `name`, `overwrite`, and the fields of `BuildParams` and `ReadOptions`.

        Returns:
            The index.

        Raises:
            InputError: An option is unknown or invalid, or the data, labels or ids cannot be used.
            ConflictError: `name` refers to an index of different data, and `overwrite` is not set.
            BuildError: The job crashed or was cancelled.

        Example:
            >>> index = client.build("adult.csv", labels="income", name="adult")
        """
        with open_build_request(data, labels, options) as request:
            index = self._build_and_download(request, progress)
        emit_build_warnings(index, __file__)
        return index

    def extend(
        self,
        index: Index,
        data: Any,
        labels: PerRowValues = None,
        *,
        progress: ProgressOption = None,
        **options: Unpack[ExtendOptions],
    ) -> Index:
        """Run `typicality.extend` on the service.

        Args:
            index: The index to extend, which the service must hold.
            data: The new rows, with the same features as `index`.
            labels: The labels of the new rows, as in `typicality.extend`.
            progress: As in `typicality.build`.
            **options: `ids`, `name`, `overwrite`, and the fields of `ReadOptions`.

        Returns:
            A new index with the rows of `index`, followed by the rows of `data`.

        Raises:
            InputError: An option is invalid, or the new rows do not match those of `index`.
            NotFoundError: The service does not hold `index`.

        Example:
            >>> extended = client.extend(index, X_new, labels=y_new)
        """
        with open_build_request(data, labels, options, base=check_base_index(index)) as request:
            return self._build_and_download(request, progress)

    def place(
        self, index: Index, data: Any, *, progress: ProgressOption = None, **options: Unpack[PlaceOptions]
    ) -> Placement:
        """Run `typicality.place` on the service.

        Args:
            index: The index to score the rows against, which the service must hold.
            data: The new rows, with the same features as `index`.
            progress: As in `typicality.build`.
            **options: `ids` and the fields of `ReadOptions`.

        Returns:
            Arrays with one entry per new row.

        Raises:
            InputError: An option is invalid, or the features do not match those of `index`.
            NotFoundError: The service does not hold `index`.

        Example:
            >>> outliers = client.place(index, X_new).nearest > 3
        """
        with (
            open_build_request(data, None, options, base=check_base_index(index), append=False) as request,
            open_progress_bar(progress) as on_progress,
        ):
            job = self._submit_request(encode_request(request), on_progress)
            job = self._wait_or_cancel(job, on_progress)
        assert job["arrays"] is not None
        path = f"/jobs/{job['id']}/arrays"
        arrays = {name: self._downloader.download_array(f"{path}/{name}") for name in job["arrays"]}
        return Placement(**arrays)

    def audit_index(
        self,
        index: Index,
        test_data: Any = None,
        probabilities: Any = None,
        *,
        losses: Any = None,
        progress: ProgressOption = None,
        **options: Unpack[PlaceOptions],
    ) -> AuditReport:
        """Run `typicality.audit_index`. The service places the test rows, and this process does the rest.

        Args:
            index: The index to audit. With `test_data`, the service must hold it.
            test_data: Held-out rows to check for leakage, in any form that `place` accepts.
            probabilities: As in `typicality.audit_index`.
            losses: As in `typicality.audit_index`.
            progress: As in `typicality.build`.
            **options: `ids` and the fields of `ReadOptions`, for reading `test_data`.

        Returns:
            The findings.

        Raises:
            InputError: `test_data`, `probabilities` or `losses` do not match `index`.
            NotFoundError: There is `test_data`, and the service does not hold `index`.

        Example:
            >>> report = client.audit_index(index, test_data=X_test)
        """
        return run_audit(lambda: self, index, test_data, probabilities, losses, progress, options)

    def index(self, reference: str) -> Index:
        """Download an index, unless it is cached.

        If the service is unavailable, the last download for `reference` is returned with a warning.

        Args:
            reference: The index's name or id.

        Returns:
            The index, verified against its digest.

        Raises:
            NotFoundError: The index does not exist.
            CorruptError: The index fails verification.

        Example:
            >>> index = client.index("digits")
        """
        is_cached = self._downloader.is_cached(check_reference(reference))
        try:
            record = self._send_request("GET", f"/indexes/{reference}", fail_fast=is_cached).json()
        except ServiceError as error:
            return self._downloader.load_cached_or_raise(reference, error)
        return self._downloader.get_or_download(record, [reference])

    def indexes(self) -> list[IndexSummary]:
        """List the indexes on the service.

        Returns:
            The `id`, `names` and `info` of each index, oldest first.

        Example:
            >>> names = [name for summary in client.indexes() for name in summary["names"]]
        """
        return list(self._send_request("GET", "/indexes").json())

    def inspect(self, reference: str) -> IndexRecord:
        """Describe an index without downloading its arrays.

        Args:
            reference: The index's name or id.

        Returns:
            Its `id`, `digest` and `info`, and the dtype, shape and digest of each of its `arrays`.

        Raises:
            NotFoundError: The index does not exist.

        Example:
            >>> row_count = client.inspect("digits")["info"]["rows"]
        """
        return cast(IndexRecord, self._send_request("GET", f"/indexes/{check_reference(reference)}").json())

    def delete(self, reference: str) -> None:
        """Delete an index and its names from the service.

        Args:
            reference: The index's name or id. If it is one of several names, only that name is deleted.

        Raises:
            NotFoundError: The index does not exist.

        Example:
            >>> client.delete("digits")
        """
        self._send_request("DELETE", f"/indexes/{check_reference(reference)}")

    def submit(self, data: Any, labels: PerRowValues = None, **options: Unpack[BuildOptions]) -> JobRecord:
        """Upload the data and queue a build, without waiting for it.

        Args:
            data: As in `build`.
            labels: As in `build`.
            **options: As in `build`.

        Returns:
            The job. Its state may already be "done" if the index exists.

        Raises:
            InputError: An option is unknown or invalid, or the data, labels or ids cannot be used.
            BusyError: The service's queue stays full.

        Example:
            >>> job = client.submit(X, labels=y)
        """
        with open_build_request(data, labels, options) as request, open_progress_bar(False) as on_progress:
            return self._submit_request(encode_request(request), on_progress)

    def jobs(self) -> list[JobRecord]:
        """List the most recent jobs.

        Returns:
            Up to 50 jobs, newest first.

        Example:
            >>> failed = [job for job in client.jobs() if job["state"] == "failed"]
        """
        return list(self._send_request("GET", "/jobs").json())

    def job(self, id: str, wait: float = 0) -> JobRecord:
        """Get the current state of a job.

        Args:
            id: The job's id.
            wait: The maximum time to wait for the job to end, from 0 to 60 seconds.

        Returns:
            The job, with its `state`, `stage` and `progress`.

        Raises:
            NotFoundError: The job does not exist.

        Example:
            >>> state = client.job(job["id"], wait=10)["state"]
        """
        response = self._send_request("GET", f"/jobs/{quote(id, safe='')}", params={"wait": wait})
        return cast(JobRecord, response.json())

    def cancel(self, id: str) -> JobRecord:
        """Cancel a job. A job that has already ended is not changed.

        Args:
            id: The job's id.

        Returns:
            The job in its final state.

        Raises:
            NotFoundError: The job does not exist.

        Example:
            >>> job = client.cancel(job["id"])
        """
        return cast(JobRecord, self._send_request("POST", f"/jobs/{quote(id, safe='')}/cancel").json())

    def wait(self, job: JobRecord, *, progress: ProgressOption = None) -> JobRecord:
        """Block until a job has ended.

        Args:
            job: A job, as `submit`, `job` or `jobs` returns it.
            progress: As in `typicality.build`.

        Returns:
            The job in the state "done".

        Raises:
            BuildError: The job crashed or was cancelled.
            TypicalityError: The error with which the job failed, such as `InputError`.

        Example:
            >>> index = client.index(client.wait(job)["index"])
        """
        with open_progress_bar(progress) as on_progress:
            while job["state"] in ("queued", "running"):
                on_progress(job["stage"], job["progress"])
                job = self.job(job["id"], wait=POLL_INTERVAL)
        if job["state"] == "cancelled":
            raise BuildError(f"the job {job['id']} was cancelled")
        if job["state"] == "failed":
            assert job["error"] is not None
            raise from_problem(job["error"])
        return job

    def _build_and_download(self, request: BuildRequest, progress: ProgressOption) -> Index:
        with open_progress_bar(progress) as on_progress:
            encoded = encode_request(request)
            unnamed_body = encoded.body | {"name": None, "overwrite": None}
            is_cached = self._downloader.is_cached(unnamed_body)
            try:
                job = self._submit_request(encoded, on_progress, fail_fast=is_cached)
            except ServiceError as error:
                note = f"; the name {request.name!r} was not set" if request.name else ""
                return self._downloader.load_cached_or_raise(unnamed_body, error, note)
            job = self._wait_or_cancel(job, on_progress)
        assert job["index"] is not None
        aliases: list[CacheAlias] = [unnamed_body, request.name] if request.name else [unnamed_body]
        return self._downloader.get_or_download(self.inspect(job["index"]), aliases)

    def _wait_or_cancel(self, job: JobRecord, on_progress: ProgressCallback) -> JobRecord:
        try:
            return self.wait(job, progress=on_progress)
        except KeyboardInterrupt:
            with suppress(ServiceError):
                self._send_request("POST", f"/jobs/{job['id']}/cancel", fail_fast=True)
            raise

    def _submit_request(
        self, request: EncodedRequest, on_progress: ProgressCallback, *, fail_fast: bool = False
    ) -> JobRecord:
        # The first attempt succeeds if the service already has the uploads or the result.
        with suppress(NotFoundError):
            response = self._send_request("POST", "/builds", json=request.body, fail_fast=fail_fast)
            return cast(JobRecord, response.json())
        for upload in request.uploads:
            Uploader(self._transport, upload, on_progress).send_if_missing()
        return cast(JobRecord, self._send_request("POST", "/builds", json=request.body).json())

    def _load_text_previews(self, index_id: str) -> Array:
        return self._downloader.download_array(f"/indexes/{index_id}/texts")
