"""Decide whether spaces separate columns. They need more evidence, because they also separate words."""

import re

import pyarrow as pa

from typicality.errors import InputError
from typicality_service.inputs.cells import (
    DATE_PATTERN,
    MONTH_NAME_DATE_PATTERN,
    NUMBER_SEQUENCE_PATTERN,
    compute_match_fraction,
    compute_numeric_fraction,
    majority_matches,
)
from typicality_service.inputs.readers.delimited.decimal_commas import may_be_fractional_parts
from typicality_service.inputs.readers.delimited.dialect import ParsedHead
from typicality_service.inputs.readers.delimited.rows import (
    Row,
    are_consecutive_integers,
    count_ragged_rows,
    estimate_numeric_fraction,
    find_rows_after_blank_lines,
    get_body_rows,
    get_modal_width,
)

# A line that starts with a file name, or with a timestamp and two more cells.
KEYED_LINE = r"^(\S+\.(?i:jpe?g|png|wav|flac|mp[34]|npy) |\d{4}-\d\d-\d\d \d\d:\S+ \w{3,} \S)"
# Short words between two integers, as in `Jan 1 - Jan 28`.
NUMERIC_PHRASE = re.compile(r"([A-Za-z]+ )?\d+ +((-|[A-Za-z][\w.]{0,4}) +){1,2}\d+")


def is_space_delimited_table(rows: list[Row], format: str) -> bool:
    """Return whether `rows`, split at spaces, are a table. Raise `InputError` if that is ambiguous."""
    first_row = rows[0]
    width = get_modal_width(rows)
    extra_cell_count = len(first_row.cells) - width
    numeric_fraction = estimate_numeric_fraction(rows)
    stripped_lines = [row.text.strip() for row in rows]
    if width < 4 and majority_matches(pa.chunked_array([stripped_lines]), MONTH_NAME_DATE_PATTERN + "$"):
        return False
    if first_row.text.startswith('"'):
        return extra_cell_count in (-1, 0) or numeric_fraction > 0.5
    if len(first_row.cells) == 1:  # a title, or the name of a single column
        if width > 2:
            return numeric_fraction > 0.5
        return numeric_fraction == 1 and not _are_spaces_thousands_separators(rows)
    if "csv" in format and numeric_fraction > 0 and all(map(NUMERIC_PHRASE.fullmatch, stripped_lines)):
        raise InputError(
            f"ambiguous delimiter: {stripped_lines[0]!r:.60} may be several cells or one; "
            'pass delimiter=" " for several, or "," for one'
        )
    if numeric_fraction > 0.5:
        return True

    columns = list(zip(*(row.cells for row in rows), strict=False))
    max_constant_columns = 2 if "txt" in format else 0
    if numeric_fraction * width < 2.5 and _count_constant_text_columns(columns) > max_constant_columns:
        return False  # a template, such as `a photo of 3 cats`
    if "txt" in format:
        return abs(extra_cell_count) <= 1 and (numeric_fraction > 0 or _has_text_columns(rows, columns))
    return extra_cell_count == 0 and width > 2 and numeric_fraction > 0


def is_space_preferred(candidate: ParsedHead, alternatives: list[ParsedHead]) -> bool:
    """Return whether the space-delimited `candidate` is more plausible than all `alternatives`.

    It must be the only one with a header or with uniform numeric rows, or have far more numeric cells.
    """
    rows = candidate.rows
    starts_with_title = rows[0].is_comment or bool(find_rows_after_blank_lines(rows[:2]))
    if not starts_with_title and all(len(other.rows[0].cells) == 1 for other in alternatives):
        return True
    if any(_are_spaces_within_vectors(other, candidate) for other in alternatives):
        return False
    uniform_alternatives = [other for other in alternatives if not count_ragged_rows(other.rows)]
    may_have_decimal_commas = any(re.search(r"\d,\d", row.text) for row in rows)
    if not may_have_decimal_commas and any(other.dialect.delimiter != "\t" for other in uniform_alternatives):
        return False
    numeric_fraction = estimate_numeric_fraction(rows)
    if numeric_fraction == 1 and not count_ragged_rows(rows) and not uniform_alternatives:
        return True
    best_alternative_fraction = max(estimate_numeric_fraction(other.rows) for other in alternatives)
    return numeric_fraction > max(0.5, best_alternative_fraction + 0.3)


def _are_spaces_thousands_separators(rows: list[Row]) -> bool:
    """Return whether each second cell starts with exactly three digits, after no row number."""
    second_cells = [row.cells[1] for row in get_body_rows(rows) if len(row.cells) > 1]
    are_digit_groups = all(re.fullmatch(r"\d{3}(\D.*)?", cell) for cell in second_cells)
    return are_digit_groups and not are_consecutive_integers([row.cells[0] for row in rows[1:]])


def _has_text_columns(rows: list[Row], columns: list[tuple[str, ...]]) -> bool:
    """Return whether non-numeric `rows` have quoted cells, leading keys, a header or tag columns."""
    if any(' "' in row.text or row.text.startswith('"') for row in rows):
        return True
    if count_ragged_rows(rows):
        return False
    if majority_matches(pa.chunked_array([[row.text for row in rows]]), KEYED_LINE):
        return True
    if get_modal_width(rows) <= 2 or len(rows) <= 10:
        return False
    has_header = set(rows[0].cells).isdisjoint(cell for row in rows[1:] for cell in row.cells)
    return has_header or sum(map(_is_tag_column, columns)) > 1


def _is_tag_column(cells: tuple[str, ...]) -> bool:
    """Return whether `cells` have a few distinct uppercase values, as part-of-speech tags do."""
    return 1 < len(set(cells)) <= len(cells) / 5 and "".join(cells).isupper()


def _count_constant_text_columns(columns: list[tuple[str, ...]]) -> int:
    """Count the text columns with one distinct value. Return 0 if another text column may hold ids."""
    distinct_counts = [len(set(cells)) for cells in columns if not compute_numeric_fraction([cells[-1]])]
    has_id_column = 2 * max(distinct_counts, default=0) > len(columns[0])
    return 0 if has_id_column else distinct_counts.count(1)


def _are_spaces_within_vectors(alternative: ParsedHead, space_candidate: ParsedHead) -> bool:
    """Return whether `alternative` has spaces only in timestamps and numeric vectors, such as pixels."""
    if count_ragged_rows(alternative.rows):
        return False
    columns = list(zip(*(row.cells for row in alternative.rows[1:]), strict=True))
    spaced_columns = [pa.chunked_array([cells]) for cells in columns if any(" " in cell for cell in cells)]
    vector_columns = [
        column
        for column in spaced_columns
        if not majority_matches(column, DATE_PATTERN) or majority_matches(column, NUMBER_SEQUENCE_PATTERN)
    ]
    if not vector_columns or any(
        compute_match_fraction(column, NUMBER_SEQUENCE_PATTERN) < 1 for column in vector_columns
    ):
        return False

    space_rows = space_candidate.rows
    is_numeric_table = (
        not count_ragged_rows(space_rows) and compute_numeric_fraction(space_rows[-1].cells) == 1
    )
    if alternative.dialect.delimiter == "," and is_numeric_table:
        digits_after_commas = [[cell.partition(" ")[0] for cell in cells] for cells in columns[1:]]
        if all(map(may_be_fractional_parts, digits_after_commas)):
            raise InputError(
                'ambiguous delimiter: the commas may be decimal marks; pass delimiter=" " or ","'
            )
    return True
