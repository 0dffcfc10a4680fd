"""Parse all data rows of a delimited file with DuckDB."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from typicality_service.inputs.cells import trim_whitespace
from typicality_service.inputs.readers.database import MAX_LINE_BYTES
from typicality_service.inputs.readers.delimited.dialect import UNIT_SEPARATOR, Dialect, ParsedHead
from typicality_service.inputs.readers.delimited.scratch_file import rewrite_lines


@dataclass(frozen=True)
class TableParser:
    """Parses `column_count` string columns from `path`, after its first `skip_lines` lines."""

    connection: duckdb.DuckDBPyConnection
    path: Path
    column_count: int
    skip_lines: int

    def parse_table(self, parsed_head: ParsedHead, head: str, format: str) -> pa.Table:
        """Parse the file with the first dialect of `parsed_head` that is valid for all rows."""
        delimiter = parsed_head.dialect.delimiter
        # TSV files and text lists are often written without quoting. Under a quoting dialect, one literal
        # quote is then a parse error, and two of them merge the rows in between.
        opening_quote_count = len(re.findall('(?m)(^|\t)"', head))
        may_be_unquoted = (
            delimiter in ("\t", UNIT_SEPARATOR) and opening_quote_count < len(parsed_head.rows) / 2
        )
        unquoted = parsed_head.dialect._replace(quote="", escape="")
        dialects = list(dict.fromkeys(parsed_head.dialects))
        if may_be_unquoted and unquoted not in dialects:
            dialects.append(unquoted)
        if unquoted in dialects and delimiter != " ":
            dialects.append(unquoted._replace(escape="\\"))
        table = self._parse_with_first_valid(dialects)

        expects_single_line_rows = may_be_unquoted and (delimiter == "\t" or "txt" in format)
        if expects_single_line_rows and _has_multiline_cell(table):
            with suppress(duckdb.InvalidInputException):
                table = self._parse_with(unquoted)
        return table

    def _parse_with_first_valid(self, dialects: list[Dialect]) -> pa.Table:
        """Try `dialects` in order. If all fail, raise the error of the first."""
        try:
            return self._parse_with(dialects[0])
        except duckdb.InvalidInputException:
            for dialect in dialects[1:]:
                with suppress(duckdb.InvalidInputException):
                    return self._parse_with(dialect)
            raise

    def _parse_with(self, dialect: Dialect) -> pa.Table:
        """Return the trimmed cells, without rows in which every cell is empty."""
        path = self.path
        if dialect.is_aligned or dialect.placeholders:
            # Dialects that differ only in quoting share one normalized copy.
            suffix = ".aligned" if dialect.is_aligned else ".masked"
            path = rewrite_lines(path, suffix, dialect.normalize_text)
        csv_options = {
            "delim": dialect.delimiter,
            "quote": dialect.quote,
            "escape": dialect.escape if dialect.quote else "",
            "skip": self.skip_lines,
            "header": False,
            "auto_detect": False,
            "hive_partitioning": False,
            "comment": "",
            "max_line_size": MAX_LINE_BYTES,
            "columns": {f"column{index}": "VARCHAR" for index in range(self.column_count)},
        }
        parameters = ", ".join(f"{name}=?" for name in csv_options)
        relation = self.connection.sql(
            f"from read_csv(?, {parameters})", params=[str(path), *csv_options.values()]
        )
        table = relation.to_arrow_table()
        columns = table.columns
        for placeholder, character in dialect.placeholders.items():
            columns = [pc.replace_substring(column, placeholder, character) for column in columns]
        columns = [trim_whitespace(column) for column in columns]
        has_value = reduce(pc.or_, map(pc.is_valid, columns))
        return pa.table(columns, table.column_names).filter(has_value)


def _has_multiline_cell(table: pa.Table) -> bool:
    return any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns)
