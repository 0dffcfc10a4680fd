"""Resolve a request's file:// or s3:// URL to a local path, within the allowed roots."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

from typicality.core.filesystem import IS_WINDOWS, join_posix_path
from typicality.errors import AccessError, InputError
from typicality_service.limits import Limits
from typicality_service.settings import get_state_directory
from typicality_service.store.backends.base import LONG_RETRY_TIMEOUT

DOWNLOAD_THREAD_COUNT = 16
WINDOWS_DRIVE = re.compile(r"/?[A-Za-z]:[/\\]")  # the path of a file:// URL has the leading slash


def check_url_allowed(url: str, limits: Limits, store_location: str) -> str:
    """Return the real path of a file:// URL, or the normalized s3:// URL.

    Raises:
        InputError: `url` contains NUL, or is an s3:// URL with an empty, "." or ".." segment.
        AccessError: `limits.roots` is set and `url` is outside them, or it overlaps the store or the state
            directory, which holds the service's secrets.
    """
    segments = url.removeprefix("s3://").rstrip("/").split("/") if url.startswith("s3://") else []
    if "\0" in unquote(url) or {".", "..", ""}.intersection(segments):
        raise InputError(f'{url!r} is not a plain path: it has a NUL, or an empty, "." or ".." segment')
    location = url
    if url.startswith("file://"):
        location = unquote(url.removeprefix("file://"), errors="surrogateescape")
    if IS_WINDOWS and not url.startswith("s3://") and not WINDOWS_DRIVE.match(location):
        # Resolving a UNC path would connect to its host, with the service's credentials.
        raise InputError(f"{url!r} must start with a drive letter, as in file:///C:/data")
    location = _normalize_location(location)
    if limits.roots is not None:
        roots = [_normalize_location(root.removeprefix("file://")) for root in limits.roots]
        is_under_root = any(_is_within(location, root) for root in roots)
        # Case is ignored, because macOS opens a path in any case and `realpath` keeps the given one.
        private_locations = map(_normalize_location, (store_location, str(get_state_directory())))
        overlaps_private_location = any(
            _is_within(location.casefold(), private) or _is_within(private, location.casefold())
            for private in map(str.casefold, private_locations)
        )
        if not is_under_root or overlaps_private_location:
            raise AccessError(
                f"{url} is not under a root that TYPICALITY_ROOTS lists; upload the data instead"
            )
    return location


def resolve_to_local_path(url: str, download_directory: Path, limits: Limits, store_location: str) -> Path:
    """Return a local path with the data at `url`. Objects on S3 are copied into `download_directory`."""
    location = check_url_allowed(url, limits, store_location)
    if location.startswith("s3://"):
        return _download_from_s3(location, download_directory, limits)
    path = Path(location)
    if not (path.is_file() or path.is_dir()):  # excludes named pipes, which could block forever
        raise InputError(f"cannot read {url}: there is no such file or directory")
    if limits.roots is not None:
        for parent, directory_names, file_names in os.walk(path, followlinks=True):
            for name in directory_names + file_names:
                entry = Path(parent, name)
                if entry.is_symlink() or entry.is_junction():
                    check_url_allowed(entry.as_uri(), limits, store_location)
    return path


def _download_from_s3(url: str, directory: Path, limits: Limits) -> Path:
    from typicality_service.store.backends.s3 import S3ObjectStore

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    object_store = S3ObjectStore(f"s3://{bucket}", LONG_RETRY_TIMEOUT)

    def download_object(key: str) -> None:
        # obstore's listing raises for a key that contains "..", so none escapes `directory`.
        path = join_posix_path(directory, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        object_store.get_file(key, path)

    with object_store.translate_storage_errors(f"cannot read {url}"):
        sizes = object_store.list_sizes(prefix)
        if not sizes:
            raise InputError(f"cannot read {url}: there is no such object or prefix")
        limits.check_limit("files", len(sizes))
        limits.check_limit("unpacked_bytes", sum(sizes.values()))
        with ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as pool:
            # The buffer bounds the number of futures, and a failure cancels those that have not started.
            for _ in pool.map(download_object, sizes, buffersize=16 * DOWNLOAD_THREAD_COUNT):
                pass
    return directory / prefix


def _normalize_location(location: str) -> str:
    if location.startswith("s3://"):
        return location.rstrip("/")
    if IS_WINDOWS and WINDOWS_DRIVE.match(location):
        location = location.removeprefix("/")
    return Path(os.path.realpath(location)).as_posix()


def _is_within(location: str, root: str) -> bool:
    return f"{location}/".startswith(f"{root.rstrip('/')}/")
