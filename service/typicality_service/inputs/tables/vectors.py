"""Parse string columns whose cells are lists of numbers."""

import pyarrow as pa
import pyarrow.compute as pc

from typicality_service.inputs.cells import (
    NUMBER_SEQUENCE_PATTERN,
    Column,
    apply_replacements,
    compute_match_fraction,
    majority_matches,
)
from typicality_service.inputs.errors import translate_read_errors

HEAD_CELLS = 20  # these cells are long, so few are matched before the whole column is
BRACKETED_PATTERN = r"^\[\s*[-+\d.e]+([\s,]+[-+\d.e]+)*\s*\]$"
# Seven or more numbers, as in a Postgres array, a Python tuple or a list of NumPy scalars.
COMMA_SEPARATED_PATTERN = r"^[\[({]?(N, ?){6,}N[\])}]?$".replace("N", r"(np\.\w+\()?-?[\d.]+(e[-+]?\d+)?\)?")
SPACE_SEPARATING_REPLACEMENTS = ((r"np\.\w+\(|[\[\](){}]", ""), (", ?", " "))


def is_comma_separated(sample: Column) -> bool:
    """Return whether most cells are comma-separated lists that `parse_vectors` cannot parse directly."""
    head = sample[:HEAD_CELLS]
    return majority_matches(head, COMMA_SEPARATED_PATTERN) and not majority_matches(head, BRACKETED_PATTERN)


def parse_comma_separated(name: str, cells: Column) -> Column | None:
    """Return `cells` as lists of float64, or None unless they are all number lists of one length."""
    cells = apply_replacements(cells, SPACE_SEPARATING_REPLACEMENTS)
    return parse_vectors(name, cells) if _is_space_separated(cells, cells.drop_null()) else None


def is_vector_column(cells: Column, sample: Column) -> bool:
    return majority_matches(sample, BRACKETED_PATTERN) or _is_space_separated(cells, sample)


def parse_vectors(name: str, cells: Column) -> Column:
    """Parse lists as Python and NumPy print them, with or without the brackets."""
    with translate_read_errors(
        f"the column {name!r} as lists of numbers",
        "NumPy truncates a long array when it prints it, so save the table as Parquet",
    ):
        space_separated = pc.replace_substring(pc.utf8_trim(cells, "[] \n"), ",", " ")
        return pc.utf8_split_whitespace(space_separated).cast(pa.list_(pa.float64()))


def _is_space_separated(cells: Column, sample: Column) -> bool:
    """Return whether every cell is a sequence of space-separated numbers, all of one length."""
    for candidates in (sample[:HEAD_CELLS], cells):
        if compute_match_fraction(candidates, NUMBER_SEQUENCE_PATTERN) < 1:
            return False
    lengths = pc.list_value_length(pc.utf8_split_whitespace(cells.drop_null()))
    return len(lengths.unique()) == 1
