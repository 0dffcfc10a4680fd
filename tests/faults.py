"""Kill workers, replicas and the scheduler at random times, and check every job's result."""

import random
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil

import typicality

OPEN_JOB_COUNT = 3


def generate_dataset(seed, job_index):
    return np.random.default_rng([seed, job_index]).normal(size=(5000, 6))


def run_fault_injection(cluster, kill_count, seed):
    """Return counts of the kills and of the job outcomes. Raises if a job fails or an index is wrong."""
    rng = random.Random(seed)
    counts = Counter()
    jobs = []
    ended_ids = set()
    with cluster.client(0) as first_client, cluster.client(1) as second_client:
        target = "api1"
        for _ in range(kill_count):
            client = second_client if target == "api0" else first_client  # not the replica just killed
            open_ids = {job["id"] for job in jobs} - ended_ids
            ended_ids |= {job_id for job_id in open_ids if client.job(job_id)["ended"]}
            while len(jobs) - len(ended_ids) < OPEN_JOB_COUNT:
                jobs.append(client.submit(generate_dataset(seed, len(jobs)), quality="fast"))
            # A restart takes seconds, and a kill during one would interrupt no build.
            cluster.wait_until_ready()
            time.sleep(rng.uniform(0, 1.5))
            target = rng.choice(["api0", "api1", "scheduler", *cluster.workers, "builder", "builder"])
            counts["kills in a build"] += any(job["state"] == "running" for job in client.jobs())
            counts[f"kills of {target.rstrip('01')}"] += 1
            if target == "builder":  # only the worker's subprocess, which its nanny restarts
                for process in cluster.processes[rng.choice(cluster.workers)].get_worker_processes():
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            else:
                cluster.processes[target].kill()
                cluster.processes[target].start()
        cluster.wait_until_ready()
        for job_index, job in enumerate(jobs):
            ended_job = first_client.wait(job)
            data = generate_dataset(seed, job_index)
            expected = typicality.build(data, quality="fast", store=cluster.directory / "reference")
            assert second_client.index(ended_job["index"]).digest == expected.digest
            counts["jobs done"] += 1
            counts["jobs resumed"] += ended_job["attempts"] > 1
        assert len(second_client.indexes()) >= len(jobs)
    return counts
