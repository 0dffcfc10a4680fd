"""The DuckDB connection that parses delimited and JSON files."""

from pathlib import Path

import duckdb

MAX_LINE_BYTES = 2**24


def connect_duckdb(scratch_directory: Path) -> duckdb.DuckDBPyConnection:
    """Open an in-memory database that spills to `scratch_directory` and downloads no extensions."""
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "temp_directory": str(scratch_directory)}
    )
    connection.execute("set enable_progress_bar = false")
    return connection
