"""The web page's row lists: a search, a polygon in the embedding, or a row's neighbours."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel, Field

from typicality.audit.report import Finding
from typicality.core.labels import decode_rows
from typicality.core.types import Array
from typicality.errors import InputError, NotFoundError
from typicality.index import Index
from typicality.index.label_columns import collect_label_columns
from typicality_service.api.array_cache import NPY_RESPONSES
from typicality_service.api.dependencies import Context, IndexManifest, LoadedIndex, ProjectStore
from typicality_service.api.downloads import (
    TABLE_RESPONSES,
    TableFormat,
    make_npy_response,
    make_table_response,
)
from typicality_service.api.previews import describe_preview, load_previews
from typicality_service.api.routes.audit import MAX_PAGE_SIZE, Report
from typicality_service.api.row_selection import find_points_in_polygon, parse_polygon, search_rows
from typicality_service.api.schemas import RowRecord

router = APIRouter(prefix="/indexes/{reference}", tags=["selections"])
MAX_SEARCH_LENGTH = 1000


class SelectedRow(RowRecord):
    x: float | None = Field(None, description="With `y`, the row's position in the embedding.")
    y: float | None = None
    distance: float | None = Field(None, description="The distance from the row `neighbours_of`.")


class SelectionPage(BaseModel):
    total: int
    items: list[SelectedRow]


@dataclass(frozen=True)
class Selection:
    """Rows of `index`, in list order. `distances` is None unless they are a row and its neighbours."""

    index: Index
    text_previews: Array | None
    rows: Array
    distances: Array | None = None

    def collect_columns(self, entries: slice) -> dict[str, Array]:
        index = self.index
        rows = self.rows[entries]
        columns = {"row": rows}
        if index.ids is not None:
            columns["id"] = index.ids[rows]
        if "labels" in index.arrays:
            columns |= collect_label_columns(index.arrays["labels"][rows], index.info.get("label_names"))
        if self.text_previews is not None:
            has_text = rows < len(self.text_previews)  # an extended index has none for its added rows
            columns["text"] = np.full(len(rows), None)
            columns["text"][has_text] = decode_rows(self.text_previews[rows[has_text]])
        columns["density"] = index.density[rows]
        if "embedding" in index.arrays:
            columns["x"], columns["y"] = index.embedding[rows].T
        if self.distances is not None:
            columns["distance"] = self.distances[entries]
        return columns


async def _get_previews(context: Context, store: ProjectStore, manifest: IndexManifest) -> Array | None:
    return await load_previews(context.array_cache, store, manifest)


Previews = Annotated[Array | None, Depends(_get_previews)]


def _select_rows(
    index: LoadedIndex,
    previews: Previews,
    search: Annotated[
        str | None,
        Query(
            min_length=1, max_length=MAX_SEARCH_LENGTH, description="A row index, or part of an id or text."
        ),
    ] = None,
    polygon: Annotated[str | None, Query(description="Vertices in the embedding, as x,y,x,y,...")] = None,
    neighbours_of: Annotated[
        int | None, Query(ge=0, description="A row, to list with its neighbours.")
    ] = None,
) -> Selection:
    texts = previews if previews is not None and previews.ndim == 2 else None
    match search, polygon, neighbours_of:
        case str(query), None, None:
            return Selection(index, texts, search_rows(index, texts, query))
        case None, str(vertices), None:
            return Selection(index, texts, find_points_in_polygon(index.embedding, parse_polygon(vertices)))
        case None, None, int(row):
            if row >= len(index):
                raise NotFoundError(f"there is no row {row}; the index has {len(index)} rows")
            distances = np.insert(index.arrays["distances"][row].astype(np.float32), 0, 0)
            return Selection(index, texts, np.insert(index.neighbours[row], 0, row), distances)
    raise InputError("pass exactly one of search, polygon and neighbours_of")


SelectedRows = Annotated[Selection, Depends(_select_rows)]


@router.get("/selection", response_model=SelectionPage, response_model_exclude_none=True)
def list_selection(
    selection: SelectedRows,
    previews: Previews,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100,
) -> dict[str, Any]:
    """List one page of the selected rows, each with its text or thumbnail."""
    columns = selection.collect_columns(slice(offset, offset + limit))
    items = []
    for position in range(len(columns["row"])):
        item = {
            name: value for name, column in columns.items() if (value := column.item(position)) is not None
        }
        # Labels and ids are sent as strings, because JavaScript would round a large integer.
        for field in ("id", "label"):
            item[field] = ", ".join(str(item[name]) for name in item if name.startswith(field)) or None
        items.append(item | describe_preview(previews, item["row"]))
    return {"total": len(selection.rows), "items": items}


@router.get("/selection/export", response_class=Response, responses=TABLE_RESPONSES)
def export_selection(store: ProjectStore, selection: SelectedRows, format: TableFormat = "csv") -> Response:
    """Export all the selected rows as a file."""
    columns = selection.collect_columns(slice(None))
    return make_table_response(store, columns, f"{selection.index.id}-selection", format)


@router.get("/selection/rows", response_class=Response, responses=NPY_RESPONSES)
def fetch_selected_rows(selection: SelectedRows) -> Response:
    """Return the indices of all the selected rows, as a uint32 .npy file."""
    return make_npy_response(selection.rows.astype(np.uint32))


@router.get("/audit/findings/{finding}/rows", response_class=Response, responses=NPY_RESPONSES)
def fetch_finding_rows(report: Report, finding: Finding) -> Response:
    """Return the indices of all of a finding's rows, as a uint32 .npy file."""
    return make_npy_response(report.get_findings(finding)["row"].astype(np.uint32))
