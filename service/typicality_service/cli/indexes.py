"""The commands that build and inspect indexes, in a store or on a service."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, validators

from typicality import BuildParams, Client, Index, InputError, ReadOptions
from typicality.audit.auditor import AuditBackend
from typicality.core.filesystem import atomic_write
from typicality.core.validation import check_integer
from typicality_service.cli import output
from typicality_service.cli.flags import StoreFlag, Switch

BACKEND_GROUP = Group("Backend", validator=validators.mutually_exclusive)
# The columns of `show --rows`, of those that the index has.
SHOWN_COLUMNS = ("row", "id", "label", "density")
PLOT_FORMATS = ("png", "svg", "pdf")

Reference = Annotated[str, Parameter(help="The index's name or id.")]
ReadFlags = Annotated[ReadOptions | None, Parameter(name="*", group="Read options")]
ParamFlags = Annotated[BuildParams | None, Parameter(name="*", group="Build parameters")]
RowSelection = Literal["most-typical", "least-typical", "suspect-labels", "near-duplicates", "pick"]


@Parameter(name="*")
@dataclass(frozen=True)
class CommonFlags:
    """The flags of every index command.

    Attributes:
        server: The service's URL. Defaults to TYPICALITY_URL. The token is read from TYPICALITY_TOKEN.
        json: Print one JSON value.
    """

    server: Annotated[str | None, Parameter(group=BACKEND_GROUP)] = None
    store: Annotated[StoreFlag, Parameter(group=BACKEND_GROUP)] = None
    json: Switch = False


@Parameter(name="*")
@dataclass(frozen=True)
class IndexFlags:
    """The flags of `build` and `extend` that are neither read options nor build parameters.

    Attributes:
        labels: The name of the label column, or a .npy file of labels.
        ids: The name of the id column, or a .npy file of ids.
        name: The name to give the index.
        overwrite: Reassign the name even if it refers to an index of different data.
    """

    labels: str | None = None
    ids: str | None = None
    name: str | None = None
    overwrite: Switch = False


DEFAULT_COMMON_FLAGS = CommonFlags()


def build_index(
    file: str,
    /,
    *,
    flags: IndexFlags | None = None,
    read: ReadFlags = None,
    params: ParamFlags = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Build the index of a file or a directory.

    A flag that takes several columns can be repeated, or given a comma-separated list.

    Args:
        file: The path or URL of the data.
    """
    with open_backend(common) as backend:
        index = backend.build(file, **collect_options(flags, read, params))
    output.print_index_info(index.id, index.info, as_json=common.json)


def extend_index(
    index: Reference,
    file: str,
    /,
    *,
    flags: IndexFlags | None = None,
    read: ReadFlags = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Build a new index with the rows of an index, followed by the rows of a file.

    Args:
        file: The path or URL of the new rows.
    """
    with open_backend(common) as backend:
        extended = backend.extend(backend.index(index), file, **collect_options(flags, read))
    output.print_index_info(extended.id, extended.info, as_json=common.json)


def list_indexes(*, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """List the indexes."""
    with open_backend(common) as backend:
        output.print_index_list(backend.indexes(), as_json=common.json)


def show_index(
    index: Reference,
    /,
    *,
    rows: RowSelection | None = None,
    count: int = 20,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Print the summary of an index, or a selection of its rows.

    Args:
        rows: The rows to print instead of the summary.
        count: The number of rows, or of groups of near-duplicates.
    """
    with open_backend(common) as backend:
        if rows is None:
            record = backend.inspect(index)
            output.print_index_info(record["id"], record["info"], as_json=common.json)
        else:
            output.print_records(_select_rows(backend.index(index), rows, count), as_json=common.json)


def export_index(index: Reference, file: str, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Write the per-row results of an index to a file.

    Args:
        file: The .csv or .parquet file to write.
    """
    with open_backend(common) as backend:
        backend.index(index).export(file)
    output.print_result({"file": file}, [f"wrote {file}"], as_json=common.json)


def plot_index(
    index: Reference,
    file: str,
    /,
    *,
    color: Literal["density", "split", "label"] = "density",
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Plot the 2-D embedding of an index.

    Args:
        file: The .png, .svg or .pdf file to write.
        color: The value that determines each point's color.
    """
    image_format = file.lower().rpartition(".")[2]
    if image_format not in PLOT_FORMATS:
        raise InputError(f"the file name must end in .png, .svg or .pdf, not {file}")
    with open_backend(common) as backend:
        figure = backend.index(index).plot(color).figure
    with atomic_write(file) as stream:
        figure.savefig(stream, format=image_format, dpi=150)
    output.print_result({"file": file}, [f"wrote {file}"], as_json=common.json)


def delete_index(index: Reference, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Delete an index. Given one of its several names, delete only that name."""
    with open_backend(common) as backend:
        backend.delete(index)
    output.print_result({"deleted": index}, [f"deleted {index}"], as_json=common.json)


@contextmanager
def open_backend(flags: CommonFlags) -> Iterator[AuditBackend]:
    warnings.showwarning = output.print_warning
    if flags.server or (os.environ.get("TYPICALITY_URL") and not flags.store):
        with Client(flags.server) as client:
            yield client
    else:
        from typicality_service.building.backend import LocalBackend

        yield LocalBackend(flags.store)


def collect_options(*groups: IndexFlags | ReadOptions | BuildParams | None) -> dict[str, Any]:
    """Merge groups of flags into keyword arguments, and split the lists of columns at commas."""
    options = {}
    for group in filter(None, groups):
        for name, value in asdict(group).items():
            options[name] = ",".join(value).split(",") if isinstance(value, list) else value
    return options


def _select_rows(index: Index, selection: RowSelection, count: int) -> list[dict[str, Any]]:
    columns = {name: column for name, column in index.columns().items() if name in SHOWN_COLUMNS}

    def get_record(row: int) -> dict[str, Any]:
        return {name: column.item(row) for name, column in columns.items()}

    if selection == "near-duplicates":
        groups = index.near_duplicates()[: check_integer("count", count, 1)]
        return [{"group": number} | get_record(row) for number, rows in enumerate(groups) for row in rows]
    select = getattr(index, selection.replace("-", "_"))
    return [get_record(row) for row in select(count)]


COMMANDS: dict[str, Callable[..., None]] = {
    "build": build_index,
    "extend": extend_index,
    "list": list_indexes,
    "show": show_index,
    "export": export_index,
    "plot": plot_index,
    "delete": delete_index,
}
