"""Every serialization of one table gives the same index."""

import csv
import gzip
import re

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import typicality
from inputs.fixtures import CLEAN_CSV, FRAME, ROW_COUNT, build_table_index, write_file

RNG = np.random.default_rng(0)


def format_like_r(frame, sep=" ", quote=True, **options):
    """Format like R's `write.table`: row names without a column name, and backslash-escaped quotes."""
    quoting = {"quoting": csv.QUOTE_NONNUMERIC, "doublequote": False, "escapechar": "\\"} if quote else {}
    return frame.rename(lambda row: str(row + 1)).to_csv(sep=sep, index_label=False, **quoting | options)


def format_with_rule(delimiter, rule_delimiter):
    """Format `FRAME` like a database shell, with a rule of dashes under the header."""
    text = FRAME.to_csv(sep="\1", index=False, quotechar="\2", lineterminator="\n")
    header, rows = text.replace("\1", delimiter).split("\n", 1)
    return "\n".join([header, rule_delimiter.join("-" * len(name) for name in FRAME), rows])


GERMAN_OPTIONS = {"sep": ";", "decimal": ",", "index": False}
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons and decimal commas": FRAME.to_csv(**GERMAN_OPTIONS, date_format="%d.%m.%Y"),
    "quoted decimal commas": FRAME.to_csv(decimal=",", index=False),
    "tabs": FRAME.to_csv(sep="\t", index=False),
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "mixed line endings": CLEAN_CSV.replace("\n", "\r\n", 5),
    "a line of spaces": CLEAN_CSV.replace("\n", "\n  \n", 3),
    "decomposed accents": CLEAN_CSV.replace("ü", "u\u0308", 3),
    "old Mac": CLEAN_CSV.replace("\n", "\r"),
    "UTF-16": FRAME.to_csv(sep="\t", index=False).encode("utf-16"),
    "title": "Members, 2024\n\n" + CLEAN_CSV,
    "padded title": "Members;;;;;;\n;;;;;;\n" + FRAME.to_csv(**GERMAN_OPTIONS),
    "concatenated files": "".join("\ufeff" + part.to_csv(index=False) for part in (FRAME[:20], FRAME[20:])),
    "sep line": "sep=;\n" + FRAME.to_csv(**GERMAN_OPTIONS),
    "blank lines": "\n" + CLEAN_CSV.replace("\n", "\n\n") + ",,,,,,\n",
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "row numbers": FRAME.to_csv(),
    "row numbers twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "R": format_like_r(FRAME),
    "R with tabs and no quotes": format_like_r(FRAME, "\t", quote=False),
    "R with decimal commas": format_like_r(FRAME, ";", decimal=","),
    "R with named rows": format_like_r(FRAME).replace('\n"', '\n"row '),
    "spaces": FRAME.to_csv(sep=" ", index=False),
    "spaces around quotes": FRAME.to_csv(sep="\1", index=False, quoting=csv.QUOTE_ALL).replace("\1", " , "),
    "single quotes": FRAME.to_csv(index=False, quotechar="'"),
    "comments": "# Members\n# as of 2024\n" + CLEAN_CSV,
    "delimiters after data rows only": CLEAN_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "backslashes for quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_NONE, escapechar="\\"),
    "double colons": FRAME.to_csv(sep="\1", index=False).replace("\1", "::"),
    "psql": format_with_rule(" | ", "-+-") + "(60 rows)\n\n",
    "sqlcmd": format_with_rule(";", ";") + "\n(60 rows affected)\n\nCompletion time: 2024-05-01T10:00:00\n",
    "Markdown": re.sub("(?m)^.+", r"|\g<0>|", format_with_rule("|", ":|")),
    "a box": re.sub(
        "(?m)^[^-].*",
        r"|\g<0>|",
        re.sub(r"(?s)(.*?\n)-.*?\n(.*)", r"-\n\1-\n\2-\n", format_with_rule("|", "")),
    ).replace("-\n", "+---+---+\n"),
    "an underlined title": "Members\n-------\n" + CLEAN_CSV,
    "a comment below": CLEAN_CSV + "# the end\n",
    "sqlcmd after USE": "Changed database context.\n" + format_with_rule(";", ";"),
    "psql with timing": format_with_rule(" | ", "-+-") + "(60 rows)\n\nTime: 0.412 ms\n",
    "two dots for missing": FRAME.to_csv(index=False, na_rep=".."),
    "a note": CLEAN_CSV + "\nSource: the survey\n\n",
    "padded notes": CLEAN_CSV + ',,,,,,\nSource: the survey,,,,,,\n"Made in May, 2024",,,,,,\n',
    "trailing delimiters": CLEAN_CSV.replace("\n", ",\n"),
    "padded with semicolons": CLEAN_CSV.replace("\n", ";;\n"),
    "padded with a tab": CLEAN_CSV.replace("\n", "\t\n"),
    "units": CLEAN_CSV.replace("\n", "\n,m,USD,,,,\n", 1),
    "missing spelled out": FRAME.to_csv(index=False, na_rep="#N/A"),
    "spreadsheet formats": FRAME.assign(income=FRAME["income"].map("${:,}".format))
    .to_csv(index=False, date_format="%m/%d/%Y")
    .replace("True", "TRUE"),
    "dots as thousands separators": FRAME.assign(
        income=FRAME["income"].map("{:_}".format).str.replace("_", ".")
    ).to_csv(**GERMAN_OPTIONS),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variant_gives_same_digest(tmp_path, expected_index, name):
    assert build_table_index(write_file(tmp_path, CSV_VARIANTS[name])).digest == expected_index.digest


