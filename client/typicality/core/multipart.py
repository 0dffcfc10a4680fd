"""The manifest of a multipart upload, from which the client and the service compute the same id."""

import hashlib
from typing import TypedDict

MAX_PART_COUNT = 10_000  # keeps a manifest within the size limit of a JSON request


class PartManifest(TypedDict):
    """A file as a sequence of parts.

    Attributes:
        format: The file's format, such as "csv.gz".
        size: The file's size in bytes.
        part_size: The size in bytes of every part but the last.
        parts: The SHA-256 of each part, in hexadecimal.
    """

    format: str
    size: int
    part_size: int
    parts: list[str]


def compute_multipart_id(manifest: PartManifest) -> str:
    """Return `<SHA-256 of the manifest>-<part count>.<format>`.

    The id determines the content, yet each part can be verified alone, which the SHA-256 of the whole file
    does not allow. The part count keeps it distinct from the id of a file that contains the manifest's text.
    """
    text = " ".join([str(manifest["size"]), str(manifest["part_size"]), *manifest["parts"]])
    return f"{hashlib.sha256(text.encode()).hexdigest()}-{len(manifest['parts'])}.{manifest['format']}"
