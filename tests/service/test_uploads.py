"""Uploads in parts: resumption, verification, limits, access and garbage collection."""

import hashlib
import os
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from fastapi.testclient import TestClient

import typicality
from client_proxies import RelayHandler, run_proxy
from inputs.fixtures import encode_npy
from interrupted_upload import create_store, submit_with_interruptions
from processes import Service
from typicality.client.upload import Upload
from typicality.core.arrays import ChunkedArray
from typicality_service.api.app import create_app
from typicality_service.settings import Settings
from typicality_service.store.backends.local import LocalObjectStore
from typicality_service.store.garbage_collection import DAY, collect_garbage
from typicality_service.store.store import Store, open_object_store
from typicality_service.store.tokens import TokenStore

PART_SIZE = 2**16
CONTENT = np.random.default_rng(0).bytes(2 * PART_SIZE + 100)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("typicality.client.upload.PART_BYTES", PART_SIZE)


@pytest.fixture
def http(tmp_path, monkeypatch):
    """The API without workers, on the store `tmp_path`."""
    monkeypatch.setenv("TYPICALITY_MAX_UPLOAD_BYTES", str(4 * PART_SIZE))
    monkeypatch.setenv("TYPICALITY_MAX_ROWS", "50000")
    return TestClient(create_app(Settings(store=str(tmp_path))), base_url="http://localhost/v1")


def generate_dataset(seed):
    """An array of 8 parts."""
    return np.random.default_rng(seed).normal(size=(60, 1000))


def split_content(content, part_size=PART_SIZE):
    return [content[start : start + part_size] for start in range(0, len(content), part_size)]


def make_manifest(content, format="csv", part_size=PART_SIZE):
    digests = [hashlib.sha256(part).hexdigest() for part in split_content(content, part_size)]
    return {"format": format, "size": len(content), "part_size": part_size, "parts": digests}


def send_parts(http, content, indices, format="csv"):
    """Start the upload of `content`, send the parts `indices`, and return the upload's id."""
    upload_id = http.post("/uploads/multipart", json=make_manifest(content, format)).json()["id"]
    for index in indices:
        response = http.put(f"/uploads/{upload_id}/parts/{index}", content=split_content(content)[index])
        assert response.status_code == 204, response.text
    return upload_id


def get_missing_parts(http, content, format="csv"):
    return http.post("/uploads/multipart", json=make_manifest(content, format)).json()["missing_parts"]


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_each_interruption_resends_at_most_one_part(kind, service, tmp_path):
    path = tmp_path / "data.npy"
    np.save(path, generate_dataset(1))
    with (
        create_store(kind, tmp_path) as location,
        Service(location) if kind == "s3" else nullcontext(service) as replica,
        replica.client(cache=tmp_path / "cache") as client,
    ):
        resent_bytes = submit_with_interruptions(replica, path, PART_SIZE)
        job = client.wait(client.jobs()[0])
        assert client.index(job["index"]).digest == typicality.build(path).digest
        if kind == "s3":
            abandoned_manifest = make_manifest(CONTENT)
            upload_id = replica.http.post("/v1/uploads/multipart", json=abandoned_manifest).json()["id"]
            replica.http.put(
                f"/v1/uploads/{upload_id}/parts/0", content=CONTENT[:PART_SIZE]
            ).raise_for_status()
            object_store = open_object_store(location)
            assert collect_garbage(object_store, 0)["uploads"] == 2
            assert not object_store.list_modification_times("default/uploads")
    assert resent_bytes.pop("other parts") == 0
    assert all(0.9 * PART_SIZE <= count <= PART_SIZE for count in resent_bytes.values())


def test_parts_and_id_match_the_documented_ones(tmp_path):
    rng = np.random.default_rng(2)
    path = tmp_path / "data.csv"
    for size in [1, PART_SIZE, PART_SIZE + 1, 2 * PART_SIZE, 2**20 + 1, *rng.integers(1, 2**22, 10)]:
        content = rng.bytes(size)
        path.write_bytes(content)
        upload = Upload(path)
        assert [b"".join(part) for part in upload.iter_parts()] == split_content(content)
        digests = make_manifest(content)["parts"]
        text = f"{size} {PART_SIZE} {' '.join(digests)}"
        multipart_id = f"{hashlib.sha256(text.encode()).hexdigest()}-{len(digests)}.csv"
        assert upload.id == (multipart_id if size > PART_SIZE else f"{digests[0]}.csv")


def test_small_upload_takes_four_requests_and_a_large_one_two_more_than_its_parts(service, tmp_path):
    for data, expected_count in ((generate_dataset(3)[:, :3], 4), (generate_dataset(3), 3 + 2 + 8)):
        with service.client(cache=tmp_path) as client:
            requests = []
            client._transport.http.event_hooks["request"].append(requests.append)
            job = client.submit(data)
            assert len(requests) == expected_count
            client.wait(job)


