"""Run the `typicality` commands as real processes, on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

import typicality

COMMAND = str(Path(sys.executable).with_name("typicality"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=120):
    """Return the first truthy value of `condition()`. `timeout` only ends a hang: no test asserts a speed."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError, ConnectionError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise AssertionError(f"the condition is still false after {timeout} s: {condition}")


def run_command(*arguments, **options):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def run_python(code, **environment):
    """Run `code` in a new interpreter, and return its stdout."""
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | environment,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


class Process:
    """A restartable subprocess. Its stdout and stderr go to one log file."""

    def __init__(self, command, environment=None):
        self.command = [str(argument) for argument in command]
        self.environment = environment or {}
        self.log_file = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.log_file.close()

    def start(self):
        environment = os.environ | self.environment
        self.process = psutil.Popen(self.command, env=environment, stdout=self.log_file, stderr=self.log_file)

    def get_process_tree(self):
        return [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else []

    def get_worker_processes(self):
        """The worker processes that Dask started under this one."""
        workers = []
        for child in self.get_process_tree()[1:]:
            with suppress(psutil.Error):
                if "spawn_main" in " ".join(child.cmdline()):
                    workers.append(child)
        return workers

    def get_listening_addresses(self):
        connections = [
            connection for process in self.get_process_tree() for connection in process.net_connections()
        ]
        return [connection.laddr for connection in connections if connection.status == "LISTEN"]

    def kill(self):
        for process in self.get_process_tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def read_log(self):
        return Path(self.log_file.name).read_text()

    def get_log_records(self, message):
        records = [json.loads(line) for line in self.read_log().splitlines() if line.startswith("{")]
        return [record for record in records if record["message"] == message]


class Service(Process):
    """`typicality serve` on a free port. The constructor returns when `ready_route` succeeds."""

    def __init__(self, store, *arguments, ready_route="readyz", **environment):
        self.store = store
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120)
        super().__init__([COMMAND, "serve", "--port", port, "--store", store, *arguments], environment)
        try:
            self.wait_until_ready(ready_route)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    def wait_until_ready(self, route="readyz"):
        def is_ready():
            assert self.process.poll() is None, self.read_log()
            return self.http.get(f"/{route}").is_success

        wait_until(is_ready)

    def client(self, token=None, **options):
        return typicality.Client(self.url, token, **options)
