"""A real SeaweedFS, and for each test a proxy in front of it and an isolated AWS configuration."""

import uuid

import pytest
from obstore.store import S3Store

from s3_proxy import S3Proxy
from seaweedfs import KEYS, run_seaweedfs

BUCKET = "bucket"


@pytest.fixture(scope="session")
def s3_address(tmp_path_factory):
    with run_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as address:
        yield address


@pytest.fixture(scope="session")
def bucket(s3_address):
    """A client that bypasses the proxy and the code under test."""
    keys = {name.lower(): value for name, value in KEYS.items()}
    client = S3Store(BUCKET, endpoint=f"http://{s3_address}", client_options={"allow_http": True}, **keys)
    client.put("first", b"the first write creates the bucket")
    return client


@pytest.fixture
def proxy(s3_address, bucket, monkeypatch, tmp_path):
    with S3Proxy(s3_address) as running_proxy:
        environment = KEYS | {
            "AWS_ENDPOINT_URL": running_proxy.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / "aws-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws-credentials"),
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield running_proxy


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def store_url(proxy, prefix):
    return f"s3://{BUCKET}/{prefix}"
