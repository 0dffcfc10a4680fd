"""Detect the dialect: parse the head under every candidate, and select the most plausible result."""

import re
from functools import cache, partial
from itertools import product

from typicality.errors import InputError
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.readers.delimited.delimiter_rules import is_plausible_table
from typicality_service.inputs.readers.delimited.dialect import (
    UNIT_SEPARATOR,
    Dialect,
    ParsedHead,
    parse_rows,
)
from typicality_service.inputs.readers.delimited.rows import count_ragged_rows, find_rows_after_blank_lines
from typicality_service.inputs.readers.delimited.space_delimiter_rules import is_space_preferred

# The relative odds that a string which occurs on every line is the delimiter. Hive writes \x01.
DELIMITER_PRIORS = {"\x01": 4, "\t": 4, ";": 3, ",": 1, "|": 0.5, "::": 0.5, " ": 1}
QUOTE_ESCAPE_PAIRS = (('"', '"'), ('"', "\\"), ("", ""), ("'", "'"), ("'", "\\"))  # in order of preference
MAX_SCORED_ROWS = 100
MAX_SCORED_CELLS = 1000
MIN_WELL_FORMED_FRACTION = 1e-9  # keeps scores comparable when no candidate has a well-formed cell
# A cell that shows no sign of an incorrect split.
WELL_FORMED_CELL = re.compile(
    r"""[\w\ .()!?\u3002-]*  # words
    | [-+$\u00a3\u20ac]? \ ?  # a number, with either decimal mark
        ((\d*+ | \d{1,3}(,\d{3})+) \.\d+ | (\d*+ | \d{1,3}(\.\d{3})+) ,\d+ | \d+ | \d{1,3}(,\d{3})+)
        (e[-+]?\d+)? %?
    | (\d+[-/.]\d+[-/.]\d+[\ T]?)? (\d\d?(:\d\d){1,2} ([-+][\d:]+ | Z)?)?  # a date or time
    | (\w+:/ | [~.])? /[\w./?=&%\#~-]+  # a URL or path
    | [\w.+-]+@[\w.-]+  # an email address
    | \{.*\}  # a JSON object
    | (?i:n/a)""",
    re.VERBOSE,
)


def detect_dialect(head: str, is_truncated: bool, format: str, options: ReadOptions) -> ParsedHead | None:
    """Return the most plausible parse of `head`, or None if it has no rows.

    `is_truncated` is whether the file continues after `head`.
    """
    if not head.strip("".join(DELIMITER_PRIORS) + "\n"):
        return None
    delimiters = [options.delimiter.replace("\\t", "\t")] if options.delimiter else _find_delimiters(head)
    candidates = [
        candidate
        for delimiter in delimiters
        for candidate in _parse_candidates(head, is_truncated, delimiter)
    ]
    candidates = [candidate for candidate in candidates if not _has_leftover_quotes(candidate)] or candidates
    tables = [
        candidate
        for candidate in candidates
        if options.delimiter or is_plausible_table(candidate, format, options)
    ]
    if tables:
        return _select_best_candidate(head, tables)
    single_column = [candidate for candidate in candidates if candidate.dialect.delimiter == UNIT_SEPARATOR]
    return next(iter(single_column or candidates), None)


def _find_delimiters(head: str) -> list[str]:
    """Return the known delimiters that occur in `head`, then the one for a single column."""
    has_inner_spaces = any(" " in line.strip(" ") for line in head.split("\n")[1:]) or "\t\t" in head
    delimiters = [
        delimiter
        for delimiter in DELIMITER_PRIORS
        if (has_inner_spaces if delimiter == " " else delimiter in head)
    ]
    return [*delimiters, UNIT_SEPARATOR]


