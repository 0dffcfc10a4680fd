"""Per-column evidence that the first cell is the column's name, or one of its values."""

import re
from collections import Counter
from itertools import pairwise

from typicality_service.inputs.cells import DATE_PATTERN, Column, is_numeric_column, majority_matches
from typicality_service.inputs.readers.delimited.header_vocabulary import COLUMN_NOUN, COMMON_COLUMN_NAME

MAX_INSPECTED_COLUMNS = 50
MAX_QUESTION_LENGTH = 200  # of a survey question that is used as a column name
MIN_SAMPLE_ROWS = 20  # with this many rows, the only outlier is rarely the first by chance
NAME_SYNTAX = re.compile(r"[^\W\d][\w.-]{0,39}( [\w()-]+){0,2}(?<!\.)")
# Features in which a name may differ from the values: spaces, digits, underscores, case and punctuation.
SHAPE_FEATURES = (" ", r"( \S+){3}", r"\d", "_", "^[a-z]", "[a-z]", r"[^\w\s]")
ADDRESS_OR_KEY = r"^[/$@]|[/@].*\d|\d.*[/@]|@.+\.|^[\da-f-]{12,}$"
# A file name's stem, a URL after its scheme, or a run of digits.
VARIABLE_PART = re.compile(r"^\S+(?=\.[A-Za-z]\w{2,3}$)|(?<=://)\S+|\d+")


def is_first_cell_common_name(column: Column) -> bool:
    """Return whether the first cell is a name such as `text`, `Full name` or `img_path`, and not typical."""
    return _matches_vocabulary(column[0].as_py(), COMMON_COLUMN_NAME) and not is_first_cell_typical(column)


def are_first_cells_isolated_nouns(columns: list[Column]) -> bool:
    """Return whether every first cell is a noun that starts neither a list of nouns nor a sorted list."""
    for column in columns:
        first_cell = column[0].as_py()
        if not _matches_vocabulary(first_cell, COLUMN_NOUN) or is_first_cell_typical(column):
            return False
        values = column[1:].drop_null().to_pylist()
        is_sorted = all(before < after for before, after in pairwise([first_cell, *values]))
        if is_sorted or any(map(COLUMN_NOUN.fullmatch, values)):
            return False
    return True


def lists_column_names(column: Column) -> bool:
    """Return whether `column` starts with several unique column names, as in a data dictionary."""
    cells = column.to_pylist()
    is_unique_name = [_matches_vocabulary(cell, COLUMN_NOUN) and cells.count(cell) == 1 for cell in cells[:6]]
    return is_unique_name[0] and sum(is_unique_name) > 2


def ends_with_singular_noun(cell: str) -> bool:
    """Return whether `cell` is a name such as `Blood type`. A title tends to end with a plural."""
    if not NAME_SYNTAX.fullmatch(cell) or cell.endswith("s"):
        return False
    return bool(COLUMN_NOUN.fullmatch(cell.split()[-1]))


def is_first_cell_above_dates(column: Column) -> bool:
    """Return whether the first cell is not a date, and most of the others are."""
    return (
        column[0].is_valid
        and majority_matches(column[1:], DATE_PATTERN)
        and not majority_matches(column[:1], DATE_PATTERN)
    )


def is_first_cell_above_numbers(column: Column) -> bool:
    """Return whether the first cell is text, and the others are numbers."""
    return is_numeric_column(column[1:]) and not is_numeric_column(column[:1], allow_empty=True)


def is_first_cell_outlier(column: Column) -> bool:
    """Return whether the first cell is unique above dates, sentences, paths, categories or another shape."""
    first_cell = column[0].as_py()
    values = [cell for cell in column[1:].to_pylist() if cell]
    value_counts = Counter(values)
    if not first_cell or len(values) < 2 or first_cell in value_counts:
        return False
    if majority_matches(column[1:], DATE_PATTERN):
        return is_first_cell_above_dates(column)
    if first_cell.isidentifier() and all(re.search(r" \S+ |[/.]\w", value) for value in values):
        return True
    rare_value_count = sum(count for count in value_counts.values() if count < 3)
    if len(values) > 3 and rare_value_count <= len(values) // 100:
        return True
    return len(values) >= MIN_SAMPLE_ROWS and has_distinct_first_cell_shape(column, max_similar_fraction=0.01)


def is_first_cell_short_code(column: Column) -> bool:
    """Return whether the first cell has under 4 characters, and the length and case of most values."""
    cells = column.drop_null().to_pylist()
    first_shape, *value_shapes = ((len(cell), cell.islower(), cell.isupper()) for cell in cells)
    return len(cells[0]) < 4 and 2 * value_shapes.count(first_shape) > len(value_shapes)


def has_distinct_first_cell_shape(column: Column, max_similar_fraction: float = 0.1) -> bool:
    """Return whether the first cell differs from the values in length or in one of `SHAPE_FEATURES`.

    Up to `max_similar_fraction` of the values may be exceptions.
    """
    first_cell, *values = (cell[:MAX_QUESTION_LENGTH] for cell in column.drop_null().to_pylist())
    if not values or not NAME_SYNTAX.fullmatch(first_cell):
        return False
    similar_counts = [
        sum(bool(re.search(feature, value)) == bool(re.search(feature, first_cell)) for value in values)
        for feature in SHAPE_FEATURES
    ]
    similar_counts.append(sum(len(value) <= 2 * len(first_cell) + 1 for value in values))
    value_lengths = {len(value) for value in values}
    differs_from_fixed_length = len(value_lengths) == 1 and len(first_cell) not in value_lengths
    return differs_from_fixed_length or min(similar_counts) <= max_similar_fraction * len(values)


def is_first_cell_typical(column: Column) -> bool:
    """Return whether the first cell recurs, or is one of many dates, file names, addresses or ids."""
    first_cell, *values = column.to_pylist()
    if not first_cell:
        return False
    if first_cell in values:
        return True
    if any(
        majority_matches(column[:1], pattern) and majority_matches(column[1:], pattern)
        for pattern in (DATE_PATTERN, ADDRESS_OR_KEY)
    ):
        return True
    template = _mask_variable_parts(first_cell)
    if template == first_cell:
        return False
    return 2 * sum(_mask_variable_parts(value) == template for value in values if value) > len(values)


def _matches_vocabulary(cell: str | None, vocabulary: re.Pattern[str]) -> bool:
    """Return whether each word of `cell` ends in a `vocabulary` entry, as `img_path` and `userName` do."""
    name = re.sub("(?i)^(first|last|full) ", "", cell or "")
    if not NAME_SYNTAX.fullmatch(name):
        return False
    words = [word.rstrip("_0123456789") for word in name.split()]
    last_components = [re.split("[_.]|(?<=[a-z])(?=[A-Z].)", word)[-1] for word in words]
    return all(map(vocabulary.fullmatch, last_components))


def _mask_variable_parts(cell: str) -> str:
    return VARIABLE_PART.sub("#", cell[:MAX_QUESTION_LENGTH])
