"""Time whole builds of texts and images against the stock encoders alone, and rebuilds with 1% new rows.

A build runs in a new process with an empty store, so its time includes imports, loading the model, t-SNE and
storing the index. Downloads, conversion and numba's compilation are paid once per machine, before timing.
The stock encoders run at their defaults on a random sample, with the model loaded and warm. Agreement is the
fraction of a row's 10 nearest neighbours that share a label with it, in an index of that sample.
"""

import argparse
import io
import tempfile
import time
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import print_header, print_row, run_in_subprocess

NEIGHBOUR_COUNT = 10
PHOTOGRAPH_SIZE = (4032, 3024)
# The number of rows to build, and of those that the stock encoder is timed on.
DEFAULT_ROW_COUNTS = {
    "banking77": (10_003, 2000),
    "goemotions": (10_000, 1500),
    "long_texts": (400, 64),
    "cifar10": (2500, 192),
    "photographs": (160, 32),
}


def load_case(directory, name, row_count):
    """Return up to `row_count` random texts or image files, and each one's set of labels or None."""
    rng = np.random.default_rng(0)
    if name == "photographs":
        return make_photographs(row_count, rng), None
    table = pq.read_table(directory / f"{'gsm8k' if name == 'long_texts' else name}_train.parquet")
    table = table.take(rng.permutation(len(table))[:row_count])
    if name == "long_texts":  # three worked problems, which exceed the model's 256 tokens
        problems = [f"{row['prompt']} {row['completion']}" for row in table.to_pylist()]
        return [" ".join(problems[row - back] for back in range(3)) for row in range(len(problems))], None
    labels = [set(np.atleast_1d(label).tolist()) for label in table.column(1).to_pylist()]
    return table.column(0).to_pylist(), labels


def make_photographs(count, rng):
    """Return 12-megapixel JPEGs: four enlargements of two photographs with sensor noise, made distinct."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    files = []
    for pixels in load_sample_images().images:
        for view in (pixels, pixels[:, ::-1]):
            enlarged = np.asarray(Image.fromarray(view).resize(PHOTOGRAPH_SIZE))
            noisy = (enlarged + rng.integers(-6, 7, (*enlarged.shape[:2], 1), np.int16)).clip(0, 255)
            buffer = io.BytesIO()
            Image.fromarray(noisy.astype(np.uint8)).save(buffer, "JPEG", quality=90)
            files.append(buffer.getvalue())
    # Decoders ignore trailing bytes, which stop the build from encoding equal files once.
    return [files[row % len(files)] + str(row).encode() for row in range(count)]


def write_rows(rows, directory):
    """Write texts as a Parquet file, or image files as a directory, and return its path."""
    path = Path(tempfile.mkdtemp(dir=directory))
    if isinstance(rows[0], str):
        pq.write_table(pa.table({"text": rows}), path / "texts.parquet")
        return path / "texts.parquet"
    for row, content in enumerate(rows):
        (path / f"{row:07}.jpg").write_bytes(content)
    return path


def build_indexes(inputs, store, clock):
    """Return each build's seconds, the first with the imports, and the last index's neighbours."""
    times = [clock()]
    import warnings

    import typicality

    warnings.filterwarnings("ignore", ".*collapse into")  # the photographs repeat
    for data in inputs:
        index = typicality.build(data, store=store, progress=False)
        times.append(clock())
    return np.diff(times), np.array(index.neighbours)


def encode_with_stock_model(rows, clock, device="cpu"):
    """Return the seconds that sentence-transformers or timm takes, and the unit vectors."""
    import torch

    from typicality_service.limits import IMAGE_ENCODER, TEXT_ENCODER

    if isinstance(rows[0], str):
        from sentence_transformers import SentenceTransformer

        encode = SentenceTransformer(TEXT_ENCODER, device=device).encode
    else:
        import timm
        from PIL import Image

        model = timm.create_model(IMAGE_ENCODER.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
        model.to(device)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

        @torch.inference_mode()
        def encode(files):
            inputs = (transform(Image.open(io.BytesIO(file)).convert("RGB")) for file in files)
            batches = (torch.stack(batch).to(device) for batch in batched(inputs, 32, strict=False))
            return np.concatenate([model(batch).cpu() for batch in batches])

    encode(rows[:4])
    start = clock()
    vectors = encode(rows)
    return clock() - start, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_agreement(neighbours, labels):
    pairs = ((row, other) for row, others in enumerate(neighbours[:, :NEIGHBOUR_COUNT]) for other in others)
    return float(np.mean([bool(labels[row] & labels[other]) for row, other in pairs]))


def run_case(name, rows, labels, sample_count, clock, directory):
    def run_builds(store, *inputs):
        return run_in_subprocess(build_indexes, inputs, directory / store, clock)[0]

    def write_edited_texts(suffix):
        return write_rows(
            [text + suffix if row % 100 == 0 else text for row, text in enumerate(rows)], directory
        )

    sample = rows[:sample_count]
    neighbours = run_builds("sample", write_rows(sample, directory))[1]  # also fills the machine's caches
    stock_seconds, vectors = run_in_subprocess(encode_with_stock_model, sample, clock)[0]
    rebuilds = ["", ""]
    if isinstance(rows[0], str):
        seconds, same_process = run_builds("store", write_rows(rows, directory), write_edited_texts(" (a)"))[
            0
        ]
        [new_process] = run_builds("store", write_edited_texts(" (b)"))[0]
        rebuilds = [f"{rebuild_seconds / seconds:.1%}" for rebuild_seconds in (same_process, new_process)]
    else:
        [seconds] = run_builds("store", write_rows(rows, directory))[0]
    agreements = ["", ""]
    if labels:
        stock_neighbours = run_builds("sample", vectors)[1]
        agreements = [compute_agreement(found, labels) for found in (stock_neighbours, neighbours)]
    stock_ms, build_ms = 1000 * stock_seconds / len(sample), 1000 * seconds / len(rows)
    timings = f"{stock_ms:.2f}", f"{build_ms:.2f}", f"{stock_ms / build_ms:.1f}"
    print_row(name, f"{len(rows):,}", f"{len(sample):,}", *timings, *agreements, *rebuilds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of NAME_train.parquet files")
    parser.add_argument("--cases", nargs="+", choices=DEFAULT_ROW_COUNTS, default=DEFAULT_ROW_COUNTS)
    parser.add_argument("--rows", type=int, help="the most rows to build")
    parser.add_argument("--sample", type=int, help="the most rows for the stock encoder and for agreement")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print_header(
        *("Data", "Rows", "Sample", "Stock, ms per row", "Build, ms per row", "Speed-up"),
        *("Agreement: stock", "Agreement: build", "Rebuild", "Rebuild in a new process"),
    )
    for name in arguments.cases:
        row_count, sample_count = DEFAULT_ROW_COUNTS[name]
        rows, labels = load_case(arguments.data, name, arguments.rows or row_count)
        with tempfile.TemporaryDirectory() as directory:
            run_case(name, rows, labels, arguments.sample or sample_count, clock, Path(directory))


if __name__ == "__main__":
    main()
