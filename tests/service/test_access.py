"""Tokens, origins, roots and limits."""

import gzip
import os
import resource
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from fastapi.testclient import TestClient

import typicality
from compose_cluster import require_executable
from processes import COMMAND, Service, run_command, wait_until
from typicality_service.api.app import create_app
from typicality_service.settings import Settings
from typicality_service.store.store import open_object_store
from typicality_service.store.tokens import TokenStore

DATA = np.random.default_rng(4).normal(size=(40, 3))
TABLE = "a,b\n1,2\n3,5\n4,4\n"
LIMITS = {"UPLOAD_BYTES": 2**21, "UNPACKED_BYTES": 2**23, "ROWS": 50_000, "COLUMNS": 500, "FILES": 50}


@pytest.fixture(scope="module")
def restricted_service(tmp_path_factory):
    """A service with tokens, low limits, a root that contains its store, and a memory limit per process."""
    root = tmp_path_factory.mktemp("root")
    tokens = TokenStore(open_object_store(root / "store"))
    limits = {f"TYPICALITY_MAX_{name}": str(value) for name, value in LIMITS.items()}
    with Service(
        root / "store", TYPICALITY_ROOTS=str(root), TYPICALITY_WORKER_MEMORY="600MiB", **limits
    ) as service:
        wait_until(lambda: service.get_log_records("worker warm"))
        for process in service.get_process_tree():
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 2**30,) * 2)
        service.tokens = tokens
        service.token = tokens.create("writer", "red", write=True)
        yield service


@pytest.fixture
def client(restricted_service):
    with restricted_service.client(restricted_service.token) as client:
        yield client


def test_non_loopback_host_creates_a_bootstrap_token(tmp_path):
    # The app is only called, never bound.
    http = TestClient(create_app(Settings(host="0.0.0.0", store=str(tmp_path))))
    token = run_command("token", "show", "--store", tmp_path).stdout.strip()
    assert http.get("/v1/indexes").status_code == http.get("/metrics").status_code == 401
    assert http.get("/v1/indexes", headers={"Authorization": f"Bearer {token}"}).json() == []
    assert not any(token[-48:] in path.read_text() for path in tmp_path.rglob("*.json"))
    assert run_command("token", "revoke", "first", "--store", tmp_path).returncode == 0
    http = TestClient(create_app(Settings(store=str(tmp_path))), base_url="http://localhost")
    assert http.get("/v1/indexes", headers={"Authorization": f"Bearer {token}"}).status_code == 401
    assert http.get("/v1/indexes").status_code == 401


def test_token_is_limited_to_its_project_and_permissions(restricted_service, client):
    job = client.wait(client.submit(DATA, name="ours"))
    read_only_token = restricted_service.tokens.create("reader", "red", write=False)
    with (
        restricted_service.client(read_only_token) as reader,
        restricted_service.client(restricted_service.tokens.create("other", "blue", write=True)) as other,
    ):
        assert reader.index("ours").id == job["index"]
        for write_call in (
            lambda: reader.delete("ours"),
            lambda: reader.build(DATA),
            lambda: reader.cancel(job["id"]),
        ):
            with pytest.raises(typicality.AccessError, match="read-only"):
                write_call()
        assert other.indexes() == other.jobs() == []
        for call in (
            lambda: other.index(job["index"]),
            lambda: other.job(job["id"]),
            lambda: other.delete("ours"),
        ):
            with pytest.raises(typicality.NotFoundError):
                call()
        restricted_service.tokens.revoke("reader")
        with pytest.raises(typicality.TokenError):
            reader.index("ours")
    with (
        restricted_service.client(restricted_service.token[:-1] + "g") as invalid_client,
        pytest.raises(typicality.TokenError),
    ):
        invalid_client.indexes()
    assert restricted_service.token not in restricted_service.read_log()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "example.com"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_service_without_tokens_rejects_cross_origin_requests(service, headers):
    for response in (
        service.http.get("/v1/indexes", headers=headers),
        service.http.post("/v1/uploads?format=csv", content=TABLE, headers=headers),
    ):
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
    assert service.http.get("/v1/indexes", headers={"Origin": service.url}).is_success


def test_server_side_paths_stay_under_the_roots(restricted_service, client, service, tmp_path):
    root = restricted_service.store.parent
    for path in (root / "in.csv", tmp_path / "out.csv"):
        path.write_text(TABLE)
    (root / "link.csv").symlink_to(tmp_path / "out.csv")
    (root / "directory").mkdir()
    (root / "directory/link.parquet").symlink_to(tmp_path / "out.csv")
    assert len(client.build(f"file://{root}/in.csv")) == 3
    for path in (
        tmp_path / "out.csv",
        root / ".." / tmp_path.name / "out.csv",
        root / "link.csv",
        root / "directory",
        restricted_service.store / "red",
        root,
    ):
        with pytest.raises(typicality.AccessError, match="TYPICALITY_ROOTS"):
            client.build(f"file://{path}")
    with service.client() as client_without_roots, pytest.raises(typicality.AccessError):
        client_without_roots.build(f"file://{root}/in.csv")