def _parse_candidates(head: str, is_truncated: bool, delimiter: str) -> list[ParsedHead]:
    """Return the distinct parses of `head` under `delimiter` and each quoting style."""
    candidates_by_cells: dict[tuple[tuple[str, ...], ...], ParsedHead] = {}
    parse_head = cache(partial(parse_rows, head, is_truncated=is_truncated))
    alignments = (False, True) if delimiter == " " else (False,)
    for is_aligned, (quote, escape) in product(alignments, QUOTE_ESCAPE_PAIRS):
        # Dialects that differ only in characters absent from the head share one cached parse.
        effective_quote = quote if quote in head else ""
        effective_escape = escape if escape + quote in head else effective_quote
        rows = parse_head(Dialect(delimiter, effective_quote, effective_escape, is_aligned))
        if not rows:
            continue
        cells = tuple(tuple(row.cells) for row in rows)
        candidate = candidates_by_cells.setdefault(cells, ParsedHead([], rows))
        # Single quotes are an option only if they change the parse of the head.
        if quote != "'" or not candidate.dialects or candidate.dialect.quote == quote:
            candidate.dialects.append(Dialect(delimiter, quote, escape, is_aligned))

    candidates = list(candidates_by_cells.values())
    if any(candidate.dialect.quote == '"' for candidate in candidates):  # balanced quotes are not literal
        candidates = [candidate for candidate in candidates if candidate.dialect.quote]
    if delimiter != " " and (f"\\{delimiter}" in head or "\\\n" in head):
        escaping_dialect = Dialect(delimiter, quote="", escape="\\")
        rows = parse_head(escaping_dialect)
        ragged_count = count_ragged_rows(rows)
        if rows and all(ragged_count < count_ragged_rows(candidate.rows) for candidate in candidates):
            return [ParsedHead([escaping_dialect], rows)]
    return candidates


def _has_leftover_quotes(candidate: ParsedHead) -> bool:
    """Return whether most rows have a cell that starts or ends with `"`, a sign of an incorrect split."""
    row_count = sum(
        any(cell.startswith('"') or cell.endswith('"') for cell in row.cells) for row in candidate.rows
    )
    return candidate.dialect.quote != '"' and 2 * row_count > len(candidate.rows)


def _select_best_candidate(head: str, candidates: list[ParsedHead]) -> ParsedHead:
    """Return the candidate with the fewest ragged rows, breaking ties by `_score_candidate`."""
    non_space = [candidate for candidate in candidates if candidate.dialect.delimiter != " "]
    space = [
        candidate
        for candidate in candidates
        if candidate.dialect.delimiter == " " and (not non_space or is_space_preferred(candidate, non_space))
    ]
    min_ragged_count = min(count_ragged_rows(candidate.rows) for candidate in space + non_space)

    def select_least_ragged(group: list[ParsedHead]) -> list[ParsedHead]:
        return [candidate for candidate in group if count_ragged_rows(candidate.rows) == min_ragged_count]

    finalists = select_least_ragged(space) or select_least_ragged(non_space)
    if len(finalists) == 1:
        return finalists[0]
    best = max(finalists, key=partial(_score_candidate, head))
    if best.dialect.delimiter == "," and any(finalist.dialect.delimiter == "|" for finalist in finalists):
        raise InputError(
            'ambiguous delimiter: "," and "|" both yield rows of equal length; pass delimiter="," or "|"'
        )
    return best


def _score_candidate(head: str, candidate: ParsedHead) -> float:
    """Return a score that increases with row width, uniformity of widths and well-formed cells.

    It is modeled on CleverCSV's consistency measure, and weighted by the delimiter's prior.
    """
    rows = candidate.rows[:MAX_SCORED_ROWS]
    widths = [len(row.cells) for row in rows]
    distinct_widths = set(widths)
    if find_rows_after_blank_lines(rows):
        distinct_widths.add(1)
    shape_score = sum(1 - 1 / width for width in widths) / len(distinct_widths)

    quote = candidate.dialect.quote
    cells = [cell for row in rows for cell in row.cells][:MAX_SCORED_CELLS]
    well_formed_count = 0
    for cell in cells:
        has_quoted_comma = "," in cell and bool(quote) and f"{quote}{cell}{quote}" in head
        if WELL_FORMED_CELL.fullmatch(cell.replace(",", "") if has_quoted_comma else cell):
            well_formed_count += 1
    cell_score = max(well_formed_count / len(cells), MIN_WELL_FORMED_FRACTION)
    return shape_score * cell_score * DELIMITER_PRIORS.get(candidate.dialect.delimiter, 1)
