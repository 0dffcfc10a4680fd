"""Limits on a build's input, and the estimate of its memory use."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import psutil
from pydantic import BaseModel, BeforeValidator, NonNegativeInt

from typicality.core.resources import apply_memory_limits
from typicality.core.strings import count_bytes, is_text
from typicality.core.types import Array
from typicality.errors import TooLargeError
from typicality.request.build_params import BuildParams
from typicality_service.kernels.base import CPU_LANDMARKS, count_fitted_points
from typicality_service.settings import EnvironmentSettings

GIB = 2**30
TEXT_COPIES = 3  # of labels and ids: as read, in canonical form, and sorted or encoded
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_ENCODER = "timm/resnet18.a1_in1k"


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


CommaSeparated = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]


class Limits(BaseModel, frozen=True):
    """Bounds on a request's input. Only `from_environment` reads the environment.

    Attributes:
        roots: The directories and s3:// prefixes from which a request may read data. None allows all.
        encoders: The pretrained models that a request may use. None allows all.
    """

    max_upload_bytes: NonNegativeInt = 64 * GIB
    max_unpacked_bytes: NonNegativeInt = 256 * GIB
    max_rows: NonNegativeInt = 200_000_000
    max_columns: NonNegativeInt = 2**26
    max_files: NonNegativeInt = 20_000_000
    max_queue: NonNegativeInt = 1000
    roots: CommaSeparated | None = None
    encoders: CommaSeparated | None = None

    @classmethod
    def from_environment(cls, *, is_service: bool) -> Self:
        """Read each limit from TYPICALITY_<NAME>. `roots` and `encoders` apply only if `is_service`."""
        ignored_fields = set() if is_service else {"roots", "encoders"}
        return cls(**_LimitSettings.from_flags().model_dump(exclude=ignored_fields))

    def check_limit(self, quantity: str, count: int) -> None:
        """Raise `TooLargeError` if `count` exceeds the field `max_<quantity>`."""
        limit = getattr(self, f"max_{quantity}")
        if count > limit:
            raise TooLargeError(
                f"the input has at least {count:,} {quantity.replace('_', ' ')}, which exceeds the limit of "
                f"{limit:,} (TYPICALITY_MAX_{quantity.upper()})"
            )

    def check_shape(self, shape: Sequence[int]) -> None:
        self.check_limit("rows", math.prod(shape[:1]))
        self.check_limit("columns", math.prod(shape[1:]))

    def allows_encoder(self, encoder: str) -> bool:
        return self.encoders is None or encoder in self.encoders


class _LimitSettings(EnvironmentSettings, Limits, frozen=True):  # type: ignore[misc]
    """`Limits` from the environment, with a service's defaults."""

    roots: CommaSeparated = ()
    encoders: CommaSeparated = (TEXT_ENCODER, IMAGE_ENCODER)


def estimate_memory(
    row_count: int,
    column_count: int,
    params: BuildParams,
    landmark_count: int = CPU_LANDMARKS,
    *,
    text_bytes: int = 0,
) -> int:
    """A build's peak memory in bytes, excluding its input. `text_bytes` is the size of its labels and ids."""
    fitted_count = count_fitted_points(row_count, params, landmark_count)
    neighbour_count = 0 if params.embedding == "none" else 3 * params.perplexity
    reduced_dimension = min(column_count, 64)
    bytes_per_row = 4 * reduced_dimension + 362
    bytes_per_fitted_point = 12 * reduced_dimension + 20 * neighbour_count
    numeric_bytes = (
        0.4 * GIB + row_count * bytes_per_row + fitted_count * bytes_per_fitted_point + 8000 * column_count
    )
    return int(numeric_bytes) + TEXT_COPIES * text_bytes


def count_text_bytes(*arrays: Array | None) -> int:
    """The `text_bytes` of these labels and ids. The estimate's cost per row already covers numeric ones."""
    return sum(count_bytes(array) for array in arrays if array is not None and is_text(array))


def check_memory(required_bytes: int, available_bytes: int) -> None:
    if required_bytes > available_bytes:
        raise TooLargeError(
            f"this build needs about {required_bytes / GIB:.1f} GiB of memory, but at most "
            f"{available_bytes / GIB:.1f} GiB is available; use fewer rows or columns, a lower perplexity, "
            'quality="fast" or a larger machine'
        )


def get_machine_memory() -> int:
    """The machine's memory in bytes, or the limit of a cgroup or of Slurm if that is lower."""
    return apply_memory_limits(int(psutil.virtual_memory().total))
