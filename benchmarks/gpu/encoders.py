"""Whole builds of texts and images beside the stock encoders alone, both on the GPU and in a warm process."""

import tempfile
import time
from pathlib import Path

from benchmarks.encoders import encode_with_stock_model, load_case, write_rows
from benchmarks.gpu.builds import measure_build
from benchmarks.measuring import print_header, print_row

# The number of rows to build, and of those that the stock encoder is timed on.
ROW_COUNTS = {"goemotions": (43_410, 10_000), "cifar10": (50_000, 2000)}
WARM_UP_ROWS = 1000


def time_encoders(directory):
    print_header("data", "rows", "stock, ms per row", "build, ms per row", "speed-up", "build, s")
    for name, (row_count, sample_count) in ROW_COUNTS.items():
        rows, _ = load_case(directory, name, row_count)
        stock_seconds, _ = encode_with_stock_model(rows[:sample_count], time.perf_counter, "cuda")
        with tempfile.TemporaryDirectory() as scratch_directory:
            measure_build(write_rows(rows[:WARM_UP_ROWS], Path(scratch_directory)), device="cuda")
            seconds, _ = measure_build(write_rows(rows, Path(scratch_directory)), device="cuda")
        stock_ms, build_ms = 1000 * stock_seconds / sample_count, 1000 * seconds / len(rows)
        print_row(name, f"{len(rows):,}", stock_ms, build_ms, stock_ms / build_ms, seconds)
