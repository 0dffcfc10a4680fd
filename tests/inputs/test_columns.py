"""Type inference and encoding of each column kind, in a build and for new rows."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import references
import typicality
from inputs.fixtures import CLEAN_CSV, FRAME, build_table_index, write_file

RNG = np.random.default_rng(0)


def test_features_match_scikit_learn_preprocessing(expected_index):
    numbers = FRAME[["height", "income", "joined"]].assign(joined=FRAME["joined"].astype("int64"))
    numbers = StandardScaler().fit_transform(numbers.fillna(numbers.median()))
    one_hot = OneHotEncoder(sparse_output=False).fit_transform(FRAME[["town", "member"]])
    reference_neighbours, _ = references.find_nearest_neighbours(np.hstack([numbers, one_hot]), 15)
    assert references.compute_overlap(expected_index.neighbours, reference_neighbours) == 1
    assert expected_index.ids.tolist() == FRAME["key"].tolist()
    assert expected_index.labels.tolist() == FRAME["kind"].tolist()
    specs = {spec["name"]: spec for spec in expected_index.info["input"]["fields"]}
    assert (specs["height"]["kind"], specs["height"]["missing"]) == ("number", 2)
    assert list(specs) == ["height", "income", "town", "joined", "member"]


def test_build_warns_when_labels_differ_only_in_case(tmp_path):
    with pytest.warns(UserWarning, match="'Cat' and 'cat' differ only in case"):
        build_table_index(write_file(tmp_path, CLEAN_CSV.replace("cat", "Cat", 1)))


def test_list_column_is_encoded_as_vector():
    vectors = (RNG.normal(size=(50, 6)) * [9, 1, 1, 1, 1, 1]).astype(np.float32)
    index = typicality.build(pa.table({"vector": list(vectors)}), embedding="none")
    assert np.array_equal(index.neighbours, references.find_nearest_neighbours(vectors, 15)[0])
    index_with_null = typicality.build(
        pa.table({"vector": [None, *vectors], "x": range(51)}), embedding="none"
    )
    assert index_with_null.info["input"]["fields"][0]["missing"] == 1


def test_printed_vectors_in_csv_are_parsed(tmp_path):
    vectors = RNG.normal(size=(30, 20)).round(3)
    joined = ([separator.join(map(str, row)) for row in vectors] for separator in " ,")
    printed = (vectors.tolist(), list(vectors), [*map(list, vectors)], [*map(tuple, vectors.tolist())])
    for cells in (*printed, *joined, ["{" + ",".join(map(str, row)) + "}" for row in vectors]):
        index = typicality.build(
            write_file(tmp_path, pd.DataFrame({"vector": cells}).to_csv()), embedding="none"
        )
        assert np.array_equal(index.neighbours, references.find_nearest_neighbours(vectors, 15)[0])


def test_commas_in_list_of_three_digit_numbers_are_not_thousands_separators():
    cells = [",".join(map(str, range(start, start + 8))) for start in (400, 410, 430)]
    (spec,) = typicality.build(pd.DataFrame({"nm": cells})).info["input"]["fields"]
    assert spec["fill"] == pytest.approx(np.arange(8) + 1240 / 3)


@pytest.mark.parametrize(
    "cells",
    [
        ["00:01:00", "00:02:00", "00:04:00"],
        ["9:10", "9:20", "9:40"],
        ["1990-01", "1990-02", "1990-04"],
        ["1603-12-31", "4000-01-01", "9999-01-01"],
        ["11:50 AM", "12:00 PM", "12:20 PM"],
        [f"2015010{day}T000000" for day in (3, 4, 6)],
        *([f"Mon Jan 05 0{hour}:24:56 {zone} 2015" for hour in (3, 4, 6)] for zone in ("PDT", "+0000")),
        ["01/2015", "02/2015", "04/2015"],
        ["Jan-99", "Feb-99", "Apr-99"],
        ["Aug 2015", "Sept 2015", "Nov 2015"],
        ["Jan 1 2000", "Jan 2 2000", "Jan 4 2000"],
        ["10:00:00.9", "10:00:01", "10:00:01.25"],
        [f'"2015-01-13 10:00:00,{part}"' for part in (100, 200, 400)],
        ["Jan-2015", "Feb-2015", "Apr-2015"],
        ["June 2015", "July 2015", "September 2015"],
        [f"01/13/2015 10:00:{second}" for second in ("00.9", "01", "01.25")],
        ['"Sunday, January 1, 2023"', '"Monday, January 2, 2023"', '"Wednesday, January 4, 2023"'],
        [f'"Thu, 05 Jan 2023 0{hour}:00:00 GMT"' for hour in (3, 4, 6)],
        [f'"Thu, 05 Jan 2023 09:00:00 +0{hour}00"' for hour in (6, 5, 3)],
        ["31JAN2023", "01FEB2023", "03FEB2023"],
        [f"2023\u5e741\u6708{day}\u65e5" for day in (9, 10, 12)],
        ["-1 days +23:59:59.900000", "0 days 00:00:00", "0 days 00:00:00.250000"],
        ["31.01.15", "01.02.15", "03.02.15"],
        ["01-13-15", "01-14-15", "01-16-15"],
        *(
            [f"2015-01-1{day} 00:48:08{end}" for day in (3, 4, 6)]
            for end in (" UTC", " -0800", ".000 +0200", ".123456789")
        ),
        [f"2015/01/1{day} 3:48:08 PM GMT+1" for day in (3, 4, 6)],
    ],
)
def test_dates_times_and_durations_are_encoded_as_numbers(tmp_path, cells):
    index = typicality.build(write_file(tmp_path, "\n".join(["when", *cells])))
    assert index.neighbours.tolist() == [[1, 2], [0, 2], [1, 0]]


@pytest.mark.parametrize(
    ("cells", "kind", "fill"),
    [
        (["2", "3", "5more"] * 3, "category", None),
        ([f"{code}xx" for code in range(600, 640)] * 3, "category", None),
        (
            [*map(str, range(100, 110)), *(f"{kind} 17" for kind in ("PC", "A/5", "C.A.", "W", "PP", "SC"))]
            * 3,
            "category",
            None,
        ),
        (["$85", '"$1,200"', '"$3,000"'], "number", 1200),
    ],
)
def test_codes_are_categories_and_prices_are_numbers(tmp_path, cells, kind, fill):
    path = write_file(tmp_path, "\n".join(["a,n", *(f"{cell},1" for cell in cells)]))
    (spec,) = typicality.build(path, exclude="n", embedding="none").info["input"]["fields"]
    assert (spec["kind"], spec.get("fill")) == (kind, fill)


def test_date_format_accepts_fractional_seconds(tmp_path):
    path = write_file(tmp_path, "when\n" + "".join(f"02/01/1970 00:00:0{n}.25\n" for n in range(3)))
    (spec,) = typicality.build(path, date_format="%d/%m/%Y %H:%M:%S.%f").info["input"]["fields"]
    assert spec["fill"] == 86401.25


def test_rare_repeated_strings_are_categories():
    faults = [f"fault {row % 20}" for row in range(40)] + ["No fault"] * 360
    index = typicality.build(pd.DataFrame({"x": range(400), "fault": faults}), embedding="none")
    assert index.info["input"]["fields"][-1]["kind"] == "category"


def test_build_warns_when_no_category_value_repeats():
    with pytest.warns(UserWarning, match="'serial' is not used"):
        typicality.build(pd.DataFrame({"x": range(70), "serial": [f"no{row}" for row in range(70)]}))


@pytest.mark.parametrize(
    ("period", "placeholder", "remark"),
    [
        (3, None, "row {} is fine"),
        (20, None, "row {} is fine"),
        (4, "-", "row {} is fine"),
        (1, None, "\u5473\u9053\u5f88\u597d{}"),
    ],
)
def test_mostly_missing_or_unspaced_sentences_are_text(period, placeholder, remark):
    remarks = [placeholder if row % period else remark.format(row) for row in range(20 * period)]
    index = typicality.build(pd.DataFrame({"x": range(20 * period), "remarks": remarks}), encoder="tfidf")
    assert index.info["input"]["fields"][-1]["kind"] == "text"


def test_tag_list_is_not_parsed_as_decimal_comma(tmp_path):
    path = write_file(tmp_path, 'x,tags\n0.5,"1,2"\n0.7,3\n0.1,"1,10"\n0.9,2\n')
    assert typicality.build(path, "tags").labels.tolist() == ["1,2", "3", "1,10", "2"]
    with pytest.raises(typicality.InputError, match="categories="):
        typicality.build(path)


def test_decimal_comma_ratings_are_not_parsed_as_tag_lists(tmp_path):
    path = write_file(tmp_path, "film\tstars\n" + "a\t1,5\nb\t5,0\nc\t2,5\n", "a.tsv")
    assert typicality.build(path).info["input"]["fields"][1]["fill"] == 2.5


def test_strings_in_mixed_type_json_columns_are_unquoted():
    records = [{"key": "k", "x": 1, "kind": 1}, {"key": 7, "x": "2.5", "kind": "1"}]
    index = build_table_index([*records, {"key": "m", "x": "N/A", "kind": "a"}])
    assert (index.ids.tolist(), index.labels.tolist()) == (["k", "7", "m"], ["1", "1", "a"])
    assert index.info["input"]["fields"][0]["fill"] == 1.75


def test_equal_data_with_different_column_names_keeps_its_own_schema(tmp_path):
    numbers = RNG.normal(size=(40, 2)) * [1, 100]
    frames = [pd.DataFrame(numbers, columns=[*names]) for names in ("ab", "ba", "xy")]
    for store, sources in {"array first": [numbers, *frames], "array last": [*frames, numbers]}.items():
        for data in sources:
            index = typicality.build(data, store=tmp_path / store, embedding="none")
            placement = typicality.place(index, data[:3], store=tmp_path / store)
            assert placement.neighbours[:, 0].tolist() == [0, 1, 2]


def test_base_column_names_identify_header_of_new_rows(tmp_path):
    index = typicality.build(FRAME[["town", "height"]], embedding="none")
    path = write_file(tmp_path, "New members, May\n" + FRAME[["town", "height"]][:1].to_csv(index=False))
    assert typicality.place(index, path).nearest.tolist() == [0]


@pytest.mark.parametrize(
    "lines", [["a dull film\n", "a fine film\n", "a fine book\n"], ["1,7\n", "4,47\n", "9,97\n"]]
)
def test_new_rows_inherit_header_false(tmp_path, lines):
    path = write_file(tmp_path, "".join(lines))
    index = typicality.build(path, header=False, decimal=".", categories="0", embedding="none")
    assert typicality.place(index, write_file(tmp_path, lines[1])).neighbours[:, 0].tolist() == [1]


def test_lazy_frame_interval_column_and_positional_label_are_read():
    frame = pd.DataFrame({"kind": [0, 1] * 5, "x": np.arange(10.0)})
    assert typicality.build(pl.from_pandas(frame).lazy(), labels=0).id == typicality.build(frame, "kind").id
    assert typicality.build(frame.assign(x=pd.cut(frame["x"], 3)), "kind").info["features"] == 3