@pytest.mark.parametrize("options", [{"index": False}, GERMAN_OPTIONS])
def test_csv_without_header_gives_same_digest(tmp_path, expected_index, options):
    path = write_file(tmp_path, FRAME.to_csv(header=False, **options))
    assert build_table_index(path, labels="-1", ids="0").digest == expected_index.digest


def test_numeric_csv_gives_same_digest_as_array(tmp_path):
    numbers = RNG.normal(size=(50, 4)).round(3)
    for options in (
        {"header": False},
        {"header": list("abcd")},
        {"header": True},
        {"header": True, "index": True},
        {"header": [*range(2019, 2023)]},
        {"header": False, "sep": " "},
        {"header": list("abcd"), "sep": " "},
        {"header": False, "sep": ";", "decimal": ","},
        {"header": list("abcd"), "sep": ";", "decimal": ","},
        {"header": False, "sep": "\t", "decimal": ","},
    ):
        path = write_file(tmp_path, pd.DataFrame(numbers).to_csv(**{"index": False} | options))
        assert typicality.build(path).digest == typicality.build(numbers).digest


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fmt": "%10.3f"},
        {"fmt": "%8.3f", "delimiter": "\t"},
        {"header": "a b c"},
        {"footer": "end of run"},
        {"fmt": "%8.3f", "delimiter": ",", "header": "Jan  4"},
    ],
)
def test_savetxt_output_gives_same_digest_as_array(tmp_path, options):
    numbers = RNG.normal(size=(50, 3)).round(3)
    np.savetxt(tmp_path / "rows.txt", numbers, **options)
    assert typicality.build(tmp_path / "rows.txt").digest == typicality.build(numbers).digest


def test_requested_column_name_identifies_header(tmp_path):
    np.savetxt(tmp_path / "rows.csv", [[0, 1.5], [1, 2.5], [0, 4.5]], delimiter=",", header="kind,x")
    assert build_table_index(tmp_path / "rows.csv", ids=None).labels.tolist() == [0, 1, 0]
    path = write_file(tmp_path, "Ort,Spam\nBern,Spam\nUlm,Ham\nGraz,Ham\n")
    index = build_table_index(path, labels="spam", ids=None, categories="0")
    assert index.labels.tolist() == ["Spam", "Ham", "Ham"]


