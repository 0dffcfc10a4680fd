"""Name the columns of an Arrow table, and look them up by the names in a request."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from typicality.errors import InputError
from typicality_service.inputs.cells import Column
from typicality_service.inputs.tables.kinds import is_image_type

MAX_LISTED_COLUMNS = 30


def flatten_columns(table: pa.Table) -> dict[str, Column]:
    """Return the columns by name. A struct's fields are `struct.field`, and repeats `name.1`, `name.2`."""
    columns = {}
    name_counts = Counter[str]()
    for name, column in _iter_leaf_columns(table):
        unique_name = f"{name}.{name_counts[name]}" if name and name_counts[name] else name
        columns[unique_name] = column
        name_counts[name] += 1
    return columns


def resolve_column_name(requested: str, names: Collection[str]) -> str:
    """Return the one of `names` that `requested` matches exactly, case-insensitively, or as a position."""
    if requested in names:
        if f"{requested}.1" in names:
            raise InputError(f"several columns are named {requested!r}; rename all but one")
        return requested
    folded = requested.strip().casefold()
    # numpy.savetxt writes "# " before the first name.
    matches = [name for name in names if name.casefold() in (folded, f"# {folded}")]
    matches = matches or [name for name in names if name == f"json.{requested}"]  # a WebDataset's metadata
    if len(matches) == 1:
        return matches[0]
    with suppress(ValueError, IndexError):
        return list(names)[int(requested)]
    listed_names = ", ".join(f"{name!r:.40}" for name in list(names)[:MAX_LISTED_COLUMNS])
    raise InputError(f"there is no column {requested!r}; the table has {listed_names}")


def resolve_column_names(requested: Iterable[str] | None, names: Collection[str]) -> list[str]:
    """As `resolve_column_name`, except that the name of a struct selects all its fields."""
    resolved = []
    for name in requested or ():
        fields = [] if name in names else [field for field in names if field.startswith(f"{name}.")]
        resolved += fields or [resolve_column_name(name, names)]
    return resolved


def _iter_leaf_columns(table: pa.Table) -> Iterator[tuple[str, Column]]:
    """Yield each column with its extension type and dictionary encoding removed, and structs expanded."""
    stack = list(zip(table.column_names, table.columns, strict=True))[::-1]
    while stack:
        name, column = stack.pop()
        if isinstance(column.type, pa.BaseExtensionType):
            column = pa.chunked_array([chunk.storage for chunk in column.chunks])
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_struct(column.type) and not is_image_type(column.type):
            fields = [
                (f"{name}.{field.name}", pc.struct_field(column, [field.name])) for field in column.type
            ]
            stack += reversed(fields)
        else:
            yield name, column
