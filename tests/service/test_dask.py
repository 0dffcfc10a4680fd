"""Authentication on the Dask ports, and scheduling as workers join and leave."""

import asyncio
import socket
import ssl
import stat
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from distributed import Client, Security
from distributed.comm import connect

import typicality
from processes import COMMAND, Process, Service, find_free_port, run_command, wait_until
from typicality_service.jobs.cluster import get_build_workers

DATA = np.random.default_rng(0).normal(size=(50, 3))


def create_security(pem_path):
    fields = {f"tls_client_{field}": str(pem_path) for field in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=str(pem_path), **fields)


def get_server_type(port, ssl_context):
    """The reply to Dask's `identity` request, or None if the port rejects it. No context means plain TCP."""

    async def request_identity():
        scheme = "tls" if ssl_context else "tcp"
        comm = await connect(f"{scheme}://127.0.0.1:{port}", timeout=1, ssl_context=ssl_context)
        try:
            await comm.write({"op": "identity"})
            return (await comm.read())["type"]
        finally:
            comm.abort()

    with suppress(OSError):
        return asyncio.run(request_identity())
    return None


def create_unverified_context(pem_path=None):
    """A client context that accepts any server, so that only the server can reject the connection."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    if pem_path:
        context.load_cert_chain(pem_path)
    return context


def assert_handshake_rejected(port, ssl_context):
    """The server sends a TLS alert. A timeout or a reset does not count, so a slow server cannot pass."""
    with (
        socket.create_connection(("127.0.0.1", port), timeout=120) as connection,
        pytest.raises(ssl.SSLError, match="ALERT"),
        ssl_context.wrap_socket(connection) as tls_connection,
    ):
        tls_connection.recv(1)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler, a worker and an API. The last two start before the credentials file exists."""
    directory = tmp_path_factory.mktemp("cluster")
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    environment = {"XDG_STATE_HOME": str(directory / "state"), "TYPICALITY_SHARE_AFTER": "0"}
    api_options = {"ready_route": "healthz", "TYPICALITY_ROOTS": str(directory), **environment}
    with (
        Process([COMMAND, "worker", "--scheduler", address], environment) as worker,
        Service(directory / "store", "--scheduler", address, **api_options) as api,
    ):
        wait_until(lambda: "cluster.pem does not exist" in worker.read_log())
        wait_until(lambda: "cluster.pem does not exist" in api.read_log())
        with Process([COMMAND, "scheduler", "--port", port], environment) as scheduler:
            api.wait_until_ready()
            pem_path = directory / "state/typicality/cluster.pem"
            yield SimpleNamespace(scheduler=scheduler, worker=worker, api=api, port=port, pem_path=pem_path)


def test_every_embedded_port_requires_the_temporary_credentials(service, cluster):
    service.wait_until_ready()
    ports = {address.port for address in service.get_listening_addresses()} - {service.http.base_url.port}
    assert len(ports) == 3  # the scheduler, the nanny and the worker: no HTTP server
    for port in ports:
        assert get_server_type(port, None) is None
        assert_handshake_rejected(port, create_unverified_context())
        assert_handshake_rejected(port, create_unverified_context(cluster.pem_path))
    assert service.http.get("/readyz").status_code == 200


def test_every_cluster_port_requires_the_shared_credentials(cluster, tmp_path):
    other_pem_path = tmp_path / "typicality/cluster.pem"
    with Process([COMMAND, "scheduler", "--port", find_free_port()], {"XDG_STATE_HOME": str(tmp_path)}):
        wait_until(other_pem_path.exists)
    ports = [
        address.port
        for process in (cluster.scheduler, cluster.worker)
        for address in process.get_listening_addresses()
    ]
    context = create_unverified_context(cluster.pem_path)
    server_types = [wait_until(lambda port=port: get_server_type(port, context)) for port in ports]
    assert sorted(server_types) == ["BuildScheduler", "BuildWorker", "Nanny"]
    for port in ports:
        assert get_server_type(port, None) is None
        assert_handshake_rejected(port, create_unverified_context())
        assert_handshake_rejected(port, create_unverified_context(other_pem_path))
    with pytest.raises(OSError, match=r"closed|Timed out"):
        Client(f"tcp://127.0.0.1:{cluster.port}", timeout=1, set_as_default=False)


