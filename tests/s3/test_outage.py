"""Jobs during 30 seconds in which S3 stalls, throttles, answers 409 and drops connections."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import zarr

import typicality
from processes import Service, wait_until
from s3_proxy import CONFLICT, DROP_REQUEST, DROP_RESPONSE, SLOW_DOWN, STALL, TRUNCATE_RESPONSE

OUTAGE_SECONDS = 30
PROMPT_FAULTS = [SLOW_DOWN, CONFLICT, DROP_REQUEST, DROP_RESPONSE]


def build_in_process(data, store_url):
    return typicality.build(data, quality="fast", name="name", store=store_url)


def test_no_job_fails(proxy, store_url, bucket, prefix, tmp_path):
    """Every request of the service fails, from the moment that a worker reads its input's first chunk.

    Meanwhile two builds run in this process. One's requests all fail too. A fifth of the other's fail, so
    that the faults reach every step of a build.
    """
    datasets = np.random.default_rng(0).normal(size=(5, 100, 4))
    zarr.create_array(tmp_path / "rows.zarr", data=datasets[0], chunks=(5, 4))
    for path in (tmp_path / "rows.zarr").rglob("*"):
        if path.is_file():
            bucket.put(f"{prefix}/inputs/{path.relative_to(tmp_path)}", path)
    outage_started = threading.Event()
    faults = cycle([*PROMPT_FAULTS, SLOW_DOWN, STALL])
    rng = random.Random(0)

    def choose_fault(request):
        if "rows.zarr/c/" in request.path:
            outage_started.set()
        if "intermittent" in request.path:
            return rng.choice([*PROMPT_FAULTS, TRUNCATE_RESPONSE]) if rng.random() < 0.2 else None
        return next(faults) if outage_started.is_set() else None

    def run_job(data):
        with service.client(cache=tmp_path / "cache") as client:
            job = client.wait(client.submit(data, quality="fast"))
            assert job["attempts"] == 1
            return client.index(job["index"])

    def build_references():
        return [typicality.build(data, quality="fast", store=tmp_path / "store").digest for data in datasets]

    proxy.choose_fault = choose_fault
    with (
        Service(f"{store_url}/service", TYPICALITY_ROOTS=f"{store_url}/inputs") as service,
        ThreadPoolExecutor(len(datasets) + 1) as pool,
    ):
        try:
            futures = [pool.submit(run_job, f"{store_url}/inputs/rows.zarr")]
            wait_until(outage_started.is_set)
            end_time = time.monotonic() + OUTAGE_SECONDS
            futures += [pool.submit(run_job, data) for data in datasets[1:3]]
            futures.append(pool.submit(build_in_process, datasets[3], f"{store_url}/unavailable"))
            futures.append(pool.submit(build_in_process, datasets[4], f"{store_url}/intermittent"))
            expected_digests = pool.submit(build_references)
            readiness = service.http.get("/readyz")
            assert (readiness.status_code, service.http.get("/healthz").status_code) == (503, 200)
            assert "the store failed" in readiness.text
            time.sleep(max(0, end_time - time.monotonic()))
            assert [future.result() for future in futures[:4] if future.done()] == []
        finally:
            proxy.clear_faults()
        assert [future.result().digest for future in futures] == expected_digests.result()
        service.wait_until_ready()
    assert {request.fault for request in proxy.requests} >= {*PROMPT_FAULTS, STALL, TRUNCATE_RESPONSE}
