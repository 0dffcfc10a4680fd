"""Convert a table file, or the files of a directory, a glob or a list, to a `Dataset`."""

import json
from pathlib import Path

from typicality.errors import InputError
from typicality.request.files import (
    FILE_ORDER_MEMBER,
    FileList,
    FileSelection,
    get_shard_format,
    list_directory,
    select_files,
)
from typicality.request.splits import check_single_image_split, check_single_shard_split
from typicality_service.inputs.converters.context import ConverterContext
from typicality_service.inputs.dataset import Dataset
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.inheritance import get_key_columns

MAX_LISTED_FILES = 10


def is_single_shard(path: Path, context: ConverterContext) -> bool:
    """Whether a tar file is a WebDataset shard, as opposed to the archive of a directory."""
    from typicality_service.inputs.readers.webdataset import KEY_COLUMN, is_webdataset

    base = context.base
    has_key_columns = bool(get_key_columns(context.request)) or base.settings.ids == KEY_COLUMN
    return base.input_version > 1 and is_webdataset(path, has_key_columns=has_key_columns)


def convert_path(path: Path, context: ConverterContext) -> Dataset:
    """Convert a directory, or a single file of a table format."""
    if not path.is_dir():
        return _convert_selection(
            FileSelection(get_shard_format(path.name) or "csv", path.parent, [path.name], []), context
        )
    files = list_directory(path)
    if FILE_ORDER_MEMBER in files.paths:
        with translate_read_errors("the list of files"):
            listed_paths = json.loads((path / FILE_ORDER_MEMBER).read_bytes())
            if not listed_paths or sorted([*listed_paths, FILE_ORDER_MEMBER]) != sorted(files.paths):
                raise InputError(f"{FILE_ORDER_MEMBER} must list each other file of the archive once")
        files = FileList(path, list(listed_paths), is_explicit=True)
    return convert_files(files, context)


def convert_files(files: FileList, context: ConverterContext) -> Dataset:
    selection = select_files(files)
    context.limits.check_limit("files", len(selection.paths))
    is_images = selection.format == "images"
    if context.base.input_version > 1:
        (check_single_image_split if is_images else check_single_shard_split)(selection.paths)
    elif not is_images and not files.is_explicit:
        selection.paths.sort()
    dataset = _convert_selection(selection, context)
    if skipped := selection.skipped_images:
        reason = (
            "they are outside the class directories, in a hidden directory, or have an unsupported suffix"
            if is_images
            else f"the rows are read from the {selection.format} files"
        )
        remainder = (
            f" and {len(skipped) - MAX_LISTED_FILES:,} more" if len(skipped) > MAX_LISTED_FILES else ""
        )
        names = ", ".join(skipped[:MAX_LISTED_FILES]) + remainder
        dataset.add_warnings(
            [f"the index leaves out {len(skipped):,} of the images, because {reason}: {names}"]
        )
    return dataset


def _convert_selection(selection: FileSelection, context: ConverterContext) -> Dataset:
    if selection.format == "images":
        from typicality_service.inputs.converters.image_directory import convert_image_directory

        return convert_image_directory(selection, context)
    from typicality_service.inputs.converters.table import convert_table

    return convert_table(selection, context)
