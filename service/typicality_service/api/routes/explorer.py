"""The data that the web page shows for an index, and the index's export."""

import math
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from typicality.core.labels import encode_classes, find_labelled_rows, unpack_text
from typicality.core.strings import read_terminated
from typicality.core.types import Array
from typicality.errors import NotFoundError
from typicality.index import Index
from typicality.index.label_columns import collect_label_columns, compute_color_values
from typicality.index.partition import compute_ranking_score
from typicality_service.api.array_cache import NPY_RESPONSES
from typicality_service.api.dependencies import Context, IndexManifest, LoadedIndex, ProjectStore
from typicality_service.api.downloads import (
    TABLE_RESPONSES,
    TableFormat,
    make_npy_response,
    make_table_response,
)
from typicality_service.api.previews import describe_preview, load_previews
from typicality_service.api.schemas import RowRecord
from typicality_service.building.backend import find_text_previews

router = APIRouter(prefix="/indexes/{reference}", tags=["indexes"])
MAX_POINTS = 1_000_000
SCALE_TICK_COUNT = 5


class ScaleTick(BaseModel):
    value: float
    quantile: float = Field(description="The number that stands for `value` in the map's fourth row.")


@router.get("/map", response_class=Response, responses=NPY_RESPONSES)
def fetch_map(index: LoadedIndex) -> Response:
    """Return a float32 .npy file of shape (4, n). An index of over a million rows is subsampled evenly.

    Its four rows are x, y, the fraction of rows that rank higher for the high-density set H, and the class
    index or the target's quantile, which is -1 for an unlabelled row.
    """
    selection = slice(None, None, math.ceil(len(index) / MAX_POINTS))
    labels = index.arrays.get("labels")
    scores = compute_ranking_score(index.density, labels, per_class=index.info["params"]["per_class"])
    if (values := _get_numeric_labels(index)) is not None:
        is_labelled = ~np.isnan(values)
        color_values = np.full(len(index), -1.0)
        color_values[is_labelled] = _compute_tied_quantiles(values[is_labelled])
    else:
        classes = encode_classes(labels)
        color_values = np.zeros(len(index)) if classes is None else classes
    table = np.vstack(
        [index.embedding[selection].T, _compute_quantiles(-scores[selection]), color_values[selection]],
        dtype=np.float32,
    )
    return make_npy_response(table)


@router.get("/map/scale")
def fetch_label_scale(index: LoadedIndex) -> list[ScaleTick]:
    """Return the distinct quartiles and extremes of a numeric target, or of the rows' label counts."""
    values = _get_numeric_labels(index)
    if values is None or not len(values := np.sort(values[~np.isnan(values)])):
        return []
    positions = np.linspace(0, len(values) - 1, SCALE_TICK_COUNT).round().astype(int)
    ticks = dict(zip(values[positions], _compute_tied_quantiles(values)[positions], strict=True))
    return [ScaleTick(value=value, quantile=quantile) for value, quantile in ticks.items()]


@router.get("/rows/{row}", response_model=RowRecord)
async def inspect_row(
    context: Context, store: ProjectStore, manifest: IndexManifest, row: Annotated[int, Path(ge=0)]
) -> dict[str, Any]:
    """Return one row's id, label and density, and the start of its text or a thumbnail."""
    cache = context.array_cache
    info = manifest["info"]
    if row >= info["rows"]:
        raise NotFoundError(f"there is no row {row}; the index has {info['rows']} rows")
    record: dict[str, Any] = {"row": row}
    for array_name, field in {"density": "density", "ids": "id"}.items():
        if array_name in manifest["arrays"]:
            values = (await cache.get_array(store.indexes, manifest, array_name))[row : row + 1]
            record[field] = (unpack_text(values) if values.ndim == 2 else values).item()
    if "ids_utf8" in manifest["arrays"]:
        packed_ids = await cache.get_array(store.indexes, manifest, "ids_utf8")
        record["id"] = await run_in_threadpool(read_terminated, packed_ids, row)
    if "labels" in manifest["arrays"]:
        labels = (await cache.get_array(store.indexes, manifest, "labels"))[row : row + 1]
        if find_labelled_rows(labels)[0]:
            columns = collect_label_columns(labels, info.get("label_names"))
            record["label"] = ", ".join(str(column.item()) for column in columns.values())
    # Labels and ids are sent as strings, because JavaScript would round a large integer.
    record |= {field: str(record[field]) for field in ("label", "id") if field in record}
    return record | describe_preview(await load_previews(cache, store, manifest), row)


@router.get("/texts", response_class=Response, responses=NPY_RESPONSES)
async def fetch_texts(
    request: Request, context: Context, store: ProjectStore, manifest: IndexManifest
) -> Response:
    """Return the start of each row's text as a uint8 .npy file, with one zero-padded UTF-8 string per row."""
    stage_manifest = await run_in_threadpool(find_text_previews, store, manifest["info"])
    return await context.array_cache.make_response(request, store.stages, stage_manifest, "preview")


@router.get("/export", response_class=Response, responses=TABLE_RESPONSES)
def export_rows(
    store: ProjectStore,
    index: LoadedIndex,
    format: TableFormat = "csv",
    gamma: Annotated[float | None, Query(description="The fraction in H. By default, the index's.")] = None,
) -> Response:
    """Export the per-row results as a file."""
    if gamma is not None:
        high, low = index.split(gamma)
        index = Index(index.id, index.arrays | {"high": high, "low": low}, index.info)
    return make_table_response(store, index.columns(), index.id, format)


def _get_numeric_labels(index: Index) -> Array | None:
    """Return the number that colors each row, NaN if it is unlabelled, or None if no gradient applies."""
    labels = index.arrays.get("labels")
    if labels is None or (index.task == "classification" and index.info["classes"]):
        return None
    return np.where(find_labelled_rows(labels), compute_color_values(labels), np.nan)


def _compute_tied_quantiles(values: Array) -> Array:
    """Return each value's quantile. Equal values share the mean of their quantiles."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    quantiles: Array = (np.cumsum(counts) - counts / 2) / len(values)
    return quantiles[inverse]


def _compute_quantiles(values: Array) -> Array:
    quantiles = np.empty(len(values))
    quantiles[np.argsort(values)] = (np.arange(len(values)) + 0.5) / len(values)
    return quantiles
