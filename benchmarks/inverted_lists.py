"""Times the neighbour search beside FAISS's `IndexIVFFlat`, at equal recall and thread count.

Both find each point's 90 nearest neighbours among the points of the reduce stage. Our time includes choosing
the probe count. FAISS's does not: an untimed grid search gives it the fastest nlist, nprobe and k-means
iteration count that reach our recall. It also gets its queries sorted by list, as our search does.
NUMBA_NUM_THREADS sets the thread count of both.
"""

import itertools
import math
from typing import NamedTuple

import faiss
import numpy as np
from faiss.contrib.inspect_tools import get_invlist
from sklearn.neighbors import NearestNeighbors

import typicality
from benchmarks.measuring import load_dataset, make_parser, measure_time, print_header, print_row
from benchmarks.synthetic import generate_clustered_rows
from typicality.core.arrays import ChunkedArray
from typicality_service.kernels.cpu.backend import THREAD_COUNT
from typicality_service.kernels.devices import open_kernels
from typicality_service.stages.reduce import reduce_rows
from typicality_service.stages.search import KMEANS_POINTS_PER_LIST, NeighbourSearch

K = 90
RECALL_SAMPLE_SIZE = 1000
LIST_COUNT_FACTORS = (0.5, 1, 1.5, 2, 3, 5)  # nlist over the square root of the point count
KMEANS_ITERATION_COUNTS = (4, 10)  # ours, and FAISS's default for inverted lists


class FaissSettings(NamedTuple):
    list_count: int
    iteration_count: int
    probe_count: int


class Measurement(NamedTuple):
    list_count: int
    probe_count: int
    recall: float
    build_seconds: float
    search_seconds: float

    @property
    def total_seconds(self):
        return self.build_seconds + self.search_seconds


class RecallScorer:
    """Scores neighbours against scikit-learn's exact float64 search, on a sample of the points."""

    def __init__(self, points):
        self.sample = np.random.default_rng(1).permutation(len(points))[:RECALL_SAMPLE_SIZE]
        search = NearestNeighbors(n_neighbors=K + 1, algorithm="brute").fit(points.astype(np.float64))
        indices = search.kneighbors(points[self.sample].astype(np.float64), return_distance=False)
        self.exact_indices = indices[:, 1:]  # the points are distinct, so each is its own nearest

    def compute_recall(self, sample_indices):
        return float((self.exact_indices[:, :, None] == sample_indices[:, None]).any(axis=2).mean())


def ignore_progress(fraction):
    pass


def compute_points(data):
    with open_kernels("cpu") as kernels:
        arrays, _ = reduce_rows(kernels, ChunkedArray(data), None, typicality.BuildParams(), ignore_progress)
    return arrays.points


def measure_typicality(points, scorer):
    with open_kernels("cpu") as kernels:
        rng = np.random.default_rng(0)
        build_seconds, search = measure_time(NeighbourSearch, kernels, points, rng, len(points))
        search_seconds, (indices, _) = measure_time(search.query_self, K, ignore_progress)
    if search.metadata["search"] != "ivf":
        raise ValueError(f"the search among {len(points):,} points was exact, and used no inverted lists")
    sample_ranks = np.argsort(search.order)[scorer.sample]
    recall = scorer.compute_recall(search.order[indices[sample_ranks]])
    return Measurement(
        search.metadata["lists"], search.metadata["probes"], recall, build_seconds, search_seconds
    )


def build_faiss_index(points, list_count, iteration_count):
    """Return the index, and the permutation that sorts the points by list."""
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(points.shape[1]), points.shape[1], list_count)
    index.cp.niter = iteration_count
    index.cp.min_points_per_centroid = 1
    index.cp.max_points_per_centroid = KMEANS_POINTS_PER_LIST
    index.train(points)
    index.add(points)
    order = np.concatenate([get_invlist(index.invlists, list_index)[0] for list_index in range(list_count)])
    return index, order


def find_min_probe_count(index, points, scorer, target_recall):
    """Return the lowest nprobe that reaches `target_recall`, or nlist if none does."""
    for probe_count in range(1, index.nlist):
        params = faiss.SearchParametersIVF(nprobe=probe_count)
        _, indices = index.search(points[scorer.sample], K + 1, params=params)
        if scorer.compute_recall(indices) >= target_recall:
            return probe_count
    return index.nlist


def tune_faiss(points, scorer, target_recall):
    """Return the settings with the lowest estimated total time at `target_recall`."""
    # A tenth of the sorted queries, in contiguous runs, which preserve the cache locality of a full search.
    is_timed = np.arange(len(points)) // 256 % 10 == 0
    estimated_seconds = {}
    for factor, iteration_count in itertools.product(LIST_COUNT_FACTORS, KMEANS_ITERATION_COUNTS):
        list_count = round(factor * math.sqrt(len(points)))
        build_seconds, (index, order) = measure_time(build_faiss_index, points, list_count, iteration_count)
        index.nprobe = find_min_probe_count(index, points, scorer, target_recall)
        search_seconds, _ = measure_time(index.search, points[order[is_timed]], K + 1)
        settings = FaissSettings(list_count, iteration_count, index.nprobe)
        estimated_seconds[settings] = build_seconds + search_seconds / is_timed.mean()
    return min(estimated_seconds, key=estimated_seconds.get)


def measure_faiss(points, scorer, settings):
    build_seconds, (index, order) = measure_time(
        build_faiss_index, points, settings.list_count, settings.iteration_count
    )
    index.nprobe = settings.probe_count
    search_seconds, (_, indices) = measure_time(index.search, points[order], K + 1)
    recall = scorer.compute_recall(indices[np.argsort(order)[scorer.sample]])
    return Measurement(settings.list_count, settings.probe_count, recall, build_seconds, search_seconds)


def compare_searches(name, points, repeat_count):
    scorer = RecallScorer(points)
    target_recall = measure_typicality(points, scorer).recall  # this also compiles the kernels
    settings = tune_faiss(points, scorer, target_recall)
    # The two alternate, so that a change in the machine's load affects both.
    runs = [
        (measure_typicality(points, scorer), measure_faiss(points, scorer, settings))
        for _ in range(repeat_count)
    ]
    ours, theirs = (min(side, key=lambda run: run.total_seconds) for side in zip(*runs, strict=True))
    label = f"{name}, {points.shape[0]:,} x {points.shape[1]}"
    print_row(label, "Typicality", *ours, ours.total_seconds, "")
    ratio = theirs.total_seconds / ours.total_seconds
    print_row(label, "IndexIVFFlat", *theirs, theirs.total_seconds, f"{ratio:.2f}")


def main():
    parser = make_parser(__doc__)
    parser.add_argument(
        "--rows",
        type=int,
        default=100_000,
        help="the generated row count, and a limit on MNIST's; over 4,096",
    )
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run of each search is reported")
    args = parser.parse_args()
    faiss.omp_set_num_threads(THREAD_COUNT)
    print(f"{THREAD_COUNT} threads, FAISS {faiss.__version__} ({faiss.get_compile_options().strip()})")
    datasets = {
        "MNIST": load_dataset(args.data, "mnist", "x_train")[0][: args.rows],
        "generated": generate_clustered_rows(args.rows, 96),
    }
    print_header("points", "search", "lists", "probes", "recall", "build s", "search s", "total s", "ratio")
    for name, data in datasets.items():
        compare_searches(name, compute_points(data), args.repeats)


if __name__ == "__main__":
    main()
