"""The build request, its typed options, and the behaviour that both backends share."""

import json
from dataclasses import fields, replace
from typing import get_type_hints

import numpy as np
import pytest

import typicality
from processes import run_python
from typicality import BuildOptions, BuildParams, ExtendOptions, PlaceOptions, ReadOptions
from typicality.request.build_request import BuildRequest
from typicality.request.options import ColumnSelection
from typicality_service.building.backend import LocalBackend

DATA = np.random.default_rng(0).normal(size=(40, 3))


@pytest.fixture(params=["local", "client"])
def backend(request, tmp_path):
    if request.param == "local":
        yield LocalBackend(tmp_path)
    else:
        with request.getfixturevalue("service").client(cache=tmp_path) as client:
            yield client


def test_typed_options_match_the_dataclass_fields():
    read_types = {
        field.name: ColumnSelection if field.type == list[str] | None else field.type
        for field in fields(ReadOptions)
    }
    place_types = get_type_hints(PlaceOptions)
    assert place_types == read_types | {name: place_types[name] for name in ("ids", "encoder")}
    assert get_type_hints(ExtendOptions) == place_types | {"name": str | None, "overwrite": bool}
    assert get_type_hints(BuildOptions) == get_type_hints(ExtendOptions) | get_type_hints(BuildParams)


def test_request_round_trips_through_json():
    request = BuildRequest(
        "s3://bucket/rows.csv",
        labels="income",
        read=ReadOptions(exclude=["notes"], skip=2),
        params=BuildParams(gamma=0.25, embedding="none"),
        name="adult",
    )
    assert BuildRequest.from_json(json.loads(json.dumps(request.to_json()))) == request
    assert BuildRequest.from_json({"data": request.data}) == BuildRequest(request.data)
    with pytest.raises(TypeError, match="labels must be replaced by an upload id"):
        replace(request, labels=np.arange(3)).to_json()


def test_backend_builds_extends_places_and_deletes(backend):
    index = backend.build(DATA, embedding="none", name="backend-test")
    assert backend.index("backend-test").digest == index.digest
    assert backend.inspect("backend-test")["digest"] == index.digest
    assert len(backend.extend(index, DATA[:5] + 1)) == 45
    placement = backend.place(index, DATA[[7, 3]])
    assert placement.neighbours[:, 0].tolist() == [7, 3]
    assert placement.embedding is None
    with pytest.raises(typicality.InputError, match="unknown parameter gamma"):
        backend.extend(index, DATA, gamma=0.3)
    backend.delete("backend-test")
    assert index.id not in [summary["id"] for summary in backend.indexes()]


def test_build_warning_is_attributed_to_the_caller(backend):
    for build in (backend.build, typicality.build):
        with pytest.warns(UserWarning, match="'Cat' and 'cat' differ only in case") as caught:
            build(DATA, ["cat", "Cat"] * 20, embedding="none")
        assert [warning.filename for warning in caught] == [__file__]


def test_progress_bar_leaves_no_thread_and_does_not_set_the_start_method():
    code = """
import multiprocessing, threading
from typicality.core.progress import open_progress_bar
with open_progress_bar(True) as on_progress:
    on_progress("embed", 0.5)
print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
"""
    assert run_python(code) == "1 None"