def test_tables_directories_and_labels_in_parts_give_the_local_index(service, tmp_path):
    data = generate_dataset(4)
    labels = [f"{row % 2}" * 1000 for row in range(len(data))]
    (tmp_path / "tables").mkdir()
    for name, rows in (("a", data[:30]), ("b", data[30:])):
        np.savetxt(tmp_path / f"tables/{name}.csv", rows[:, :100], delimiter=",")
    with service.client(cache=tmp_path / "cache") as client:
        for arguments in ((data, labels), (tmp_path / "tables/a.csv",), (tmp_path / "tables",)):
            job = client.wait(client.submit(*arguments))
            assert all("-" in job["request"][field] for field in ("data", "labels")[: len(arguments)])
            assert client.index(job["index"]).digest == typicality.build(*arguments).digest


def test_corrupt_parts_are_reported_and_only_they_are_sent_again(service, tmp_path):
    data = generate_dataset(5)
    with (
        run_proxy(RelayHandler, service.url) as proxy,
        typicality.Client(proxy.url, cache=tmp_path) as client,
    ):
        directory = service.store / "default/uploads" / client.wait(client.submit(data))["request"]["data"]
        (directory / "2/data").write_bytes(bytes(PART_SIZE))
        (directory / "5/data").unlink()
        with pytest.raises(typicality.CorruptError, match="upload it again"):
            client.build(data, seed=1)
        proxy.bytes_by_part.clear()
        assert client.build(data, seed=1).digest == typicality.build(data, seed=1).digest
        assert set(proxy.bytes_by_part) == {2, 5}


def test_upload_continues_after_its_parts_are_collected(service, tmp_path):
    data = generate_dataset(6)
    directory = service.store / "default/uploads" / Upload(ChunkedArray(data)).id
    with (
        run_proxy(RelayHandler, service.url) as proxy,
        typicality.Client(proxy.url, cache=tmp_path) as client,
    ):
        proxy.interruptions[3] = (0, lambda: shutil.rmtree(directory))
        assert len(client.build(data)) == len(data)
    assert proxy.bytes_by_part[0] == 2 * PART_SIZE


def test_file_that_changes_during_its_upload_is_rejected(service, tmp_path):
    path = tmp_path / "data.csv"
    path.write_bytes(bytes(2**21))

    def modify_file(*_):
        with path.open("r+b") as file:
            file.seek(2**21 - 1)
            file.write(b"1")

    with service.client(cache=tmp_path) as client, pytest.raises(typicality.InputError, match="changed"):
        client.build(path, progress=modify_file)


def test_upload_exists_only_when_every_part_matches_its_manifest(http, tmp_path):
    upload_id = send_parts(http, CONTENT, [2, 0])
    part = split_content(CONTENT)[1]
    for index, content, cause in (
        (1, part[::-1], "SHA-256"),
        (0, part, "SHA-256"),
        (1, part[:-1], "65,535 bytes"),
        (1, part + b"0", "must have 65,536 bytes"),
        (1, iter([part, b"0"]), "must have 65,536 bytes"),
        (3, part, "from 0 to 2"),
        (-2, part, "from 0 to 2"),
    ):
        response = http.put(f"/uploads/{upload_id}/parts/{index}", content=content)
        assert response.status_code == 422
        assert cause in response.json()["detail"]
    assert get_missing_parts(http, CONTENT) == [1]
    assert http.get(f"/uploads/{upload_id}").status_code == 404
    assert http.post("/builds", json={"data": upload_id}).status_code == 404

    send_parts(http, CONTENT, [1])
    assert get_missing_parts(http, CONTENT) == []
    assert http.get(f"/uploads/{upload_id}").json() == {"id": upload_id, "size": len(CONTENT), "shape": None}
    with Store(open_object_store(tmp_path)).uploads.open_upload(upload_id) as path:
        assert path.read_bytes() == CONTENT
    assert not list(tmp_path.glob("_drafts/*"))


