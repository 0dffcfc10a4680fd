"""An ambiguous or malformed table raises InputError, which names the cause or the option to pass."""

import pytest

import typicality
from inputs.fixtures import CLEAN_CSV, FRAME, ROW_COUNT, build_table_index, write_file


@pytest.mark.parametrize(
    "footer",
    [
        "all,,{},,,,\n",
        ",1.5,4,Average,,,all\n",
        "From the survey,,,,,,\n",
        "\nFrom the survey\n\n",
        "Remarks,,,,,,\nHeights are rounded,,,,,,\n",
        ",,,,,,\nDune: Part Three,,,,,,\nUp,,,,,,\n",
    ],
)
def test_footer_raises_unless_footer_is_passed(tmp_path, expected_index, footer):
    path = write_file(tmp_path, CLEAN_CSV + footer.format(FRAME["income"].sum()))
    line_count = len(footer.strip(",\n").splitlines())
    with pytest.raises(typicality.InputError, match=f"footer=({line_count}| or)"):
        build_table_index(path)
    assert build_table_index(path, footer=line_count).digest == expected_index.digest


def test_last_row_that_resembles_a_total_can_be_data(tmp_path):
    assert len(typicality.build(write_file(tmp_path, "a\n1\n2\n4\n7\n"), footer=0)) == 4
    content = "day,x\n" + "2020-01-01,1\n2020-01-02,2\n" * 2 + "2020-01-03,\n"
    assert len(typicality.build(write_file(tmp_path, content))) == 5
    assert len(typicality.build(write_file(tmp_path, "sign\n1\n1\n-1\n1\n"))) == 4


@pytest.mark.parametrize("cell", ["film{} was fine", "1{}.5", "level{}"])
def test_ambiguous_title_above_single_column_requires_skip(tmp_path, cell):
    def build_with_preamble(preamble, **options):
        rows = "".join(cell.format(row % 5) + "\n" for row in range(20))
        return typicality.build(
            write_file(tmp_path, preamble + rows), categories="0", embedding="none", **options
        )

    for preamble in ("Reviews\n\nfazit\n", "# reviews\nfazit\n", "All reviews\ntext\n"):
        assert len(build_with_preamble(preamble)) == 20
    with pytest.raises(typicality.InputError, match="skip=1 if"):
        build_with_preamble("All reviews\nfazit\n")
    assert len(build_with_preamble("All reviews\nfazit\n", skip=1)) == 20


def test_title_above_category_columns_requires_skip(tmp_path):
    table = FRAME[["town", "member"]].to_csv(index=False, header=["Ort", "Mitglied"])
    path = write_file(tmp_path, "All members, 2024\n" + table)
    with pytest.raises(typicality.InputError, match="skip=1 if"):
        typicality.build(path)
    assert typicality.build(path, skip=1).digest == typicality.build(write_file(tmp_path, table)).digest


def test_fixed_width_table_is_not_read_as_one_text_per_line(tmp_path):
    path = write_file(tmp_path, FRAME.to_string(index=False), "table.txt")
    with pytest.raises(typicality.InputError, match="fixed-width columns"):
        typicality.build(path)
    index = typicality.build(path, delimiter="\t", header=True, encoder="tfidf", embedding="none")
    assert len(index) == ROW_COUNT


