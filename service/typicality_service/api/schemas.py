"""The schemas of request and response bodies."""

from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from typicality.core.multipart import MAX_PART_COUNT
from typicality.request.build_params import BuildParams
from typicality.request.formats import FORMATS
from typicality.request.read_options import ReadOptions
from typicality_service.store.jobs import JobState

# With str_max_length, pydantic also rejects unpaired surrogates, which a response could not encode.
STRICT_CONFIG = ConfigDict(extra="forbid", strict=True, str_max_length=4096)
MIN_PART_BYTES = 2**16  # the first part must contain a whole .npy header
MAX_PART_BYTES = 2**28


def _create_schema(options: Any) -> Any:
    """Create a model that checks the field types of a dataclass. The dataclass itself checks the values."""
    definitions: dict[str, Any] = {field.name: (field.type, field.default) for field in fields(options)}
    return create_model(options.__name__, __config__=STRICT_CONFIG, __doc__=options.__doc__, **definitions)


ParamsSchema = _create_schema(BuildParams)
ReadSchema = _create_schema(ReadOptions)


class BuildRequest(BaseModel):
    model_config = STRICT_CONFIG

    data: str = Field(description="An upload id, or a file:// or s3:// URL under one of the service's roots.")
    labels: str | None = Field(None, description="A column name, or the id of an uploaded .npy file.")
    ids: str | None = Field(None, description="The row ids, in the same form as `labels`.")
    read: ReadSchema = ReadSchema()  # type: ignore[valid-type]
    params: ParamsSchema = ParamsSchema()  # type: ignore[valid-type]
    name: str | None = Field(None, description="A name by which to fetch the index.")
    overwrite: bool = Field(False, description="Reassign `name` even if it refers to other data.")
    base: str | None = Field(
        None, description="The index to extend or to place the rows on. Its params apply."
    )
    append: bool = Field(
        True, description="With `base`: build an extended index (true), or only place the rows."
    )
    warnings: list[str] = Field([], max_length=16, description="Messages to add to the index's warnings.")
    label_field: int | None = Field(None, ge=0, description="Where a dataset's items had the labels.")


class Problem(BaseModel):
    title: str = Field(description="The name of the error's class in the Python client.")
    status: int
    detail: str


class UploadRecord(BaseModel):
    id: str
    size: int
    shape: list[int] | None


class MultipartRequest(BaseModel):
    model_config = STRICT_CONFIG

    format: str = Field(description="The file's suffix.", json_schema_extra={"enum": [*FORMATS]})
    size: int = Field(ge=1, description="The file's size in bytes.")
    part_size: int = Field(
        ge=MIN_PART_BYTES, le=MAX_PART_BYTES, description="The size in bytes of every part but the last."
    )
    parts: list[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = Field(
        max_length=MAX_PART_COUNT, description="The SHA-256 of each part, in order."
    )

    @model_validator(mode="after")
    def check_part_count(self) -> Self:
        expected_count = -(-self.size // self.part_size)
        if len(self.parts) != expected_count:
            raise ValueError(
                f"size and part_size give {expected_count} parts, but parts has {len(self.parts)}"
            )
        return self


class MultipartStatus(BaseModel):
    id: str
    missing_parts: list[int] = Field(description="The indices of the parts to send, counting from 0.")


class JobRecord(BaseModel):
    id: str
    state: JobState
    stage: str
    progress: float = Field(description="The completed fraction of `stage`.")
    attempts: int
    created: str
    ended: str | None = None
    request: dict[str, Any]
    index: str | None = Field(None, description="The index's id, once done.")
    arrays: list[str] | None = Field(None, description="The names of a placement's arrays, once done.")
    error: Problem | None = None


class IndexSummary(BaseModel):
    id: str
    names: list[str]
    info: dict[str, Any]


class ArrayRecord(BaseModel):
    dtype: str
    shape: list[int]
    digest: str


class IndexRecord(BaseModel):
    id: str
    digest: str = Field(description="A hash of the arrays' contents.")
    arrays: dict[str, ArrayRecord]
    info: dict[str, Any]
    summary: dict[str, str] = Field(description="`info`, formatted as lines of text.")


class RowRecord(BaseModel):
    row: int
    density: float
    id: str | None = None
    label: str | None = None
    text: str | None = None
    image: str | None = Field(None, description="A PNG as a data: URL.")


class AuditRecord(BaseModel):
    rows: int
    kept: int = Field(description="The number of rows to keep.")
    counts: dict[str, int] = Field(description="The length of the list of each finding that applies.")
    rates: dict[str, float] = Field(description="The fraction of the rows that each finding affects.")
    summary: dict[str, str] = Field(description="The findings, formatted as lines of text.")


class FindingRecord(RowRecord):
    x: float | None = Field(None, description="With `y`, the row's position in the embedding.")
    y: float | None = None
    suggested_label: str | None = None
    score: float | None = Field(None, description="For a label error or an outlier; higher is worse.")
    group: int | None = Field(None, description="For a duplicate or a conflict, the number of its group.")
    test_row: int | None = Field(None, description="For leakage, the test row that repeats `row`.")


class FindingPage(BaseModel):
    total: int
    items: list[FindingRecord]
