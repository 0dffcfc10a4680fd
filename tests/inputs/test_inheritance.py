"""`place` and `extend` read new rows with the settings and column types of the base index."""

import numpy as np
import pandas as pd
import pytest

import typicality

DATES = [f"{1 + row % 28:02}/{1 + row // 28:02}/2024,{row % 7}" for row in range(84)]
THOUSANDS = [f"{1000 + row * 37:_}".replace("_", ".") for row in range(40)]
# Each case is (header, data lines, slice of the lines to add as new rows, build options).
TABLES = {
    "date_format": ("when,x", DATES, slice(28, 33), {"date_format": "%d/%m/%Y"}),
    "inferred date format": ("when,x", DATES, slice(28, 33), {}),
    "year first": (
        "when,x",
        [f"{10 + row}/03/{14 + row % 9},{row}" for row in range(15)],
        slice(3, 6),
        {"date_format": "%y/%m/%d"},
    ),
    "decimal": ("price;x", [f"{price};1" for price in THOUSANDS], slice(5, 9), {"decimal": ","}),
    "inferred decimal comma": (
        "price\tx",
        [f"{price}\t1" for price in [*THOUSANDS, *(f"2.0{row},5" for row in range(10, 60))]],
        slice(5, 9),
        {},
    ),
    "inferred decimal point": ("price;x", [f"{price};1" for price in [*THOUSANDS, "2.5"]], slice(5, 9), {}),
    "text labels": (
        "x,y",
        [f"{row / 7},{['1', '2', '3+'][row % 3]}" for row in range(30)],
        slice(0, 2),
        {"labels": "y"},
    ),
    "text ids": ("x,id", [f"{row / 7},{row:03}" for row in range(80, 120)], slice(30, 35), {"ids": "id"}),
    "missing numbers": ("x,z", ["NA,1", *(f"{row},{row % 5}" for row in range(30))], slice(0, 1), {}),
    "encoding": ("größe,x", [f"{row},{row % 5}" for row in range(30)], slice(4, 8), {"encoding": "cp1252"}),
}


def write_lines(path, lines, encoding="utf-8"):
    path.write_text("".join(f"{line}\n" for line in lines), encoding)
    return path


@pytest.mark.parametrize("name", TABLES)
def test_rows_of_base_file_are_read_identically(tmp_path, name):
    header, lines, new_rows, options = TABLES[name]
    encoding = options.get("encoding", "utf-8")
    base_path = write_lines(tmp_path / "base.csv", [header, *lines], encoding)
    new_path = write_lines(tmp_path / "new.csv", [header, *lines[new_rows]], encoding)
    base = typicality.build(base_path, embedding="none", **options)
    extended = typicality.extend(base, new_path)
    assert (len(extended), extended.info["distinct"]) == (
        len(base) + len(lines[new_rows]),
        base.info["distinct"],
    )
    for old, new in [(base.labels, extended.labels), (base.ids, extended.ids)]:
        assert old is None or new[len(base) :].tolist() == old[new_rows].tolist()
    placement = typicality.place(extended, new_path)
    assert placement.neighbours[:, 0].tolist() == list(range(len(base)))[new_rows]


def test_notation_of_new_file_overrides_inherited_notation(tmp_path):
    lines = ["when;x;z", "25/01/2024;1,125;5", "03/02/2024;7,5;1,5", "02/03/2024;1125;2,5"]
    base = typicality.build(write_lines(tmp_path / "base.csv", lines), embedding="none")
    for line, row in [("01/25/2024,1.125,5", 0), ("03/02/24,7.5,1.5", 1), ("2024-03-02,1125,2.5", 2)]:
        placement = typicality.place(base, write_lines(tmp_path / "new.csv", ["when,x,z", line]))
        assert (placement.neighbours[0, 0], placement.nearest[0]) == (row, 0)


def test_inherited_layout_drops_no_rows(tmp_path):
    def write_table(name, count, before=(), after=()):
        rows = [f"{row},{row * row}" for row in range(1, count + 1)]
        return write_lines(tmp_path / name, [*before, "x,z", *rows, *after])

    base_with_title = typicality.build(write_table("a.csv", 20, before=["1,2"]), skip=1, embedding="none")
    for before in ([], ["3,4"]):
        assert len(typicality.extend(base_with_title, write_table("new.csv", 5, before))) == 25
    base_with_footer = typicality.build(
        write_table("b.csv", 20, after=["Total,2870"]), footer=1, embedding="none"
    )
    assert len(typicality.extend(base_with_footer, write_table("new.csv", 5, after=["Total,55"]))) == 25
    with pytest.raises(typicality.InputError, match=r"built with footer=1.*pass footer="):
        typicality.extend(base_with_footer, write_table("new.csv", 5))
    assert len(typicality.extend(base_with_footer, write_table("new.csv", 5), footer=0)) == 25


def test_numbers_and_times_are_not_interchangeable():
    serials = pd.DataFrame({"when": np.arange(45000, 45010)})
    dates = pd.DataFrame({"when": pd.date_range("2023-03-15", periods=10)})
    for base, new, kind in [(dates, serials, "time"), (serials, dates, "number")]:
        with pytest.raises(typicality.InputError, match=f"'when'.*read it as a {kind}"):
            typicality.place(typicality.build(base, embedding="none"), new)


def test_extend_raises_for_numeric_labels_on_text_labels():
    frame = pd.DataFrame({"x": np.arange(10.0), "y": ["cat", "dog"] * 5})
    with pytest.raises(typicality.InputError, match="cannot concatenate strings and numbers"):
        typicality.extend(typicality.build(frame, "y", embedding="none"), frame.assign(y=1))


def test_extension_by_array_keeps_column_names():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["a", "b"])
    extended = typicality.extend(typicality.build(frame[:15], embedding="none"), frame[15:].to_numpy())
    assert typicality.place(extended, frame[["b", "a"]]).neighbours[:, 0].tolist() == list(range(20))


def test_npz_file_is_read_by_array_names_of_base(tmp_path):
    data, other = np.random.default_rng(0).normal(size=(2, 20, 3))
    np.savez(path := tmp_path / "a.npz", x=data, other=other, y=np.arange(20) % 2)
    extended = typicality.extend(typicality.build(path, "y", columns="x", embedding="none"), path)
    assert (extended.info["distinct"], extended.labels.tolist()) == (20, [0, 1] * 20)


def test_numeric_ids_stay_text_when_base_has_long_text_ids():
    ids = ["k" * 1000, *map(str, range(19))]
    base = typicality.build(pd.DataFrame({"x": np.arange(20.0), "id": ids}), ids="id", embedding="none")
    extended = typicality.extend(base, pd.DataFrame({"x": [0.5], "id": ["77"]}))
    assert extended.ids.tolist() == [*ids, "77"]


@pytest.mark.parametrize("missing", ["", "NA"])
def test_vector_column_that_is_missing_in_all_new_rows_is_filled(tmp_path, missing):
    lines = ["x,vector", f"3,{missing}", *(f"{row},[{row} {row % 3}]" for row in range(20))]
    base = typicality.build(write_lines(tmp_path / "base.csv", lines), embedding="none")
    placement = typicality.place(base, write_lines(tmp_path / "new.csv", lines[:2]))
    assert placement.neighbours[0, 0] == 0
    assert placement.nearest[0] < 1e-5
