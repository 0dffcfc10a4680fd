"""Compare a complete build with other libraries' t-SNE alone, in time, memory and embedding quality.

A build starts from the raw rows and ends with a stored index. The peers receive reduced, scaled points.
"""

# Each tool runs in its own process, which imports this module. Libraries are imported inside the functions,
# so that a tool's peak memory includes no other tool's library.

import os
import statistics
import tempfile
from functools import partial

import numpy as np

from benchmarks.measuring import (
    load_dataset,
    make_parser,
    measure_time,
    print_header,
    print_row,
    run_in_subprocess,
)

CPU_COUNT = os.process_cpu_count()


def embed_with_typicality(quality, data):
    import typicality

    with tempfile.TemporaryDirectory() as store:
        return typicality.build(data, store=store, quality=quality, device="cpu", progress=False).embedding


def embed_with_opentsne(points):
    from openTSNE import TSNE

    return TSNE(n_jobs=CPU_COUNT, random_state=0).fit(points).view(np.ndarray)


def embed_with_manifolds_rs(points):
    from manifolds_rs import TSNE

    return TSNE(n_epochs=750, approx="fft_3k", seed=0).fit_transform(points)


def embed_with_intelex(points):
    from sklearnex.manifold import TSNE

    return TSNE(max_iter=750, random_state=0).fit_transform(points)


QUALITIES = ("standard", "fast")
PEERS = {
    "openTSNE": embed_with_opentsne,
    "manifolds-rs": embed_with_manifolds_rs,
    "scikit-learn-intelex": embed_with_intelex,
}


def measure_median_time(embed, data, repeats):
    """Return the median seconds of `embed(data)`, and the first repeat's embedding."""
    embed(data[:5000])  # The warm-up excludes imports and the loading of compiled code from the time.
    runs = [measure_time(embed, data) for _ in range(repeats)]
    return statistics.median(seconds for seconds, _ in runs), runs[0][1]


def main():
    from benchmarks.embedding_quality import EmbeddingScorer, compute_reference_points

    parser = make_parser(__doc__)
    parser.add_argument("--set", default="mnist", help="the dataset's name")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=3, help="builds per quality; each peer runs once")
    args = parser.parse_args()
    data, _ = load_dataset(args.data, args.set)
    points = compute_reference_points(data)
    scorer = EmbeddingScorer(points)

    seconds = {}

    def measure_tool(name, embed, inputs, repeats=1):
        (seconds[name], embedding), peak_gb = run_in_subprocess(measure_median_time, embed, inputs, repeats)
        print_row(name, seconds[name], *scorer.score(embedding).values(), peak_gb)

    print_header("tool", "seconds", "KL", "neighbours kept", "peak GB")
    for quality in QUALITIES:
        measure_tool(quality, partial(embed_with_typicality, quality), data, args.repeats)
    for peer in args.peers:
        measure_tool(peer, PEERS[peer], points)

    print_header("speedup over", *args.peers)
    for quality in QUALITIES:
        print_row(quality, *(f"{seconds[peer] / seconds[quality]:.1f}" for peer in args.peers))


if __name__ == "__main__":
    main()
