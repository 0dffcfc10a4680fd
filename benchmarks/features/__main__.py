"""Measure every feature at two input sizes, and rank each group's cases by time relative to its baseline."""

import argparse
import statistics
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.features import audits, cases, containers, methods, training
from benchmarks.features.interfaces import open_interface_cases
from benchmarks.measuring import measure_time_and_memory, print_header, print_row

# A shorter call's time is noisy, so it is measured three times.
MIN_SINGLE_RUN_SECONDS = 0.4
# Each value takes a scratch directory, and returns a context manager that yields the cases by name.
GROUPS = {
    "builds": lambda _: nullcontext(cases.BUILD_CASES),
    "readers": lambda _: nullcontext(cases.READER_CASES),
    "containers": lambda _: nullcontext(containers.CONTAINER_CASES),
    "audits": lambda _: nullcontext(audits.AUDIT_CASES),
    "uses": lambda _: nullcontext(cases.INDEX_CASES),
    "samplers": lambda _: nullcontext(cases.SAMPLER_CASES | training.SAMPLER_CASES),
    "methods": lambda _: nullcontext(methods.METHOD_CASES | training.METHOD_CASES),
    "encoders": lambda _: nullcontext(methods.ENCODER_CASES),
    "interfaces": open_interface_cases,
    "review": audits.open_review_cases,
}


class Measurement(NamedTuple):
    seconds: float
    added_gb: float


def measure_once(case, row_count, scratch_directory):
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        return Measurement(*measure_time_and_memory(case(row_count, Path(directory))))


def measure_case(case, row_count, scratch_directory):
    measurements = [measure_once(case, row_count, scratch_directory)]
    if measurements[0].seconds < MIN_SINGLE_RUN_SECONDS:
        measurements += [measure_once(case, row_count, scratch_directory) for _ in range(2)]
    return statistics.median_low(measurements)


def measure_group(group, small_row_count):
    large_row_count = 10 * small_row_count
    small = {}
    large = {}
    with tempfile.TemporaryDirectory() as directory, GROUPS[group](Path(directory)) as group_cases:
        for name, case in group_cases.items():
            measure_case(case, small_row_count // 4, directory)  # loads libraries and compiled code
            small[name] = measure_case(case, small_row_count, directory)
            large[name] = measure_case(case, large_row_count, directory)

    baseline = next(iter(large.values()))
    size_headers = [f"{row_count:,} rows, s" for row_count in (small_row_count, large_row_count)]
    print_header(group, *size_headers, "growth", "MB", "ratio to baseline")
    for name in sorted(large, key=lambda name: large[name].seconds, reverse=True):
        growth = large[name].seconds / small[name].seconds
        ratio = large[name].seconds / baseline.seconds
        added_mb = f"{1000 * small[name].added_gb:.0f}, {1000 * large[name].added_gb:.0f}"
        if group in ("interfaces", "review"):
            added_mb = ""  # Most of these cases run in another process.
        print_row(name, small[name].seconds, large[name].seconds, f"{growth:.1f}", added_mb, f"{ratio:.1f}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--rows", type=int, default=20_000, help="the row count of the smaller input")
    args = parser.parse_args()
    for group in args.groups:
        # Pretrained encoders are slow on a CPU.
        measure_group(group, args.rows // 10 if group == "encoders" else args.rows)


if __name__ == "__main__":
    main()