def test_only_allowed_encoders_load(client):
    with pytest.raises(typicality.AccessError, match="TYPICALITY_ENCODERS"):
        client.build(["one text", "another text"], encoder="someone/model")


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_bytes(path, content):
    path.write_bytes(content)
    return path


def write_parquet(path, column):
    pq.write_table(pa.table({"a": column}), path)
    return path


def create_large_zarr(path):
    zarr.create_array(path, shape=(50_000, 500), dtype="f8")
    return path


OVERSIZED_INPUTS = {
    "UPLOAD_BYTES": lambda _: np.zeros((40_000, 10)),
    "ROWS array": lambda _: np.zeros((50_001, 1), np.uint8),
    "ROWS parquet": lambda directory: write_parquet(directory / "a.parquet", np.zeros(10**7, np.int8)),
    "COLUMNS array": lambda _: np.zeros((2, 501)),
    "COLUMNS csv": lambda directory: write_bytes(
        directory / "a.csv", (",".join("7" * 501) + "\n").encode() * 3
    ),
    "UNPACKED_BYTES gzip": lambda directory: write_bytes(
        directory / "a.csv.gz", gzip.compress(b"1,2\n" * 2**22) * 100
    ),
    "UNPACKED_BYTES npz": lambda directory: write_zip(directory / "a.npz", {"a.npy": bytes(2**25)}),
    "UNPACKED_BYTES parquet": lambda directory: write_parquet(directory / "a.parquet", ["x" * 1000] * 20_000),
    "UNPACKED_BYTES zarr": lambda directory: create_large_zarr(directory / "a.zarr"),
    "FILES": lambda directory: write_zip(directory / "a.zip", {f"{number}.png": b"" for number in range(51)}),
}


@pytest.mark.parametrize("case", OVERSIZED_INPUTS)
def test_oversized_input_is_rejected_within_the_memory_limit(restricted_service, client, tmp_path, case):
    workers = restricted_service.get_worker_processes()
    with pytest.raises(typicality.TooLargeError, match=f"TYPICALITY_MAX_{case.split()[0]}"):
        client.build(OVERSIZED_INPUTS[case](tmp_path))
    assert restricted_service.get_worker_processes() == workers


def test_build_that_exceeds_worker_memory_is_rejected(client):
    with pytest.raises(typicality.TooLargeError, match="GiB of memory"):
        client.build(np.zeros((50_000, 1), np.uint8), perplexity=500)


def test_archive_path_traversal_is_rejected(client, tmp_path):
    with pytest.raises(typicality.InputError, match="outside itself"):
        client.build(write_zip(tmp_path / "a.zip", {"../../escaped.png": b""}))


def test_curl_script_builds_and_reports_errors(restricted_service, tmp_path):
    script = Path(__file__).parents[2] / "examples/build_with_curl.sh"
    environment = {"PATH": os.environ["PATH"]}
    require_executable("jq")
    (tmp_path / "a b.csv").write_text(TABLE)

    def run_script(label, token):
        variables = environment | {"TYPICALITY_URL": restricted_service.url, "TYPICALITY_TOKEN": token}
        return subprocess.run(
            [script, tmp_path / "a b.csv", label], env=variables, capture_output=True, text=True
        )

    assert (
        run_script("b", restricted_service.token).stdout.strip()
        == typicality.build(tmp_path / "a b.csv", "b").id
    )
    for result, cause in (
        (run_script("c", restricted_service.token), "no column 'c'"),
        (run_script("b", "invalid"), "valid token"),
    ):
        assert (result.returncode, result.stdout) == (1, "")
        assert cause in result.stderr


def test_schemathesis_finds_no_server_error(restricted_service, client, tmp_path):
    client.build(DATA, np.arange(40) % 2, name="fuzzed")
    upload = client.jobs()[0]["request"]["data"]
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"query.wait" = 0\n'
        '[[operations]]\ninclude-method = "GET"\nparameters = { reference = "fuzzed" }\n'
        f'[[operations]]\ninclude-path = "/v1/builds"\nparameters = {{ "body.data" = "{upload}" }}\n'
    )
    command = [
        Path(COMMAND).with_name("schemathesis"),
        "run",
        f"{restricted_service.url}/openapi.json",
        "--seed=0",
    ]
    command += ["--checks=not_a_server_error", f"--max-examples={os.environ.get('FUZZ_EXAMPLES', 15)}"]
    command += ["--phases=coverage,fuzzing", "-H", f"Authorization: Bearer {restricted_service.token}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert not [record for record in restricted_service.get_log_records("request") if record["status"] >= 500]
