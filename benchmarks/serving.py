"""Measure the service: concurrent fetches during a build, job cancellation, and the page on a large index."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import typicality
from benchmarks.measuring import (
    load_dataset,
    make_parser,
    measure_time,
    print_header,
    print_row,
    run_in_subprocess,
)
from browser import open_page
from processes import Service, wait_until

CLIENT_COUNT = 200


def fetch_concurrently(url, cache_directory):
    """Fetch the index "mnist" with every client at once, and return `(seconds, set of digests)`.

    Each client has an empty cache, so each downloads and verifies every array.
    """
    clients = [
        typicality.Client(url, cache=cache_directory / str(i), patience=0) for i in range(CLIENT_COUNT)
    ]
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        return measure_time(lambda: set(executor.map(lambda client: client.index("mnist").digest, clients)))


def start_build(client, data, seed):
    """Submit a build, wait until it reaches the neighbours stage, and return its job id."""
    job_id = client.submit(data, seed=seed)["id"]
    wait_until(lambda: client.job(job_id)["stage"] == "neighbours")
    return job_id


def measure_fetches_during_build(service, client, data, cache_directory):
    job_id = start_build(client, data, seed=1)
    latencies = []
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_in_subprocess, fetch_concurrently, service.url, cache_directory)
        while not future.done():
            latencies.append(measure_time(lambda: service.http.get("/healthz").raise_for_status())[0])
            time.sleep(0.02)
    (seconds, digests), _ = future.result()
    assert digests == {client.index("mnist").digest}
    job_state = client.job(job_id)["state"]
    print_row(f"{CLIENT_COUNT} clients fetch MNIST (the build is then {job_state})", seconds)
    print_row(f"/healthz meanwhile, 99th percentile of {len(latencies)}", float(np.percentile(latencies, 99)))
    client.cancel(job_id)


def measure_cancellation(client, data):
    running_job_id = start_build(client, data, seed=2)
    queued_job_id = client.submit(data[:100])["id"]
    start = time.perf_counter()
    client.cancel(running_job_id)
    wait_until(lambda: client.job(queued_job_id)["state"] != "queued")
    print_row("from a cancellation to the next job's start", time.perf_counter() - start)


def measure_page_load(service, index):
    with open_page() as page:
        start = time.perf_counter()
        page.goto(f"{service.url}/#{index.id}")
        page.wait_for_selector(f"#map[data-drawn='{len(index)}']")
        page.screenshot()  # forces the frame to render
        print_row(f"the page draws {len(index):,} points", time.perf_counter() - start)


def main():
    parser = make_parser(__doc__)
    args = parser.parse_args()
    covtype, covtype_labels = load_dataset(args.data, "covtype_binary")
    with (
        tempfile.TemporaryDirectory() as directory,
        Service(Path(directory, "store")) as service,
        service.client(cache=directory) as client,
    ):
        client.build(*load_dataset(args.data, "mnist"), name="mnist")
        print_header("operation", "seconds")
        measure_page_load(service, client.build(covtype, covtype_labels, name="covtype"))
        measure_fetches_during_build(service, client, covtype, Path(directory))
        measure_cancellation(client, covtype)


if __name__ == "__main__":
    main()
