"""Expand globs and lists of files, and select the files of a directory that hold its rows.

The client uploads the selection and the service reads it, so both use this module.
"""

import glob
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from typicality.errors import InputError
from typicality.request.formats import FORMATS, IMAGE_SUFFIXES

# In the archive of a list of files, this member has their paths as a JSON array.
FILE_ORDER_MEMBER = ".typicality-order"
# The formats of shards, in order of precedence, and the formats of their files.
SHARD_FORMATS = {
    "parquet": ("parquet", "pq"),
    "arrow": ("arrow",),
    "webdataset": ("tar", "tar.gz"),
    "jsonl": ("jsonl", "ndjson"),
    "csv": ("csv", "tsv"),
    "json": ("json",),
}
MAX_ILLUSTRATIONS = 10  # this many images beside Parquet files are plots or previews
GLOB_CHARACTERS = re.compile(r"[*?\[]|\{\d+\.\.\d+\}")
NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
DIGITS = re.compile("([0-9]+)")


@dataclass(frozen=True)
class FileList:
    """Files by POSIX path relative to `root`. With `is_explicit`, the user listed each one, in this order."""

    root: Path
    paths: list[str]
    is_explicit: bool = False


class FileSelection(NamedTuple):
    """The files that hold the rows, in order, and the images that are left out.

    `format` is "images" or a key of `SHARD_FORMATS`.
    """

    format: str
    root: Path
    paths: list[str]
    skipped_images: list[str]


def list_directory(root: Path) -> FileList:
    return FileList(root, list(_iter_relative_paths(root, root)))


def is_glob(pattern: Path) -> bool:
    return bool(GLOB_CHARACTERS.search(str(pattern)))


def expand_glob(pattern: Path) -> FileList | Path:
    """Return the matching files, or the only match. `**` recurses, and `{000..009}` is a range of numbers."""
    matches: list[Path] = []
    for alternative in _expand_ranges(str(pattern)):
        alternative_matches = glob.glob(alternative, recursive=True)  # noqa: PTH207
        if not alternative_matches:
            raise InputError(f"cannot read {alternative:.300}: there is no such file or directory")
        matches += map(Path, alternative_matches)
    root = next(parent for parent in pattern.parents if not is_glob(parent))
    if len(matches) == 1 and matches[0].parent == root and not _is_image(matches[0].name):
        return matches[0]
    paths = [path for match in matches for path in _iter_relative_paths(match, root)]
    return FileList(root, list(dict.fromkeys(paths)))


def is_file_list(values: Sequence[Any]) -> bool:
    """Whether `values` are path objects, or names of data files of which at least one exists."""
    if not all(isinstance(value, str | os.PathLike) for value in values):
        return False
    if any(isinstance(value, os.PathLike) for value in values):
        return True
    suffixes = (*IMAGE_SUFFIXES, *(f".{suffix}" for suffix in FORMATS))
    return all(value.lower().endswith(suffixes) for value in values) and any(
        os.path.isfile(os.path.expanduser(value))  # noqa: PTH111, PTH113  (no error for a long name)
        for value in values
    )


def list_files(values: Sequence[str | os.PathLike[str]]) -> FileList | Path:
    """Return the files relative to their common directory, or the only file."""
    paths = [Path(os.path.abspath(Path(value).expanduser())) for value in values]  # noqa: PTH100
    if len(paths) == 1 and not _is_image(paths[0].name):
        return paths[0]
    seen: set[Path] = set()
    for path in paths:
        if not os.path.isfile(path):  # noqa: PTH113
            raise InputError(f"cannot read {path!s:.300}: it is in the list of files, but is not a file")
        if path in seen:
            raise InputError(f"the list of files has {path} twice")
        seen.add(path)
    root = Path(os.path.commonpath({path.parent for path in paths}))
    return FileList(root, [path.relative_to(root).as_posix() for path in paths], is_explicit=True)


