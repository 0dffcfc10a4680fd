"""The compose files, and their cluster on a real S3 server."""

import ipaddress
import subprocess

import numpy as np
import pytest
from obstore.store import S3Store

import faults
import typicality
from compose_cluster import DOCKER_DIRECTORY, ComposeCluster, load_compose_services
from processes import wait_until

GPU_FILES = ["-f", "compose.yaml", "-f", "compose.gpu.yaml"]
SHELL_KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy/+", "AWS_REGION": "eu-west-1"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    environment = {"TYPICALITY_SHARE_AFTER": "0", "TYPICALITY_ROOTS": "s3://typicality-data/open"}
    with ComposeCluster(tmp_path_factory.mktemp("cluster"), **environment) as running_cluster:
        yield running_cluster


def get_aws_variables(service):
    return {name: value for name, value in service["environment"].items() if name.startswith("AWS_")}


@pytest.mark.parametrize("files", [[], GPU_FILES])
@pytest.mark.parametrize(
    ("profile", "expected_services"),
    [
        ([], {"api"}),
        (["--env-file", "cluster.env"], {"api", "scheduler", "worker", "s3"}),
        (["--env-file", "bucket.env"], {"api", "scheduler", "worker"}),
    ],
)
def test_compose_files_publish_only_the_api(files, profile, expected_services):
    services = load_compose_services(*files, *profile, TYPICALITY_COMPOSE_STORE="s3://team/indexes")
    assert set(services) == expected_services
    assert [name for name in services if "ports" in services[name]] == ["api"]
    worker_service = services["worker" if profile else "api"]
    assert ("nvidia" in str(worker_service.get("deploy"))) == bool(files)
    assert (worker_service["build"]["context"], worker_service["build"]["dockerfile"]) == (
        str(DOCKER_DIRECTORY.parent),
        "docker/Dockerfile",
    )


@pytest.mark.parametrize("extras", ["", "[text,image]"])
def test_gpu_override_adds_its_extra_and_exposes_every_gpu(extras):
    services = load_compose_services(*GPU_FILES, "--env-file", "cluster.env", TYPICALITY_EXTRAS=extras)
    for name in ("api", "worker"):
        assert services[name]["build"]["args"] == {"EXTRAS": extras, "GPU_EXTRA": "[gpu]"}
        (device,) = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert device["count"] == -1  # compose's value for "all"


@pytest.mark.parametrize("profile", [[], ["--env-file", "bucket.env"]])
def test_external_bucket_receives_only_the_variables_that_are_set(profile):
    services = load_compose_services(*profile, TYPICALITY_COMPOSE_STORE="s3://team/indexes", **SHELL_KEYS)
    for service in services.values():
        assert service["environment"]["TYPICALITY_STORE"] == "s3://team/indexes"
        assert get_aws_variables(service) == SHELL_KEYS


def test_bucket_profile_requires_a_store():
    with pytest.raises(subprocess.CalledProcessError):
        load_compose_services("--env-file", "bucket.env")


def test_shell_credentials_do_not_reach_the_seaweedfs_cluster():
    services = load_compose_services("--env-file", "cluster.env", **SHELL_KEYS)
    for service in services.values():
        assert get_aws_variables(service) == {
            "AWS_ENDPOINT_URL": "http://s3:8333",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "typicality",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        }


def test_build_through_one_replica_and_train_from_the_other(cluster):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=22_000)
    data = (rng.normal(size=(len(labels), 4)) + 5 * np.eye(4)[labels]).astype(np.float32)
    with cluster.client(0) as first_client, cluster.client(1) as second_client:
        first_client.build(data, labels, name="shared", quality="fast")
        index = second_client.index("shared")
    assert index.digest == typicality.build(data, labels, quality="fast").digest
    remote_item_counts = [
        record["items"]
        for name in cluster.workers
        for record in cluster.processes[name].get_log_records("shared work")
    ]
    assert sum(remote_item_counts) > 0

    weights = np.zeros((4, 4))
    for indices in typicality.StratifiedSampler(index, 200):
        weights -= (
            0.01 * data[indices].T @ (data[indices] @ weights - np.eye(4)[labels[indices]]) / len(indices)
        )
    assert ((data @ weights).argmax(axis=1) == labels).mean() > 0.99
    for process in cluster.processes.values():
        assert all(
            ipaddress.ip_address(address.ip).is_loopback for address in process.get_listening_addresses()
        )
        assert cluster.token not in process.read_log()
    port_counts = {
        name: len(cluster.processes[name].get_listening_addresses())
        for name in ("api0", "scheduler", "worker0")
    }
    assert port_counts == {"api0": 1, "scheduler": 1, "worker0": 2}  # a worker and its nanny


def test_s3_data_must_be_under_a_root(cluster):
    keys = {"access_key_id": "typicality", "secret_access_key": "dummy-secret"}
    endpoint = cluster.get_environment("api0")["AWS_ENDPOINT_URL"]
    bucket = S3Store("typicality-data", endpoint=endpoint, client_options={"allow_http": True}, **keys)
    for key in ("open/table.csv", "opener/table.csv"):
        bucket.put(key, b"a,b\n1,2\n3,5\n4,4\n")
    with cluster.client(0) as client:
        assert len(client.build("s3://typicality-data/open/table.csv")) == 3
        for url in ("s3://typicality-data/opener/table.csv", "s3://typicality/default/x.csv"):
            with pytest.raises(typicality.AccessError, match="TYPICALITY_ROOTS"):
                client.build(url)


def test_random_kills_lose_no_job(cluster):
    counts = faults.run_fault_injection(cluster, kill_count=5, seed=1)
    assert counts["jobs done"] >= faults.OPEN_JOB_COUNT


def test_s3_outage_leaves_no_partial_index(cluster):
    data = faults.generate_dataset(99, 0)
    with cluster.client(0) as client:
        job = client.submit(data)
        wait_until(lambda: client.job(job["id"])["state"] != "queued")
        cluster.processes["s3"].kill()
        wait_until(lambda: cluster.send_get(f"{cluster.urls[0]}/readyz").status_code == 503)
        cluster.processes["s3"].start()
        wait_until(lambda: client.job(job["id"])["ended"])
        assert client.build(data).digest == typicality.build(data).digest
        assert all(client.index(summary["id"]) for summary in client.indexes())
    assert cluster.run_command("collect", "--unused-for", "0").returncode == 0
