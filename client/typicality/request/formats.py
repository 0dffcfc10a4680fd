"""Input file formats and their suffixes."""

import os
from pathlib import Path

from typicality.errors import InputError

TEXT_FORMATS = ("csv", "tsv", "txt", "jsonl", "ndjson", "json")
BINARY_FORMATS = ("npy", "npz", "safetensors", "parquet", "pq", "arrow", "tar", "tar.gz", "zip")
# Further suffixes of the text formats.
SUFFIX_ALIASES = {"psv": "csv", "tab": "tsv", "dat": "txt", "data": "txt"}
# Maps each file suffix to its format. The format of a compressed text file includes the compression.
FORMATS = {name: name for name in BINARY_FORMATS} | {
    suffix + compression: SUFFIX_ALIASES.get(suffix, suffix) + compression
    for suffix in (*TEXT_FORMATS, *SUFFIX_ALIASES)
    for compression in ("", ".gz", ".zst")
}
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")  # torchvision's
# The key in an Arrow schema's metadata of a JSON list of the columns that are not features by default.
HIDDEN_COLUMNS_KEY = b"typicality.hidden_columns"


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def detect_format(path: str | os.PathLike[str]) -> str:
    """Return the format of a file, from its suffix."""
    name = Path(path).name
    for suffix, format in FORMATS.items():
        if name.lower().endswith(f".{suffix}"):
            return format
    raise InputError(
        f"cannot detect the format of {name}: the file name must end in .npy, .npz, .safetensors, .parquet, "
        ".arrow, .csv, .tsv, .txt or .jsonl (the last four may add .gz or .zst), or in .tar or .zip "
        "for an archived directory"
    )
