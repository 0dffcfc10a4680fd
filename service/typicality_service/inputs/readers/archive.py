"""Extract a directory from a tar or zip file."""

import errno
import shutil
import tarfile
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from typicality.core.filesystem import join_posix_path
from typicality.errors import InputError
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.scratch import make_scratch_path
from typicality_service.limits import Limits


class ArchiveMember(NamedTuple):
    name: str
    byte_count: int
    content: IO[bytes]


def extract_archive(path: Path, format: str, limits: Limits, scratch_directory: Path) -> Path:
    """Return the extracted directory. Only regular files are written, so no link can point outside it."""
    root = make_scratch_path(scratch_directory)
    root.mkdir()
    total_bytes = 0
    with translate_read_errors(f"the {format} file"):
        members = _iter_zip_members(path) if format == "zip" else iter_tar_members(path)
        for file_count, member in enumerate(members, 1):
            total_bytes += member.byte_count
            limits.check_limit("files", file_count)
            limits.check_limit("unpacked_bytes", total_bytes)
            _write_member(member, root)
    # An archive of a directory usually has that directory as its only top-level entry.
    entries = [entry for entry in root.iterdir() if entry.name != ".DS_Store"]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else root


def _write_member(member: ArchiveMember, root: Path) -> None:
    member_path = PurePosixPath(member.name)
    if member_path.is_absolute() or ".." in member_path.parts:
        raise InputError(f"the archive names a path outside itself: {member.name!r}")
    if member_path.parts[:1] == ("__MACOSX",):
        return
    output_path = join_posix_path(root, str(member_path))
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with output_path.open("xb") as file:
            shutil.copyfileobj(member.content, file)
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(
            f"the archive's member {member.name!r} has the path of another file or directory in the archive"
        ) from error
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise InputError(f"the name of the archive's member {member.name!r:.300} is too long") from error


def _iter_zip_members(path: Path) -> Iterator[ArchiveMember]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")  # PowerShell 5 writes backslashes
            if not name.endswith("/"):
                with archive.open(member) as content:
                    yield ArchiveMember(name, member.file_size, content)


def iter_tar_members(path: Path) -> Generator[ArchiveMember]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.issym() or member.islnk():  # skipping it would shift the indices of later rows
                raise InputError(
                    f"the archive contains the link {member.name!r}; replace it with the file that it targets"
                )
            if content := archive.extractfile(member):
                yield ArchiveMember(member.name, member.size, content)