@pytest.mark.parametrize(
    ("content", "cause", "options", "expected_fill"),
    [
        ("a;b\n1,234;x\n987;y\n5,678;x\n", "decimal=", {"decimal": ","}, 5.678),
        ("a;b\n1.234;x\n987;y\n5.678;x\n", "decimal=", {"decimal": ","}, 1234),
        ("a,b\n1,é\n2,y\n3,y\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, 2),
        (
            "a,b\n01/02/1970,1\n01/03/1970,2\n01/04/1970,3\n",
            "date_format=",
            {"date_format": "%m/%d/%Y"},
            2 * 86400,
        ),
        ("a,b\n1,1\n2,2\n3,3 kg\n", "row 2 has '3 kg'", {"categories": ["b"]}, 2),
        ("3,05\n19,20\n7,41\n", "decimal=", {"decimal": ","}, 7.41),
        ('a,b\n1,x\n"2,5",y\n3,x\n', "decimals or lists", {"decimal": ","}, 2.5),
        ("3,05\n19,20\n7,41\n", "decimal=", {"decimal": "."}, 7),
        ("3,5\n19,2\n7,41\n", "decimal=", {"decimal": ","}, 7.41),
        ('a,b\n"1,2",x\n"2,5",y\n3,x\n', "decimals or lists", {"decimal": ","}, 2.5),
        ("1|[2, 7, 8, 4]\n3|[4, 2, 5, 5]\n8|[2, 7, 8, 1]\n", "delimiter=", {"delimiter": "|"}, 3),
        ("0\n1.5\n2.5\n3.5\n", "header=", {"header": True}, 2.5),
        ("bob,,\nann,1,2\ncy,2,1\ndi,5,4\n", "skip=", {"skip": 0, "columns": ["1"]}, 2),
        ("0,1,2\n4.5,1,1\n5.5,2,7\n6.5,3,3\n", "header=", {"header": True}, 5.5),
    ],
)
def test_ambiguous_table_names_the_option_that_resolves_it(tmp_path, content, cause, options, expected_fill):
    with pytest.raises(typicality.InputError, match=cause):
        typicality.build(write_file(tmp_path, content))
    index = typicality.build(tmp_path / "table.csv", **options)
    assert index.info["input"]["fields"][0]["fill"] == expected_fill


@pytest.mark.parametrize(
    ("content", "name", "options", "cause"),
    [
        ("", "a.csv", {}, "empty"),
        ("\r", "a.csv", {}, "empty"),
        ("\r", "a.csv", {"footer": 1}, "empty"),
        ("a,b\n", "a.csv", {}, "no rows"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "a.csv", {}, "Line: 3"),
        ("0,1\n1.5,2.5\n3.5,1.5\n", "a.csv", {}, "header="),
        ("a,b\n1,159lbs\n2,180lbs\n", "a.csv", {}, "'b' has numbers with letters"),
        ("a,b\n1,R$1.50\n2,R$2.50\n", "a.csv", {}, "'b' has numbers with letters"),
        ("a,b\n1,[1. ... 2.]\n2,[3. ... 4.]\n", "a.csv", {}, "NumPy truncates"),
        ('{"a": {"0": 1, "1": 2}}', "a.json", {}, "orient"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "a.csv", {}, "cells"),
        ("a,b\n1,2\n3,inf\n", "a.csv", {}, "'b' is infinite in row 1"),
        ("a,b\n1,2\n3,\n", "a.csv", {"ids": "b"}, "missing.* row 1"),
        ("a,b\n1,2\n3,4\n", "a.csv", {"labels": "c"}, "no column 'c'.*'a', 'b'"),
        ("a,b\n1,2\n3,4\n", "a.csv", {"labels": "a", "columns": ["a"]}, "no column left"),
        ("a,a\n1,2\n3,4\n", "a.csv", {"labels": "a"}, "several columns"),
        ("a,b\n1,2\n3,4\n", "a.csv", {"encoder": "tfidf"}, "no column of the data uses"),
        ('{"a": [1]}\n{"a": [1, 2]}\n', "a.jsonl", {}, "differ in length"),
        ('{"a": 1}\n{"a": \n{"a": 3}\n', "a.jsonl", {}, "JSON"),
        ("\u256d\u2500\u2500\u256e\n\u2502 a \u2502\n\u2502 1 \u2502\n", "a.txt", {}, "box"),
        ("+1 1:0.5 4:2\n-1 2:1 3:0.7\n", "a.txt", {}, "load_svmlight_file"),
        ("a,b\n1,0 days 01:00:00\n2,0 days 25:61:00\n", "a.csv", {}, "match no single format"),
        ("PAR1", "a.parquet", {}, "Parquet"),
        ("x", "a.xlsx", {}, "format"),
    ],
)
def test_malformed_table_error_names_the_cause(tmp_path, content, name, options, cause):
    with pytest.raises(typicality.InputError, match=cause):
        typicality.build(write_file(tmp_path, content, name), **options)