def test_other_content_or_another_manifest_cannot_take_an_id(http):
    manifest = make_manifest(CONTENT)
    variants = [
        {},
        {"size": len(CONTENT) + 1},
        {"part_size": PART_SIZE + 1},
        {"parts": manifest["parts"][::-1]},
    ]
    ids = [http.post("/uploads/multipart", json=manifest | variant).json()["id"] for variant in variants]
    manifest_text = f"{len(CONTENT)} {PART_SIZE} {' '.join(manifest['parts'])}"
    ids.append(http.post("/uploads?format=csv", content=manifest_text).json()["id"])
    assert len(set(ids)) == len(ids)
    assert http.put(f"/uploads/{ids[-1]}/parts/0", content=CONTENT[:PART_SIZE]).status_code == 404


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"size": 4 * PART_SIZE + 1, "part_size": 2 * PART_SIZE}, 413, "TYPICALITY_MAX_UPLOAD_BYTES"),
        ({"size": PART_SIZE}, 422, "give 1 parts"),
        ({"size": 0, "parts": []}, 422, "size"),
        ({"part_size": 2**29}, 422, "part_size"),
        ({"parts": ["../x"] * 3}, 422, "parts.0"),
        ({"format": "exe"}, 422, "format"),
    ],
)
def test_invalid_manifest_is_rejected_and_stores_nothing(http, tmp_path, fields, status, cause):
    response = http.post("/uploads/multipart", json=make_manifest(CONTENT) | fields)
    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert not (tmp_path / "default/uploads").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CONTENT, "does not start with a .npy header"),
        (encode_npy(np.zeros((100, 100)))[:-1], "complete .npy"),
        (encode_npy(np.array([CONTENT], object)), "pickled"),
        (encode_npy(np.zeros(2 * PART_SIZE, np.uint8)), "TYPICALITY_MAX_ROWS"),
    ],
    ids=["no header", "truncated", "pickled", "too many rows"],
)
def test_invalid_array_is_rejected_at_its_first_part(http, content, cause):
    upload_id = send_parts(http, content, [], "npy")
    assert cause in http.put(f"/uploads/{upload_id}/parts/0", content=content[:PART_SIZE]).json()["detail"]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_array_in_parts_has_its_shape_recorded(http, version):
    content = encode_npy(np.zeros((100, 50, 2)), version)
    upload_id = send_parts(http, content, [0, 1], "npy")
    assert get_missing_parts(http, content, "npy") == []
    assert http.get(f"/uploads/{upload_id}").json()["shape"] == [100, 50, 2]


def test_job_rejects_a_non_finite_value_in_a_later_part(service, tmp_path):
    data = generate_dataset(7)
    data[50, 0] = np.nan
    content = encode_npy(data)
    with service.client(cache=tmp_path) as client:
        upload_id = send_parts(client._transport.http, content, range(8), "npy")
        assert get_missing_parts(client._transport.http, content, "npy") == []
        with pytest.raises(typicality.InputError, match="row 50"):
            client.wait(service.http.post("/v1/builds", json={"data": upload_id}).json())


def test_part_may_exceed_the_size_limit_of_json_bodies(service):
    content = bytes(2**21)
    status = service.http.post("/v1/uploads/multipart", json=make_manifest(content, part_size=2**21)).json()
    assert service.http.put(f"/v1/uploads/{status['id']}/parts/0", content=content).status_code == 204


def test_retry_of_a_stored_file_or_part_does_not_store_it_again(http, monkeypatch):
    """A request that timed out while the store was slow would otherwise time out in every retry."""
    first_response = http.post("/uploads?format=csv", content=CONTENT)
    send_parts(http, CONTENT, [0])
    keys = []
    put_file = LocalObjectStore.put_file

    def record_put(self, path, key, *arguments):
        keys.append(key)
        put_file(self, path, key, *arguments)

    monkeypatch.setattr(LocalObjectStore, "put_file", record_put)
    assert http.post("/uploads?format=csv", content=CONTENT).json() == first_response.json()
    upload_id = send_parts(http, CONTENT, [0, 1])
    assert [key for key in keys if not key.endswith(".json")] == [f"default/uploads/{upload_id}/1/data"]


def test_parts_are_limited_to_the_project_and_need_write_access(http, tmp_path):
    tokens = TokenStore(open_object_store(tmp_path))

    def use_token(name, project, write):
        http.headers["Authorization"] = f"Bearer {tokens.create(name, project, write=write)}"

    use_token("writer", "red", write=True)
    upload_id = send_parts(http, CONTENT, [0, 1])
    last_part = {"url": f"/uploads/{upload_id}/parts/2", "content": split_content(CONTENT)[2]}
    use_token("reader", "red", write=False)
    assert http.put(**last_part).status_code == 403
    assert http.post("/uploads/multipart", json=make_manifest(CONTENT)).status_code == 403
    use_token("other", "blue", write=True)
    assert http.put(**last_part).status_code == 404
    assert get_missing_parts(http, CONTENT) == [0, 1, 2]
    assert collect_garbage(open_object_store(tmp_path), -1)["uploads"] == 2


def test_garbage_collection_deletes_abandoned_parts_and_keeps_resumed_ones(http, tmp_path):
    send_parts(http, CONTENT[::-1], [0, 1])
    resumed_id = send_parts(http, CONTENT, [0])
    for path in tmp_path.glob("default/uploads/**/*"):
        os.utime(path, (path.stat().st_mtime - 2 * DAY,) * 2)
    assert get_missing_parts(http, CONTENT) == [1, 2]
    assert collect_garbage(open_object_store(tmp_path), DAY)["uploads"] == 1
    assert [path.name for path in tmp_path.glob("default/uploads/*")] == [resumed_id]
    assert get_missing_parts(http, CONTENT) == [1, 2]
