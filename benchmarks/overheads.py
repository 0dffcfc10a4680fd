"""Measure a build's overheads (cache, REST, startup and compilation), and compare the KDE with SciPy's."""

import os
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import gaussian_kde

import typicality
from benchmarks.measuring import load_dataset, make_parser, measure_time, print_header, print_row
from processes import COMMAND, Service, wait_until
from typicality.index.partition import select_top_fraction
from typicality_service.kernels.cpu.backend import CpuKernels
from typicality_service.stages.density import compute_kde, compute_scott_factor

# A new build, the same build again, and one that differs only in gamma.
GAMMAS = (0.5, 0.5, 0.3)


def measure_cache_and_rest(pixels, labels, directory):
    """Print the build times in process and over REST, and return the index of `pixels`."""
    print_header("MNIST, median of 3", "new", "repeated", "new gamma")
    local_store = directory / "local-store"
    with Service(directory / "service-store") as service, service.client(cache=directory / "cache") as client:
        wait_until(lambda: service.get_log_records("worker warm"))
        builders = {"in process": partial(typicality.build, store=local_store), "over REST": client.build}
        timings = {name: [] for name in builders}
        for repeat in range(4):  # Repeat 0 is a warm-up.
            # Rotating the rows changes the data's digest, so each repeat starts with a cache miss.
            x = np.roll(pixels, repeat, axis=0)
            y = np.roll(labels, repeat)
            for name, build in builders.items():
                timings[name].append([measure_time(build, x, y, gamma=gamma)[0] for gamma in GAMMAS])
        for name, repeats in timings.items():
            print_row(name, *map(statistics.median, zip(*repeats[1:], strict=True)))
    return typicality.build(pixels, labels, store=local_store)


def measure_startup(pixels, directory):
    store = directory / "command-store"
    # The numba cache starts empty, so the first build compiles the kernels.
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(directory / "numba-cache"),
        "TYPICALITY_STORE": str(store),
    }

    def measure_command(*arguments):
        command = [COMMAND, *arguments]
        return measure_time(subprocess.run, command, check=True, capture_output=True, env=environment)[0]

    full_path = directory / "full.npy"
    small_paths = [directory / "small-0.npy", directory / "small-1.npy"]
    np.save(small_paths[0], pixels[:2000])
    np.save(small_paths[1], pixels[2000:4000])
    np.save(full_path, pixels)

    print_header("operation", "seconds")
    print_row("typicality --help", measure_command("--help"))
    print_row("typicality build, MNIST, with compilation", measure_command("build", full_path))
    # A different --scale prevents a cache hit.
    seconds = measure_command("build", full_path, "--quality=standard", "--scale=none")
    print_row("typicality build, MNIST", seconds)
    print_row("typicality build, 2,000 rows", measure_command("build", small_paths[0]))
    print_row("typicality.build, 2,000 rows", measure_time(typicality.build, small_paths[1], store=store)[0])


def compare_kde_with_scipy(index):
    embedding = np.array(index.embedding)
    counts = np.ones(len(index), np.int64)
    bandwidth_factor = compute_scott_factor(len(index))
    seconds, density = measure_time(compute_kde, CpuKernels(), embedding, counts, bandwidth_factor)
    scipy_seconds, scipy_density = measure_time(lambda: gaussian_kde(embedding.T)(embedding.T))
    high_overlap = select_top_fraction(scipy_density, 0.5)[select_top_fraction(density, 0.5)].mean()
    print_header("Typicality, s", "SciPy, s", "ratio", "overlap of H")
    print_row(f"{seconds:.4f}", scipy_seconds, round(scipy_seconds / seconds), f"{high_overlap:.5f}")


def main():
    args = make_parser(__doc__).parse_args()
    pixels, labels = load_dataset(args.data, "mnist")
    with tempfile.TemporaryDirectory() as directory:
        index = measure_cache_and_rest(pixels, labels, Path(directory))
        measure_startup(pixels, Path(directory))
    compare_kde_with_scipy(index)


if __name__ == "__main__":
    main()
