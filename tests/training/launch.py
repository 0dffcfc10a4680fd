"""Run a module of `jobs` as several real processes, in a gloo group with file-based rendezvous."""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

TESTS_DIRECTORY = Path(__file__).parents[1]
JOB_TIMEOUT = 300  # seconds, below pytest's timeout
OFFLINE_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def launch_job(job, directory, *arguments, world_size=2, expected_exit_code=0):
    """Wait for every rank to exit with `expected_exit_code`, and return each rank's results."""
    job_path = directory / uuid.uuid4().hex
    log_path = job_path.with_suffix(".log")
    environment = {
        **os.environ,
        **OFFLINE_ENVIRONMENT,
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "JOB": str(job_path),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",  # unused, since the ranks rendezvous through a file
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", f"training.jobs.{job}", str(directory), *arguments]
    with log_path.open("w") as log:
        processes = [
            subprocess.Popen(
                command,
                cwd=TESTS_DIRECTORY,
                stdout=log,
                stderr=log,
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                process_group=0,
            )
            for rank in range(world_size)
        ]
    try:
        for process in processes:
            assert process.wait() == expected_exit_code, log_path.read_text()[-6000:]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):  # the group, since forkserver workers outlive a killed rank
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return [torch.load(f"{job_path}.{rank}", weights_only=False) for rank in range(world_size)]


def join_process_group(backend="gloo"):
    """Join the job's process group, and return the directory that the ranks share."""
    faulthandler.register(signal.SIGALRM, chain=True)  # a hung job prints a traceback and exits
    signal.alarm(JOB_TIMEOUT)
    # Otherwise every worker of every epoch would import the frameworks again.
    multiprocessing.set_forkserver_preload([sys.modules["__main__"].__spec__.name])
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        backend, init_method=f"file://{os.environ['JOB']}", rank=rank, world_size=world_size
    )
    return Path(sys.argv[1])


def save_results(results):
    """Save this rank's results for `launch_job` to return."""
    torch.save(results, f"{os.environ['JOB']}.{dist.get_rank()}")
    dist.barrier()


def capture_error(action):
    """Return the message of the error that `action` raises, or None."""
    try:
        action()
    except (TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return None
