"""Interrupt a large upload in three ways, and count the bytes that the client sends again.

The store is a directory, and then SeaweedFS. The file and the stores take up to four times --gigabytes.
"""

import argparse
import filecmp
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import measure_time, print_header, print_row
from interrupted_upload import create_store, submit_with_interruptions
from processes import Service
from typicality.client.upload import PART_BYTES
from typicality_service.store.store import Store, open_object_store

COLUMN_COUNT = 1000
BLOCK_ROW_COUNT = 10_000


def write_array(path, gigabytes):
    shape = (int(gigabytes * 1e9) // (4 * COLUMN_COUNT), COLUMN_COUNT)
    array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    rng = np.random.default_rng(0)
    for start in range(0, len(array), BLOCK_ROW_COUNT):
        rng.random(dtype=np.float32, out=array[start : start + BLOCK_ROW_COUNT])


def measure_upload(location, path):
    """Return the resent bytes by cause, the total seconds, and the seconds of the longest request."""
    with Service(location) as service, service.client() as client:
        seconds, resent_bytes = measure_time(submit_with_interruptions, service, path, PART_BYTES)
        (job,) = client.jobs()
        client.cancel(job["id"])
        longest_seconds = max(record["seconds"] for record in service.get_log_records("request"))
    with Store(open_object_store(location)).uploads.open_upload(job["request"]["data"]) as stored_path:
        assert filecmp.cmp(path, stored_path, shallow=False)
    return resent_bytes, seconds, longest_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.npy")
        write_array(path, args.gigabytes)
        print(f"{path.stat().st_size:,} bytes in parts of {PART_BYTES:,}")
        for kind in ("local", "s3"):
            with tempfile.TemporaryDirectory() as root, create_store(kind, Path(root)) as location:
                resent_bytes, seconds, longest_seconds = measure_upload(location, path)
            if kind == "local":
                resent_columns = [f"Resent, {cause} (bytes)" for cause in resent_bytes]
                print_header("Store", *resent_columns, "Total (s)", "Longest request (s)")
            print_row(kind, *(f"{count:,}" for count in resent_bytes.values()), seconds, longest_seconds)


if __name__ == "__main__":
    main()
