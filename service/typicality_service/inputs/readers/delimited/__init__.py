"""Reader for CSV, TSV and plain-text tables. All layout detection is private to this package.

`reader.read_delimited` runs these steps on a scratch copy of the file:

1. `footers` removes trailing lines that are not data.
2. `dialect_detection` selects the delimiter and quoting from the first lines, called the head.
3. `layout` finds the titles, the header and the first data row in the head.
4. `table_parsing` parses all data rows with DuckDB.

Ambiguous input raises an `InputError` that names the `ReadOptions` field that resolves it. The set of
heuristics is frozen: handle a new layout with those options, not with a new rule.
"""

from typicality_service.inputs.readers.delimited.reader import DelimitedTable, read_delimited

__all__ = ["DelimitedTable", "read_delimited"]