def select_files(files: FileList) -> FileSelection:
    """Choose the format of the data, and return the files of that format."""
    if files.is_explicit:
        return _select_listed_files(files)
    if "dataset_dict.json" in files.paths:
        splits = sorted({path.partition("/")[0] for path in files.paths if "/" in path})
        raise InputError(
            f"the directory has the splits {', '.join(splits)}; pass the directory of one of them"
        )
    all_images = []
    shards = defaultdict(list)
    for path in files.paths:
        if _is_image(path):
            all_images.append(path)
        elif (format := get_shard_format(path)) and not _is_auxiliary(path):
            shards[format].append(path)
    # img2dataset writes a Parquet file of metadata beside each shard.
    shard_stems = {path.removesuffix(".tar") for path in shards["webdataset"]}
    shards["parquet"] = [path for path in shards["parquet"] if path.rpartition(".")[0] not in shard_stems]
    images = _select_images(all_images)
    format = next((format for format in SHARD_FORMATS if shards[format]), "images")
    is_metadata = format == "json" or all(PurePosixPath(path).stem == "metadata" for path in shards[format])
    max_images = max(len(shards[format]), MAX_ILLUSTRATIONS if format in ("parquet", "arrow") else 0)
    if images and (is_metadata or len(images) > max_images):
        return FileSelection("images", files.root, images, sorted(set(all_images).difference(images)))
    if format == "images":
        example = (
            f"; images such as {all_images[0]} are hidden or have an unsupported suffix" if all_images else ""
        )
        raise InputError(
            "the directory contains no images, zarr arrays, or Parquet, Arrow, WebDataset, JSON Lines or CSV "
            f"files{example}"
        )
    return FileSelection(format, files.root, sort_naturally(shards[format]), sorted(all_images))


def sort_naturally(paths: Sequence[str]) -> list[str]:
    """Sort paths, comparing by number the names that differ only in their numbers, such as `part-2`.

    Other names, such as UUIDs and Hive's `key=value`, stay in the lexicographic order that their readers use.
    """
    first_names: dict[tuple[str, ...], str] = {}

    def get_key(path: str) -> list[tuple[str, list[int], str]]:
        key = []
        names = path.split("/")
        for depth, name in enumerate(names):
            pieces = [name] if "=" in name else DIGITS.split(name)
            first_name = first_names.setdefault(("/".join(names[:depth]), *pieces[::2]), name)
            key.append((first_name, list(map(int, pieces[1::2])), name))
        return key

    return sorted(sorted(paths), key=get_key)


def _select_listed_files(files: FileList) -> FileSelection:
    formats = [
        "images" if path.lower().endswith(IMAGE_SUFFIXES) else get_shard_format(path) for path in files.paths
    ]
    for path, format in zip(files.paths, formats, strict=True):
        if format is None or format != formats[0]:
            raise InputError(
                "a list of files must be all images, or all Parquet, Arrow, WebDataset, JSON Lines or CSV "
                f"files, but it has {path}"
            )
    assert formats[0] is not None
    return FileSelection(formats[0], files.root, files.paths, [])


def _select_images(paths: list[str]) -> list[str]:
    """Return the images that torchvision's ImageFolder lists, in its order, or else the top-level ones."""
    readable = [path for path in paths if path.lower().endswith(IMAGE_SUFFIXES)]
    nested = [path for path in readable if "/" in path and not path.startswith(".")]
    selected = nested or [path for path in readable if "/" not in path]
    return sorted(selected, key=lambda path: (path.partition("/")[0], *path.rpartition("/")))


def _is_image(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    if name.startswith("._"):  # macOS stores a file's metadata under this prefix
        return False
    media_type = "image/" if name.endswith(IMAGE_SUFFIXES) else mimetypes.guess_file_type(name)[0]
    return name.endswith(".jfif") or (media_type or "").startswith("image/")


def get_shard_format(path: str) -> str | None:
    name = path.lower()
    file_format = next((format for suffix, format in FORMATS.items() if name.endswith(f".{suffix}")), "")
    uncompressed = file_format.removesuffix(".gz").removesuffix(".zst")
    return next((format for format, members in SHARD_FORMATS.items() if uncompressed in members), None)


def _is_auxiliary(path: str) -> bool:
    """Whether a file is hidden, a writer's log such as `_delta_log`, or a cache of `Dataset.map`."""
    names = path.split("/")
    is_cache = names[-1].startswith("cache-") and path.endswith(".arrow")
    return is_cache or any(name.startswith((".", "_")) for name in names)


def _iter_relative_paths(path: Path, root: Path) -> Iterator[str]:
    if not path.is_dir():
        yield path.relative_to(root).as_posix()
    for parent, _, names in os.walk(path, followlinks=True):
        prefix = f"{Path(parent).relative_to(root).as_posix()}/".removeprefix("./")
        yield from (prefix + name for name in names)


def _expand_ranges(pattern: str) -> Iterator[str]:
    match = NUMBER_RANGE.search(pattern)
    if match is None:
        yield pattern
        return
    for number in range(int(match[1]), max(int(match[1]), int(match[2])) + 1):
        yield from _expand_ranges(
            f"{pattern[: match.start()]}{number:0{len(match[1])}}{pattern[match.end() :]}"
        )
