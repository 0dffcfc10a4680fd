"""Run a SeaweedFS server for S3 on loopback."""

import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from compose_cluster import require_executable
from processes import Process, wait_until

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
PORT_FLAGS = [
    f"-{server}.port{suffix}" for server in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
]


@contextmanager
def run_seaweedfs(directory):
    """Yield the `host:port` of a server that accepts KEYS, and creates a bucket on its first write.

    No port is a default one. SeaweedFS names its Unix sockets by port, so two servers with equal ports
    interfere even on different addresses.
    """
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORT_FLAGS]
        ports = {
            flag: listener.getsockname()[1] for flag, listener in zip(PORT_FLAGS, listeners, strict=True)
        }
    command = [
        require_executable("weed"),
        "server",
        f"-dir={directory}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    command += ["-master.volumeSizeLimitMB=1024", "-master.telemetry=false", "-volume.max=0"]
    command += ["-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    address = f"127.0.0.1:{ports['-s3.port']}"
    try:
        with Process(command, KEYS):
            wait_until(lambda: httpx.get(f"http://{address}/healthz").is_success)
            yield address
    finally:
        for port in ports.values():
            for path in Path(tempfile.gettempdir()).glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()
