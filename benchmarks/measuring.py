"""Shared benchmark utilities: dataset loading, time and memory measurement, and Markdown tables."""

import argparse
import ctypes
import gc
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

ADULT_CATEGORIES = [1, 3, 5, 6, 7, 8, 9, 13]  # indices of the adult dataset's categorical columns
STAGES = ("reduce", "neighbours", "embed", "density", "order")


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=Path, help="a directory of NAME.npz files with x_train, y_train, x_test and y_test"
    )
    return parser


def load_dataset(directory, name, *keys):
    """Return the arrays `keys` of `directory/name.npz`. The default keys are `x_train` and `y_train`."""
    with np.load(directory / f"{name}.npz") as archive:
        return [archive[key] for key in keys or ("x_train", "y_train")]


def measure_time(function, *args, **kwargs):
    """Call `function`, and return `(seconds, result)`."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def run_in_subprocess(function, *args):
    """Call `function` in a new process, and return `(result, that process's peak resident memory in GB)`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_call_and_read_peak_memory, function, *args).result()


def _call_and_read_peak_memory(function, *args):
    result = function(*args)
    return result, read_memory_status("VmHWM")


def read_memory_status(field):
    """Return a memory field of Linux's /proc/self/status, such as `VmRSS`, in GB."""
    status = Path("/proc/self/status").read_text()
    kibibytes = int(re.search(rf"{field}:\s*(\d+)", status)[1])
    return kibibytes * 1024 / 1e9


def measure_time_and_memory(function, *args, **kwargs):
    """Call `function`, and return `(seconds, peak increase of this process's resident memory in GB)`."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the call could reuse pages that earlier calls freed.
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_gb = read_memory_status("VmRSS")
    seconds = measure_time(function, *args, **kwargs)[0]
    return seconds, read_memory_status("VmHWM") - initial_gb


def format_table_row(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def format_table(header, rows):
    separator = ["---"] * len(header)
    return "\n".join(map(format_table_row, [header, separator, *rows]))


def print_row(*cells):
    print(format_table_row(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in cells), flush=True)


def print_header(*names):
    print("\n" + format_table(names, []), flush=True)
