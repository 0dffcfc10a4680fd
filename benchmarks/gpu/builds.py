"""Whole builds, from raw rows on the host to a stored index, in a warm process."""

import tempfile
from importlib.util import find_spec

import torch

import typicality
from benchmarks.embedding_quality import EmbeddingScorer, compute_reference_points
from benchmarks.measuring import STAGES, load_dataset, measure_time, print_header, print_row
from benchmarks.synthetic import generate_clustered_rows

GENERATED_SHAPES = {"1M x 128": (1_000_000, 128), "10M x 96": (10_000_000, 96)}
MAX_CPU_ROWS = 1_000_000
WARM_UP_ROWS = 20_000


def measure_build(data, labels=None, **options):
    """Return `(seconds, index)` for a build into an empty store."""
    with tempfile.TemporaryDirectory() as store:
        return measure_time(typicality.build, data, labels, store=store, progress=False, **options)


def iter_datasets(directory):
    yield "MNIST", load_dataset(directory, "mnist")[0]
    for name, shape in GENERATED_SHAPES.items():
        yield name, generate_clustered_rows(*shape)


def time_builds(directory):
    """The first build of each size creates its FFT plans, so the stage times are those of the second."""
    print_header(
        *("data", "built by", "first", "second", *STAGES, "other", "recall", "KL", "GPU GB", "deterministic")
    )
    for name, data in iter_datasets(directory):
        for device in ("cuda", "cpu") if len(data) <= MAX_CPU_ROWS else ("cuda",):
            measure_build(data[:WARM_UP_ROWS], device=device)
            torch.cuda.reset_peak_memory_stats()
            first_seconds, first_index = measure_build(data, device=device)
            seconds, index = measure_build(data, device=device)
            stage_seconds = [index.info["stages"][stage]["seconds"] for stage in STAGES]
            print_row(
                *(name, index.info["built_by"], first_seconds, seconds),
                *(*stage_seconds, seconds - sum(stage_seconds)),
                *(index.info["quality"]["recall"], index.info["quality"]["kl"]),
                *(torch.cuda.max_memory_allocated() / 1e9, first_index.digest == index.digest),
            )


def run_torchdr(points, **options):
    """Run TorchDR's t-SNE with its defaults, on the KeOps backend that it recommends at this size."""
    import pykeops
    from torchdr import TSNE

    pykeops.set_verbose(False)  # it would print a warning in each iteration
    return TSNE(device="cuda", backend="keops", random_state=0, **options).fit_transform(points)


def compare_with_peers(directory):
    """Score MNIST's embeddings as `benchmarks.peers` does. TorchDR gets points that are already reduced."""
    data, _ = load_dataset(directory, "mnist")
    points = compute_reference_points(data)
    scorer = EmbeddingScorer(points)
    print_header("MNIST", "seconds", "KL", "neighbours kept")
    for device in ("cuda", "cpu"):
        measure_build(data, device=device)
        seconds, index = measure_build(data, device=device)
        print_row(index.info["built_by"], seconds, *scorer.score(index.embedding).values())
    if find_spec("torchdr") and find_spec("pykeops"):
        run_torchdr(points[:2000], max_iter=10)  # compiles KeOps's kernels
        seconds, embedding = measure_time(run_torchdr, points)
        print_row("TorchDR", seconds, *scorer.score(embedding).values())
