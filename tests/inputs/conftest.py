import pytest

from inputs.fixtures import FRAME, build_table_index
from typicality import ReadOptions
from typicality_service.inputs.readers.delimited import read_delimited
from typicality_service.limits import Limits


@pytest.fixture(scope="module")
def expected_index():
    return build_table_index(FRAME)


@pytest.fixture
def read_rows(tmp_path):
    """Return a function that reads text with `read_delimited`, as the column names followed by the rows."""

    def read_text(text, format="csv", key_columns=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode())
        result = read_delimited(
            path, format, ReadOptions(**options), Limits(), tmp_path, key_columns=key_columns
        )
        columns = [column.to_pylist() for column in result.table.columns]
        return [result.table.column_names, *map(list, zip(*columns, strict=True))]

    return read_text
