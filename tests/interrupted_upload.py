"""Upload a file through a proxy that interrupts it in three ways, and count the bytes that are sent again."""

import os
import signal
import sys
from contextlib import contextmanager
from unittest.mock import patch

import httpx

from client_proxies import RelayHandler, run_proxy
from processes import Process, Service
from seaweedfs import KEYS, run_seaweedfs

CLIENT_SCRIPT = """
import sys
import typicality
import typicality.client.upload

url, path, part_size = sys.argv[1:]
typicality.client.upload.PART_BYTES = int(part_size)
typicality.Client(url).submit(path)
"""


@contextmanager
def create_store(kind, directory):
    """Yield the location of an empty "local" or "s3" store. For S3, SeaweedFS runs and AWS_* are set."""
    if kind == "local":
        yield directory / "store"
        return
    with run_seaweedfs(directory) as address:
        variables = KEYS | {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_ALLOW_HTTP": "true"}
        with patch.dict(os.environ, variables):
            yield "s3://uploads"


def submit_with_interruptions(service, path, part_size):
    """Submit a build of `path`, which must have at least four parts, and end on the replica `service`.

    Each interruption comes after 90% of a part has been sent. Returns the bytes that were sent more than
    once by cause, with those of all uninterrupted parts under "other parts".
    """
    size = path.stat().st_size
    part_count = -(-size // part_size)
    with (
        Service(service.store, ready_route="healthz") as first_replica,
        run_proxy(RelayHandler, first_replica.url) as proxy,
        Process([sys.executable, "-c", CLIENT_SCRIPT, proxy.url, path, part_size]) as client,
    ):

        def fail_over():
            proxy.upstream_port = httpx.URL(service.url).port  # first, or a retry could reach the dying one
            first_replica.kill()

        actions = {
            "dropped connection": lambda: None,
            "killed client": lambda: client.process.kill(),
            "killed replica": fail_over,
        }
        causes = {part_count * quarter // 4 - 1: cause for quarter, cause in enumerate(actions, 1)}
        proxy.interruptions = {index: (0.9 * part_size, actions[cause]) for index, cause in causes.items()}
        assert client.process.wait() == -signal.SIGKILL, client.read_log()
        client.start()
        assert client.process.wait() == 0, client.read_log()
    assert not proxy.interruptions
    resent_bytes = dict.fromkeys([*actions, "other parts"], 0)
    for index in range(part_count):
        expected_bytes = min(part_size, size - index * part_size)
        resent_bytes[causes.get(index, "other parts")] += proxy.bytes_by_part[index] - expected_bytes
    return resent_bytes
