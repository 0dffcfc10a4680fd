"""Measure how often a CSV reader recovers a real table, with no options, from common ways of writing it.

The output of DuckDB and pandas goes through Typicality's type inference, so only their parsing is compared.
"""

import argparse
import csv
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import duckdb
import pandas as pd

from benchmarks.measuring import print_header, print_row
from typicality import TypicalityError
from typicality.request.build_request import open_build_request
from typicality_service.inputs.loader import open_dataset
from typicality_service.limits import Limits
from typicality_service.store.store import Store, open_object_store

MAX_ROWS = 300
MAX_COLUMNS = 40
OUTCOMES = ("same", "rejected", "misread")
ALL_COLUMNS = "all columns"
TEXT_COLUMNS = "text columns"


def format_csv(frame, **options):
    return frame.to_csv(index=False, **options)


def format_with_padded_title(frame):
    """Format `frame` below a title and a blank row, both padded with commas as in a spreadsheet export."""
    padding = "," * (frame.shape[1] - 1) + "\n"
    return f"Survey results{padding}{padding}{format_csv(frame)}"


def format_as_r_table(frame):
    """Format `frame` as R's `write.table` does, with 1-based row names that the header omits."""
    named_rows = frame.rename(index=lambda index: str(index + 1))
    return named_rows.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC)


# The file suffix and formatter of each variant.
VARIANTS = {
    "plain": ("csv", format_csv),
    "pandas' row numbers": ("csv", pd.DataFrame.to_csv),
    "tabs": ("tsv", partial(format_csv, sep="\t")),
    "semicolons, decimal commas": ("csv", partial(format_csv, sep=";", decimal=",")),
    "byte-order mark, CRLF": ("csv", lambda frame: "\ufeff" + format_csv(frame, lineterminator="\r\n")),
    "all quoted": ("csv", partial(format_csv, quoting=csv.QUOTE_ALL)),
    "blank lines": ("csv", partial(format_csv, lineterminator="\n\n")),
    "a title": ("csv", lambda frame: "Survey results\n" + format_csv(frame)),
    "a spreadsheet's title": ("csv", format_with_padded_title),
    "R's write.table": ("txt", format_as_r_table),
    "no header": ("csv", partial(format_csv, header=False)),
    "no header, semicolons": ("csv", partial(format_csv, header=False, sep=";", decimal=",")),
}


def read_with_duckdb(path):
    """Read `path` without the unnamed index column, which DuckDB would name and thereby make a feature."""
    frame = duckdb.read_csv(str(path), all_varchar=True).df()
    has_header = not frame.columns[-1].startswith("column")
    has_unnamed_index = has_header and frame.columns[0] in ("column0", "column00")
    return frame.iloc[:, 1:] if has_unnamed_index else frame


def read_with_pandas(path):
    return pd.read_csv(path, sep=None, engine="python", keep_default_na=False, dtype=str)


# Each reader maps a path to the `data` argument of a build.
READERS = {"Typicality": lambda path: path, "DuckDB": read_with_duckdb, "pandas": read_with_pandas}


def iter_tables(data_directory):
    """Yield (path, subset, frame) for each file, and for its text columns, whose header is most ambiguous."""
    for path in sorted(data_directory.rglob("*.csv")):
        frame = pd.read_csv(path, nrows=MAX_ROWS, float_precision="round_trip").iloc[:, :MAX_COLUMNS]
        frame = frame.drop(columns="Unnamed: 0", errors="ignore")
        frames_by_subset = {ALL_COLUMNS: frame}
        text_frame = frame.select_dtypes(exclude="number")
        if text_frame.shape[1] < frame.shape[1]:
            frames_by_subset[TEXT_COLUMNS] = text_frame
        for subset, subset_frame in frames_by_subset.items():
            filled_rows = subset_frame.dropna(how="all").reset_index(drop=True)
            if filled_rows.size:
                yield path, subset, filled_rows


def compute_feature_digest(data, store):
    with (
        open_build_request(data, None, {}) as request,
        open_dataset(request, store, None, Limits(encoders=()), lambda *_: None, None) as dataset,
    ):
        return dataset.digest


def classify_read(reader_name, path, expected_digest, store):
    """Return one of `OUTCOMES`, and the error message if the file was rejected."""
    try:
        digest = compute_feature_digest(READERS[reader_name](path), store)
    except (TypicalityError, duckdb.Error, csv.Error, ValueError) as error:
        return "rejected", str(error)
    return ("same" if digest == expected_digest else "misread"), ""


def print_summary(subset, table_count, outcome_counts, reader_names):
    """Print the outcome counts per variant and reader, then their totals."""
    print_header(f"{table_count} tables, {subset}: {' / '.join(OUTCOMES)}", *reader_names)
    variants_by_label = {variant: [variant] for variant in VARIANTS} | {"all": list(VARIANTS)}
    for label, variants in variants_by_label.items():
        cells = []
        for reader_name in reader_names:
            totals = [
                sum(outcome_counts[subset, variant, reader_name, outcome] for variant in variants)
                for outcome in OUTCOMES
            ]
            cells.append(" / ".join(map(str, totals)))
        print_row(label, *cells)


def run_benchmark(data_directory, reader_names, scratch_directory):
    store = Store(open_object_store(scratch_directory / "store"))
    table_counts = Counter()
    outcome_counts = Counter()
    for source_path, subset, frame in iter_tables(data_directory):
        try:
            expected_digest = compute_feature_digest(frame, store)
        except TypicalityError as error:
            print(f"{source_path.name}, {subset}: skipped, because the DataFrame is rejected: {error}")
            continue
        table_counts[subset] += 1
        for variant, (suffix, format_frame) in VARIANTS.items():
            path = scratch_directory / f"table.{suffix}"
            path.write_bytes(format_frame(frame).encode())
            for reader_name in reader_names:
                outcome, message = classify_read(reader_name, path, expected_digest, store)
                outcome_counts[subset, variant, reader_name, outcome] += 1
                if reader_name == "Typicality" and outcome != "same":
                    print(f"{source_path.name}, {subset}, {variant}: {outcome} {message!r:.200}", flush=True)
    for subset in (ALL_COLUMNS, TEXT_COLUMNS):
        print_summary(subset, table_counts[subset], outcome_counts, reader_names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of well-formed CSV files, each with a header")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch_directory:
        run_benchmark(arguments.data, arguments.readers, Path(scratch_directory))
