"""Run the compose files' cluster as real processes.

Commands and environment variables come from the files. Each container gets its own loopback address, which
replaces its host name and 0.0.0.0, so the ports are unchanged. Each volume becomes a directory.
"""

import json
import os
import random
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import typicality
from processes import COMMAND, Process, wait_until

DOCKER_DIRECTORY = Path(__file__).parents[1] / "docker"


def require_executable(program):
    """Return the path of `program`. If it is missing the test is skipped, or fails in CI."""
    path = shutil.which(program)
    if not path:
        message = f"{program} is not installed; see docs/development.md"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return path


def load_compose_services(*arguments, **variables):
    command = [require_executable("docker-compose"), *arguments, "config", "--format", "json"]
    environment = os.environ | {"TYPICALITY_S3_SECRET": "dummy-secret"} | variables
    return json.loads(subprocess.check_output(command, cwd=DOCKER_DIRECTORY, env=environment))["services"]


class ComposeCluster(ExitStack):
    """Two API replicas, a scheduler, the workers and S3."""

    def __init__(self, directory, **extra_environment):
        super().__init__()
        self.directory = directory
        self.extra_environment = extra_environment
        self.services = load_compose_services("--env-file", "cluster.env")
        self.workers = [f"worker{index}" for index in range(self.services["worker"]["scale"])]
        network = f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(255)}"
        names = ["s3", "scheduler", "api0", "api1", *self.workers]
        self.hosts = {name: f"{network}.{index}" for index, name in enumerate(names, 1)}
        self.urls = [f"http://{self.hosts[name]}:8000" for name in ("api0", "api1")]
        self.processes = {}

    def __enter__(self):
        try:
            for name in ("s3", "scheduler", *self.workers):
                self._start_process(name)
            wait_until(lambda: httpx.get(f"http://{self.hosts['s3']}:8333/healthz").is_success)
            self.token = wait_until(lambda: self.run_command("token", "create", "tests").stdout.strip())
            for name in ("api0", "api1"):
                self._start_process(name)
            self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def wait_until_ready(self):
        for url in self.urls:
            wait_until(
                lambda url=url: (
                    f"typicality_workers {len(self.workers)}" in self.send_get(f"{url}/metrics").text
                )
            )

    def send_get(self, url):
        return httpx.get(url, headers={"Authorization": f"Bearer {self.token}"}, timeout=60)

    def client(self, replica, **options):
        return typicality.Client(
            self.urls[replica], self.token, cache=self.directory / f"cache{replica}", **options
        )

    def run_command(self, *arguments):
        """The equivalent of `docker compose exec api typicality ...`."""
        environment = os.environ | self.get_environment("api0")
        return subprocess.run([COMMAND, *arguments], env=environment, capture_output=True, text=True)

    def get_environment(self, name):
        environment = self._get_service(name)["environment"]
        environment = environment | {"XDG_STATE_HOME": "/data/.local/state"}  # the image sets HOME=/data
        localized = {variable: self._localize_text(value, name) for variable, value in environment.items()}
        return localized | self.extra_environment

    def _get_service(self, name):
        return self.services.get(name) or self.services[name[:-1]]

    def _localize_text(self, text, name):
        """Replace the addresses and paths in `text` with those of the process `name`."""
        text = text.replace("0.0.0.0", self.hosts[name]).replace("127.0.0.1", self.hosts[name])
        for host_name in ("s3", "scheduler"):
            text = text.replace(f"//{host_name}:", f"//{self.hosts[host_name]}:")
        return text.replace("/data", str(self._get_data_directory(name)))

    def _get_data_directory(self, name):
        """The container's /data, which it shares only with the containers that mount the same volume."""
        volumes = {
            volume["target"]: volume["source"] for volume in self._get_service(name).get("volumes", [])
        }
        return self.directory / volumes.get("/data", name)

    def _start_process(self, name):
        self._get_data_directory(name).mkdir(exist_ok=True)
        command = [self._localize_text(argument, name) for argument in self._get_service(name)["command"]]
        command = [require_executable("weed"), *command] if name == "s3" else [COMMAND, *command[1:]]
        self.processes[name] = self.enter_context(Process(command, self.get_environment(name)))