def test_single_column_with_decimal_commas_is_not_split(tmp_path):
    column = pd.DataFrame({"depth": [3.05, 19, *RNG.uniform(0, 30, 40).round(2)]})
    plain = column.to_csv(**GERMAN_OPTIONS)
    for content in (
        plain,
        "Depths, 2024\n\n" + plain,
        plain.removeprefix("depth\n").replace("19,0\n", "19\n"),
        column.to_csv(decimal=",", index=False),
        format_like_r(column, ";", decimal=","),
        format_like_r(column, ",", quote=False),
    ):
        assert typicality.build(write_file(tmp_path, content)).digest == typicality.build(column).digest
    for pairs in (
        "3,5\n19,20\n7,41\n",
        "3,0\n19,1\n7,1\n",
        "".join(f"{n % 7},{n}\n" for n in range(100, 200)),
    ):
        assert typicality.build(write_file(tmp_path, pairs), embedding="none").info["features"] == 2
    assert typicality.build(write_file(tmp_path, "3,5\n19,2\n7,41\n", "a.tsv")).info["features"] == 1


@pytest.mark.parametrize("suffix", ["data", "dat", "tab", "psv", "DATA.gz"])
def test_alternative_suffix_is_read_as_delimited_text(service, tmp_path, expected_index, suffix):
    content = gzip.compress(CLEAN_CSV.encode()) if "gz" in suffix else CLEAN_CSV
    path = write_file(tmp_path, content, f"table.{suffix}")
    assert build_table_index(path).id == expected_index.id
    with service.client() as client:
        assert client.build(path, labels="kind", ids="key", embedding="none").digest == expected_index.digest


def test_parquet_json_and_dataframes_give_same_id(tmp_path, expected_index):
    FRAME.set_index(RNG.permutation(ROW_COUNT)).to_parquet(tmp_path / "one.parquet")
    FRAME.assign(part=np.arange(ROW_COUNT) // 20).to_parquet(tmp_path / "parts", partition_cols=["part"])
    lines = FRAME.to_json(orient="records", lines=True, date_format="iso")
    sources = [
        tmp_path / "one.parquet",
        write_file(tmp_path, lines, "a.jsonl"),
        write_file(tmp_path, gzip.compress(CLEAN_CSV.encode()), "a.CSV.gz"),
        pl.from_pandas(FRAME),
        pa.Table.from_pandas(FRAME),
        FRAME.set_index("key"),
        FRAME.astype({"town": "category"}),
        datasets.Dataset.from_pandas(FRAME[::-1], preserve_index=False).select(range(ROW_COUNT)[::-1]),
    ]
    assert [build_table_index(source).id for source in sources] == [expected_index.id] * len(sources)
    assert build_table_index(tmp_path / "parts", exclude="part").id == expected_index.id


def test_service_reads_tables_like_local_build(service, tmp_path, expected_index):
    FRAME.assign(part=np.arange(ROW_COUNT) // 20).to_parquet(tmp_path / "parts", partition_cols=["part"])
    with service.client() as client:
        options = {"labels": "kind", "ids": "key", "embedding": "none", "columns": list(FRAME)}
        for source in (
            FRAME,
            tmp_path / "parts",
            write_file(tmp_path, CSV_VARIANTS["UTF-16"], "odd [1]*.tsv"),
        ):
            assert client.build(source, **options).digest == expected_index.digest


def test_unbalanced_quote_in_tsv_drops_no_rows(tmp_path):
    notes = {3: '"great film', 9: 'a reel of 5"'}
    lines = [f"{row}\t{notes.get(row, 'plain')}" for row in range(30)]
    assert len(typicality.build(write_file(tmp_path, "\n".join(["n\tnote", *lines]), "a.tsv"))) == 30
