"""The real client and plain HTTP against a real service."""

import io
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import typicality
from inputs.fixtures import encode_npy
from processes import Service

DATA = np.random.default_rng(3).normal(size=(200, 4))
LABELS = np.arange(200) % 3


@pytest.fixture
def client(service, tmp_path):
    with service.client(cache=tmp_path) as client:
        yield client


def count_requests(service, route):
    return sum(record["route"] == route for record in service.get_log_records("request"))


def test_rest_gives_the_same_index_as_a_local_build_and_trains(client, digits):
    index = client.build(*digits, name="digits", gamma=0.4)
    local = typicality.build(*digits, gamma=0.4)
    assert (index.id, index.digest) == (local.id, local.digest)
    assert client.index("digits").digest == client.index(index.id).digest == index.digest

    torch.manual_seed(0)
    x, y = torch.tensor(digits[0] / 16).float(), torch.tensor(digits[1])
    model = torch.nn.Linear(64, 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    loader = torch.utils.data.DataLoader(
        list(zip(x, y, strict=True)), batch_sampler=typicality.TypicalitySampler(index, 50)
    )
    for inputs, targets in [*loader, *loader]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert (model(x).argmax(1) == y).float().mean() > 0.85


def test_known_data_is_not_sent_again(service, client):
    client.build(DATA + 1, LABELS)
    upload_count = count_requests(service, "upload")
    fetch_count = count_requests(service, "fetch_array")
    client.build(np.asfortranarray(DATA + 1), LABELS.tolist())
    assert count_requests(service, "fetch_array") == fetch_count
    client.build(DATA + 1, LABELS, gamma=0.3)
    assert count_requests(service, "upload") == upload_count


def test_progress_reaches_the_callback_and_the_bar(client, blobs, capsys):
    progress_events = []
    client.build(blobs[0] + 1, progress=lambda stage, done: progress_events.append((stage, done)))
    assert ("upload", 1) in progress_events
    assert {stage for stage, _ in progress_events} & {"reduce", "neighbours", "embed"}
    client.build(DATA + 2, progress=True)
    assert "upload     [####" in capsys.readouterr().err


def test_build_fetch_and_delete_over_plain_http(service):
    http = service.http
    upload = http.post("/v1/uploads", content=encode_npy(np.asfortranarray(DATA).astype(">f8"))).json()
    started = http.post("/v1/builds", json={"data": upload["id"], "name": "plain", "params": {"gamma": 0.25}})
    job = http.get(started.headers["Location"], params={"wait": 60}).json()
    assert (started.status_code, job["state"]) == (202, "done")
    assert job["id"] in [other["id"] for other in http.get("/v1/jobs").json()]
    assert {"plain"} <= {name for index in http.get("/v1/indexes").json() for name in index["names"]}

    fetched = http.get("/v1/indexes/plain/arrays/high")
    assert np.array_equal(np.load(io.BytesIO(fetched.content)), typicality.build(DATA, gamma=0.25).high)
    assert http.get(fetched.url, headers={"If-None-Match": fetched.headers["ETag"]}).status_code == 304
    assert http.delete("/v1/indexes/plain").status_code == 204
    assert http.get(f"/v1/indexes/{job['index']}").status_code == 404
    assert http.get("/docs").is_success


@pytest.mark.parametrize(
    ("path", "options", "status", "cause"),
    [
        ("uploads", {"content": b""}, 422, "empty"),
        ("uploads", {"content": encode_npy(DATA)[:-8]}, 422, "complete .npy"),
        ("uploads", {"content": encode_npy(np.array([{}]), allow_pickle=True)}, 422, "pickled"),
        ("uploads", {"content": encode_npy(np.array([[1.0], [np.nan]]))}, 422, "row 1"),
        ("uploads?sha256=00", {"content": encode_npy(DATA + 7)}, 422, "SHA-256"),
        ("uploads?format=exe", {"content": b"MZ"}, 422, "format"),
        ("builds", {"json": {}}, 422, "data"),
        ("builds", {"content": b"{", "headers": {"Content-Type": "application/json"}}, 422, "JSON"),
        ("builds", {"json": {"data": "../x"}}, 404, "no upload"),
        ("builds", {"json": {"data": "x", "params": {"gamma": 2}}}, 422, "gamma"),
        ("builds", {"json": {"data": "x", "gamma": 0.2}}, 422, "gamma"),
        ("builds", {"json": {"data": "x", "name": "a/b"}}, 422, "a name is"),
        ("builds", {"json": {"data": "x" * 2**21}}, 413, "at most"),
        ("jobs/none/cancel", {}, 404, "no job"),
        ("nothing", {}, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_problem_json_and_stores_nothing(service, path, options, status, cause):
    def list_stored_paths():
        return {
            path
            for part in ("default/uploads", "_queue", "_drafts")
            for path in (service.store / part).glob("*")
        }

    before = list_stored_paths()
    response = service.http.post(f"/v1/{path}", **options)
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/problem+json")
    assert cause in response.json()["detail"]
    assert list_stored_paths() <= before


def test_client_raises_the_error_class_from_the_service(client):
    client.build(DATA, name="taken")
    with pytest.raises(typicality.ConflictError, match="overwrite"):
        client.build(DATA[1:], name="taken")
    with pytest.raises(typicality.InputError, match="labels that are classes"):
        client.build(DATA, per_class=True)
    with pytest.raises(typicality.NotFoundError, match="absent"):
        client.index("absent")
    client.delete("taken")
    with pytest.raises(typicality.NotFoundError):  # although it is in the cache
        client.index("taken")


def test_every_listener_is_on_loopback(service):
    assert len(service.get_listening_addresses()) > 2
    assert {address.ip for address in service.get_listening_addresses()} == {"127.0.0.1"}


def test_cached_index_is_used_when_the_service_is_down(tmp_path):
    with Service(tmp_path / "store") as service, service.client(cache=tmp_path, patience=0) as client:
        index = client.build(DATA, name="kept")
        service.process.terminate()
        service.process.wait(60)
        for fetch in (
            lambda: client.index("kept"),
            lambda: client.index(index.id),
            lambda: client.build(DATA),
        ):
            with pytest.warns(UserWarning, match="last fetched"):
                assert fetch().digest == index.digest
        with pytest.raises(typicality.ServiceError, match="cannot reach"):
            client.index("other")


def test_eight_ranks_download_once(service, client, tmp_path):
    index = client.build(DATA, LABELS, name="ranks")
    before = count_requests(service, "fetch_array")
    client_code = f"typicality.Client({service.url!r}, cache={str(tmp_path / 'new')!r})"
    code = f"import typicality; print({client_code}.index('ranks').digest)"
    ranks = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(8)
    ]
    assert {rank.communicate()[0].strip() for rank in ranks} == {index.digest}
    assert count_requests(service, "fetch_array") - before == len(index.arrays)


def test_corrupt_or_unwritable_cache_falls_back_to_a_download(service, client, tmp_path):
    index = client.build(DATA, LABELS, name="ranks")
    next(tmp_path.glob("*.npz")).write_bytes(b"junk")
    assert client.index("ranks").digest == index.digest
    (tmp_path / "file").touch()
    with (
        service.client(cache=tmp_path / "file") as uncached_client,
        pytest.warns(UserWarning, match="cannot cache"),
    ):
        assert uncached_client.index("ranks").digest == index.digest


def test_concurrent_equal_requests_cause_one_build(service, client):
    with ThreadPoolExecutor(4) as pool:
        indexes = list(pool.map(lambda name: client.build(DATA + 9, name=name), "abcd"))
    assert len({index.info["created"] for index in indexes}) == 1
    assert not any(report.get("cached") for report in indexes[0].info["stages"].values())


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        ("stratified", {}),
        ("uniform", {"independent": True}),
        ("typicality", {"gamma": 0.3, "unbiased": True}),
        ("importance", {"scores": np.arange(200.0)}),
    ],
)
def test_streamed_batches_match_the_python_sampler(service, client, sampler, options):
    index = client.build(DATA, LABELS)
    json_options = dict(options)
    if "scores" in options:
        upload = service.http.post("/v1/uploads", content=encode_npy(options["scores"])).json()
        json_options["scores"] = upload["id"]
    query = {
        "sampler": sampler,
        "batch_size": 30,
        "seed": 4,
        "epoch": 2,
        "step": 3,
        "options": json.dumps(json_options),
    }
    response = service.http.get(f"/v1/indexes/{index.id}/batches", params=query)
    lines = [json.loads(line) for line in response.text.splitlines()]
    expected = list(getattr(typicality, f"{sampler.title()}Sampler")(index, 30, 4, **options).batches(2))[3:]
    assert [line["step"] for line in lines] == [3, 4, 5, 6]
    assert [(line["indices"], line["weights"]) for line in lines] == [
        (indices.tolist(), weights.tolist()) for indices, weights in expected
    ]


@pytest.mark.parametrize(
    ("sampler", "options", "cause"),
    [
        ("importance", '{"scores": "x.npy"}', "upload id"),
        ("importance", '{"scores": "x"}', "upload id"),
        ("importance", "[1]", "JSON object"),
        ("importance", '{"nonsense": 1}', "nonsense"),
        ("importance", "{}", "scores"),
        ("antithetic", "{}", "partners"),
        ("representative", "{}", "high"),
    ],
)
def test_invalid_sampler_options_are_rejected(service, client, sampler, options, cause):
    query = {"sampler": sampler, "batch_size": 30, "options": options}
    response = service.http.get(f"/v1/indexes/{client.build(DATA).id}/batches", params=query)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


def test_client_honours_retry_after(tmp_path, monkeypatch):
    class BusyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if len(sleep_durations) == 2 else 429)
            self.send_header("Retry-After", "7")
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"[]")

    sleep_durations = []
    monkeypatch.setattr(
        "typicality.client.transport.time",
        SimpleNamespace(sleep=sleep_durations.append, monotonic=lambda: sum(sleep_durations)),
    )
    with HTTPServer(("127.0.0.1", 0), BusyHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with typicality.Client(f"http://127.0.0.1:{server.server_port}") as client:
            assert client.indexes() == []
        server.shutdown()
    assert len(sleep_durations) == 2
    assert min(sleep_durations) >= 7


def test_invalid_fields_are_rejected_and_create_no_job(service, client):
    job = client.wait(client.submit(DATA))
    for invalid_field in ('"labels": "\\ud800"', '"read": {"text": ["\\ud800"]}', '"append": false'):
        body = f'{{"data": "{job["request"]["data"]}", {invalid_field}}}'
        response = service.http.post("/v1/builds", content=body, headers={"Content-Type": "application/json"})
        assert response.status_code == 422
    assert client.jobs()[0]["id"] == job["id"]
    assert (
        "worldsize" in service.http.get(f"/v1/indexes/{job['index']}/batches?batch_size=4&worldsize=2").text
    )