def test_the_private_key_is_only_in_an_owner_only_file(cluster):
    assert stat.S_IMODE(cluster.pem_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(cluster.pem_path.parent.stat().st_mode) == 0o700
    assert list(cluster.pem_path.parent.iterdir()) == [cluster.pem_path]
    key_line = cluster.pem_path.read_text().partition("PRIVATE KEY-----\n")[2].splitlines()[1]
    for process in (cluster.scheduler, cluster.worker, cluster.api):
        assert key_line not in process.read_log()
        assert all(
            key_line not in str([child.cmdline(), child.environ()]) for child in process.get_process_tree()
        )
    link_path = cluster.api.store.parent / "link.txt"
    link_path.symlink_to(cluster.pem_path)
    with cluster.api.client() as client:
        for path in (cluster.pem_path, cluster.pem_path.parent, link_path):  # all are under TYPICALITY_ROOTS
            with pytest.raises((typicality.InputError, typicality.AccessError)) as raised:
                client.build(path.as_uri())
            assert key_line not in str(raised.value)


def test_a_zarr_chunk_cannot_link_to_the_private_key(cluster):
    array_path = cluster.api.store.parent / "linked.zarr"
    shape = (cluster.pem_path.stat().st_size, 1)
    zarr.create_array(array_path, shape=shape, chunks=shape, dtype="u1", compressors=None)
    (array_path / "c/0").mkdir(parents=True)
    (array_path / "c/0/0").symlink_to(cluster.pem_path)
    with cluster.api.client() as client, pytest.raises(typicality.AccessError, match="TYPICALITY_ROOTS"):
        client.build(array_path.as_uri())


@pytest.mark.parametrize(("mode", "message"), [(0o640, "mode 0640"), (0o600, "PEM certificate")])
def test_an_unusable_credentials_file_is_reported_and_kept(tmp_path, monkeypatch, mode, message):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    pem_path = tmp_path / "typicality/cluster.pem"
    pem_path.parent.mkdir()
    pem_path.write_text("truncated")
    pem_path.chmod(mode)
    result = run_command("scheduler", "--port", find_free_port(), timeout=120)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr
    assert str(pem_path) in result.stderr
    assert pem_path.read_text() == "truncated"


def test_the_scratch_directory_is_private(tmp_path):
    """Dask puts it on sys.path, so no other user may be able to create it or write to it."""
    default_directory = tmp_path / "dask-scratch-space"
    default_directory.mkdir()
    with Service(tmp_path / "store", TMPDIR=str(tmp_path)):
        assert list(default_directory.iterdir()) == []
        (scratch_directory,) = tmp_path.glob("*/dask-scratch-space")
        assert stat.S_IMODE(scratch_directory.parent.stat().st_mode) == 0o700


def test_a_plain_dask_worker_is_ignored(cluster):
    address = f"tls://127.0.0.1:{cluster.port}"
    command = [sys.executable, "-m", "dask", "worker", address, "--host=127.0.0.1", "--no-nanny"]
    command += ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    command += [f"--tls-{option}={cluster.pem_path}" for option in ("ca-file", "cert", "key")]
    with (
        Process(command),
        Client(address, security=create_security(cluster.pem_path), set_as_default=False) as dask_client,
        cluster.api.client() as client,
    ):
        dask_client.wait_for_workers(2, timeout=120)
        client.build(np.random.default_rng(1).normal(size=(22_000, 3)), quality="fast")
        assert not cluster.worker.get_log_records("shared work")
        assert "typicality_workers 1.0" in cluster.api.http.get("/metrics").text

        cluster.worker.kill()
        wait_until(lambda: cluster.api.http.get("/readyz").status_code == 503)
        job = client.submit(DATA)
        cluster.worker.start()
        assert client.wait(job)["state"] == "done"


def test_jobs_prefer_a_gpu_worker_and_move_to_a_cpu_worker_when_it_leaves(cluster):
    address = f"tls://127.0.0.1:{cluster.port}"
    code = "from typicality_service.jobs import cluster; cluster.has_gpu = lambda: True"
    code += f"; cluster.run_worker({address!r}, None)"
    environment = {"XDG_STATE_HOME": str(cluster.pem_path.parents[1])}
    with (
        Process([sys.executable, "-c", code], environment) as gpu_worker,
        Client(address, security=create_security(cluster.pem_path), set_as_default=False) as dask_client,
        cluster.api.client() as client,
    ):
        wait_until(lambda: "typicality_workers 2.0" in cluster.api.http.get("/metrics").text)
        workers = get_build_workers(dask_client)
        (gpu_address,) = [name for name, resources in workers.items() if resources["GPU"]]
        gpu_worker.get_worker_processes()[0].suspend()  # it stays registered, and completes no job
        jobs = [client.submit(DATA + offset) for offset in (1, 2)]
        wait_until(lambda: len(dask_client.processing()[gpu_address]) == 2)
        gpu_worker.kill()
        wait_until(lambda: all(client.job(job["id"])["state"] == "done" for job in jobs))


def test_a_worker_returns_after_its_nanny_closes(cluster):
    cluster.api.wait_until_ready()
    (first_worker,) = cluster.worker.get_worker_processes()
    security = create_security(cluster.pem_path)
    with Client(f"tls://127.0.0.1:{cluster.port}", security=security, set_as_default=False) as dask_client:
        dask_client.retire_workers(list(dask_client.nthreads()), close_workers=True)
    wait_until(lambda: set(cluster.worker.get_worker_processes()) - {first_worker})
    with cluster.api.client() as client:
        assert len(client.build(DATA[1:])) == 49
