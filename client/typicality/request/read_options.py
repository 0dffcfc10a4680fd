"""How to read a file or a table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from typicality.core.validation import check_flag, check_integer
from typicality.errors import InputError

COLUMN_LIST_OPTIONS = ("columns", "exclude", "categories", "text")
MAX_SKIPPED_LINES = 10**6
FUNCTION_ENCODER = "function"  # the value of `encoder` when the user passed a function


@dataclass(frozen=True)
class ReadOptions:
    """How to convert a file or a table to rows. Each field is a keyword argument of `build`.

    An option that is None is inferred from the data. If that is ambiguous, the error names the option to set.

    Attributes:
        columns: The columns that are features, or the array to read from an archive.
        exclude: The columns that are not features.
        categories: The columns to read as categorical, even if they hold numbers.
        text: The columns to read as free text.
        encoder: A sentence-transformers or timm model, or "tfidf" or "pixels" to use no pretrained model.
            An in-process build also takes a function from a list of texts or PIL images to their vectors.
        decimal: The decimal mark, a point or a comma.
        encoding: The encoding of a text file, if it is not UTF-8 and has no byte-order mark.
        delimiter: The cell delimiter of a text file.
        header: Whether the table's first row holds the column names.
        skip: The number of lines before the table.
        footer: The number of non-blank lines after the table, such as totals and notes.
        date_format: The strptime format of dates, such as "%d/%m/%Y".
        skip_corrupt: Whether to give an unreadable image's row a placeholder, instead of raising an error.

    Raises:
        InputError: A value has the wrong type or is out of range.

    Example:
        >>> ReadOptions(exclude="notes", skip=2).exclude
        ['notes']
    """

    columns: list[str] | None = None
    exclude: list[str] | None = None
    categories: list[str] | None = None
    text: list[str] | None = None
    encoder: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    skip: int | None = None
    date_format: str | None = None
    footer: int | None = None
    skip_corrupt: bool | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                vars(self)[name] = _normalize_option(name, value)  # the dataclass is frozen
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}')
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError) as error:
            raise InputError(
                f"encoding={self.encoding!r} is not a text encoding that Python knows"
            ) from error


def _normalize_option(name: str, value: object) -> list[str] | bool | int | str:
    if name in COLUMN_LIST_OPTIONS:
        columns = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return [str(column) for column in columns]
    if name in ("header", "skip_corrupt"):
        return check_flag(name, value)
    if name in ("skip", "footer"):
        return check_integer(name, value, 0, MAX_SKIPPED_LINES)
    if not (isinstance(value, str) and value and value.replace("\t", " ").isprintable()):
        raise InputError(f"{name} must be a non-empty printable string, not {value!r}")
    return value
