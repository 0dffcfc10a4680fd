"""The routes that the web page's lists, legend and export use."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path

from typicality.core.labels import pack_text
from typicality.index import Index
from typicality_service.api import row_selection
from typicality_service.api.row_selection import find_points_in_polygon, search_rows

IDS = ["=cmd", *(f"K{row}" for row in range(1, 50))]


@pytest.fixture(scope="module")
def index(service, digits):
    with service.client() as client:
        return client.build(digits[0][:50], [1.5, None] * 25, ids=IDS)


@pytest.mark.parametrize("seed", range(10))
def test_polygon_selection_matches_matplotlib(seed):
    rng = np.random.default_rng(seed)
    points = rng.uniform(-3, 3, (2000, 2)).astype(np.float32)
    vertices = rng.integers(-3, 4, (4 + 3 * seed, 2)).astype(
        float
    )  # self-intersecting, with horizontal edges
    expected = np.flatnonzero(Path(vertices).contains_points(points))
    assert np.array_equal(find_points_in_polygon(points, vertices), expected)


@pytest.mark.parametrize(
    ("query", "expected"),
    [("ÉTÉ", [0, 3]), ("a.", [1]), ("7", [4, 0, 2]), ("1", [1, 0]), ("\0", []), ("9" * 50, [])],
)
def test_search_lists_exact_matches_before_substrings(query, expected, monkeypatch):
    monkeypatch.setattr(row_selection, "SEARCH_CHUNK_ROWS", 3)
    index = Index("id", {"density": np.ones(7), "ids": np.array([17, 20, 30, 40, 7, 50, 60])}, {})
    text_previews = pack_text(np.array(["un été", "a.b", "ab 7", "Été"]))  # shorter, as after extend()
    assert search_rows(index, text_previews, query).tolist() == expected


def test_selection_routes_agree_and_escape_formulas(service, index):
    path = f"/v1/indexes/{index.id}/selection"
    query = {"neighbours_of": 0}
    expected_rows = [0, *index.neighbours[0]]
    assert (
        np.load(io.BytesIO(service.http.get(f"{path}/rows", params=query).content)).tolist() == expected_rows
    )
    exported = pd.read_csv(io.BytesIO(service.http.get(f"{path}/export", params=query).content))
    assert exported["id"].tolist() == ["'=cmd", *(IDS[row] for row in expected_rows[1:])]
    page = service.http.get(path, params=query | {"offset": 2, "limit": 9}).json()
    assert page["total"] == len(expected_rows)
    assert [(item["row"], item.get("label")) for item in page["items"]] == [
        (row, None if row % 2 else "1.5") for row in expected_rows[2:11]
    ]
    assert service.http.get(path, params={"search": "absent"}).json() == {"total": 0, "items": []}
    assert service.http.get(path, params={"search": "k4"}).json()["total"] == 11


@pytest.mark.parametrize(
    ("route", "status", "message"),
    [
        ("selection", 422, "exactly one"),
        ("selection?search=a&neighbours_of=1", 422, "exactly one"),
        ("selection?neighbours_of=50", 404, "no row 50"),
        ("selection?polygon=0,0,1,1", 422, "polygon must be"),
        ("selection?polygon=0,0,1,1,2", 422, "polygon must be"),
        ("selection?polygon=0,0,1,1,nan,2", 422, "polygon must be"),
        ("export?gamma=1", 422, "gamma"),
    ],
)
def test_invalid_query_is_rejected(service, index, route, status, message):
    response = service.http.get(f"/v1/indexes/{index.id}/{route}")
    assert response.status_code == status
    assert message in response.json()["detail"]


def test_equal_targets_have_one_color(service, index):
    quantiles = np.load(io.BytesIO(service.http.get(f"/v1/indexes/{index.id}/map").content))[3]
    assert quantiles.tolist() == [0.5, -1] * 25
    assert service.http.get(f"/v1/indexes/{index.id}/map/scale").json() == [{"value": 1.5, "quantile": 0.5}]


def test_file_name_is_deleted_with_its_index(service, digits):
    with service.client() as client:
        index = client.build(digits[0][:37], embedding="none")
        service.http.put(f"/v1/indexes/{index.id}/file-name", params={"name": "März.npy"}).raise_for_status()
        assert service.http.get("/v1/file-names").json()[index.id] == "März.npy"
        client.delete(index.id)
        client.build(digits[0][:37], embedding="none")
    assert index.id not in service.http.get("/v1/file-names").json()
