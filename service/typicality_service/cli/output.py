"""The output of the index commands, as JSON or as text."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from typicality.index.info import IndexInfo
from typicality.index.summary import summarize_index
from typicality.request.backend import IndexSummary


def print_result(result: object, lines: Iterable[str], *, as_json: bool) -> None:
    """Print `result` as one JSON value, or else its text form `lines`."""
    print(json.dumps(result) if as_json else "\n".join(map(_escape_unprintable, lines)))


def print_index_info(index_id: str, info: IndexInfo, *, as_json: bool) -> None:
    lines = [f"{heading:<11} {line}" for heading, line in summarize_index(index_id, info).items()]
    print_result({"id": index_id, **info}, lines, as_json=as_json)


def print_index_list(summaries: list[IndexSummary], *, as_json: bool) -> None:
    format_line = "{:<32} {:>10} {:<16} {}".format
    lines = [format_line("id", "rows", "created", "names")]
    for summary in summaries:
        row_count = summary["info"].get("rows", "damaged")
        created = summary["info"].get("created", "")[:16]  # to the minute
        lines.append(format_line(summary["id"], row_count, created, " ".join(summary["names"])))
    print_result(summaries, lines, as_json=as_json)


def print_records(records: list[dict[str, Any]], *, as_json: bool) -> None:
    """Print records that all have the same keys. The text form is a table."""
    table = [list(records[0]), *(list(record.values()) for record in records)] if records else [["none"]]
    print_result(records, [" ".join(map(_format_cell, cells)) for cells in table], as_json=as_json)


def print_warning(message: Warning | str, *_: object, **__: object) -> None:
    """A replacement for `warnings.showwarning` that omits the source location."""
    print(f"typicality: {message}", file=sys.stderr)


def _format_cell(value: object) -> str:
    return f"{value:<12.5g}" if isinstance(value, float) else f"{value:<12}"


def _escape_unprintable(line: str) -> str:
    """A label or a column name must not be able to send control sequences to the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
