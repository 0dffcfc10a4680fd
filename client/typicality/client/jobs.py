"""The description of a job that the service returns."""

from typing import Any, Literal, TypedDict


class JobRecord(TypedDict):
    """The state of one build on the service.

    Attributes:
        id: The job's id.
        state: "queued" or "running", until the job ends as "done", "failed" or "cancelled".
        stage: The name of the current stage.
        progress: The completed fraction of the current stage.
        attempts: The number of times that a worker has started the job.
        created: The time of submission, in ISO 8601.
        ended: The time at which the job ended, if it has.
        request: The submitted request, as JSON.
        index: The id of the resulting index, once a build or an extension is done.
        arrays: The names of the resulting arrays, once a placement is done.
        error: The `title`, `status` and `detail` of the error, if the job failed.
    """

    id: str
    state: Literal["queued", "running", "done", "failed", "cancelled"]
    stage: str
    progress: float
    attempts: int
    created: str
    ended: str | None
    request: dict[str, Any]
    index: str | None
    arrays: list[str] | None
    error: dict[str, Any] | None
