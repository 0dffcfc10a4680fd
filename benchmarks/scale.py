"""Measure large builds from a file, and the agreement between a landmark embedding and a full one."""

# Builds run in subprocesses, which import this module. Large libraries are imported inside the functions, so
# that a build's peak memory includes only those that it uses.

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.measuring import (
    STAGES,
    load_dataset,
    measure_time,
    print_header,
    print_row,
    run_in_subprocess,
)
from benchmarks.synthetic import generate_clustered_rows


def write_clustered_rows(path, row_count, column_count):
    array = np.lib.format.open_memmap(path, "w+", np.float32, (row_count, column_count))
    generate_clustered_rows(row_count, column_count, out=array)
    array.flush()


def measure_build(path, store, quality):
    import typicality

    typicality.build(np.load(path, "r")[:5000], store=store, progress=False)  # loads the compiled kernels
    seconds, index = measure_time(typicality.build, path, store=store, quality=quality, progress=False)
    return seconds, index.info


def measure_sizes(sizes, quality):
    """Build from a file of each size, "ROWSxCOLUMNS". Peak memory includes the file's resident pages."""
    from typicality import BuildParams
    from typicality_service.limits import estimate_memory

    print_header("data", "seconds", *STAGES, "recall", "peak GB", "estimated GB")
    for size in sizes:
        row_count, column_count = map(int, size.split("x"))
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "rows.npy")
            store = Path(directory, "store")
            run_in_subprocess(write_clustered_rows, path, row_count, column_count)
            (seconds, info), peak_gb = run_in_subprocess(measure_build, path, store, quality)
        stage_seconds = [f"{info['stages'][stage]['seconds']:.1f}" for stage in STAGES]
        estimated_gb = estimate_memory(row_count, column_count, BuildParams(quality=quality)) / 1e9
        print_row(size, f"{seconds:.1f}", *stage_seconds, info["quality"]["recall"], peak_gb, estimated_gb)


def augment_with_shifts(images):
    """Return `images`, followed by four copies shifted by one pixel: down, right, up and left."""
    shifts = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)]
    return np.concatenate([np.roll(images, shift, axis=(1, 2)) for shift in shifts])


def compare_landmark_fit(name, data, seed_count):
    """Fit on all rows and on a quarter of them, and print each fit's agreement with a full fit."""
    import typicality
    from benchmarks.embedding_quality import EmbeddingScorer, compute_reference_points
    from typicality_service.kernels.cpu.backend import CpuKernels

    landmark_counts = {"full": len(data), "landmarks": len(data) // 4}
    indexes = {}
    seconds = {}  # of the last seed's build
    for fit, landmark_count in landmark_counts.items():
        CpuKernels.landmark_count = landmark_count
        for seed in range(seed_count):
            with tempfile.TemporaryDirectory() as store:
                seconds[fit], indexes[fit, seed] = measure_time(
                    typicality.build, data, store=store, seed=seed
                )

    scorer = EmbeddingScorer(compute_reference_points(data))
    # The two indexes of a pair have different seeds, because a shared seed could inflate their agreement.
    seed_pairs = list(itertools.permutations(range(seed_count), 2))
    for fit in landmark_counts:
        pairs = [(indexes["full", full_seed], indexes[fit, seed]) for full_seed, seed in seed_pairs]
        correlation = np.mean([spearmanr(a.density[::10], b.density[::10])[0] for a, b in pairs])
        high_overlap = np.mean([np.isin(a.high, b.high).mean() for a, b in pairs])
        preservation = scorer.score(indexes[fit, 0].embedding)["neighbours_kept"]
        label = f"{name}, {len(data):,}"
        print_row(label, fit, f"{seconds[fit]:.1f}", preservation, correlation, high_overlap)


def measure_landmarks(data_directory, clustered_row_count, seed_count):
    loaders = {
        "covtype": lambda: load_dataset(data_directory, "covtype_binary")[0],
        "MNIST, shifted": lambda: augment_with_shifts(load_dataset(data_directory, "mnist")[0]),
        "clustered": lambda: generate_clustered_rows(clustered_row_count, 96),
    }
    print_header("data", "fit", "seconds", "neighbours kept", "Spearman of the densities", "overlap of H")
    for name, load_data in loaders.items():
        compare_landmark_fit(name, load_data(), seed_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    sizes_parser = subparsers.add_parser("sizes")
    sizes_parser.add_argument("sizes", nargs="*", default=["100000x96", "1000000x96", "10000000x96"])
    sizes_parser.add_argument("--quality", default="standard")
    landmarks_parser = subparsers.add_parser("landmarks")
    landmarks_parser.add_argument("data", type=Path, help="a directory with covtype_binary.npz and mnist.npz")
    landmarks_parser.add_argument("--rows", type=int, default=2_000_000)
    landmarks_parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    if args.command == "sizes":
        measure_sizes(args.sizes, args.quality)
    else:
        measure_landmarks(args.data, args.rows, args.seeds)


if __name__ == "__main__":
    main()
