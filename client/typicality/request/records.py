"""Write tables and lists of records as files. A library is imported only if the data needs it."""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from typicality.core.arrays import as_array, to_python_value
from typicality.errors import InputError, TypicalityError

CHANNEL_COUNTS = (1, 3, 4)
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
ARRAY_MODES = ("L", "RGB")  # the image modes whose array is the visible pixels
ROW_GROUP_BYTES = 2**26


@contextmanager
def translate_table_errors() -> Iterator[None]:
    try:
        yield
    except TypicalityError, MemoryError:
        raise
    except ImportError as error:
        raise InputError(f"this input needs a library that is not installed: {error}") from error
    except Exception as error:  # each library has its own exception types, as for a column of mixed objects
        raise InputError(f"the table cannot be read: {error}") from error


def write_table(table: Any, libraries: set[str], path: Path) -> Path:
    """Write a pandas, Polars or Arrow table as Parquet. `libraries` are the packages that define its type."""
    with translate_table_errors():
        if "polars" in libraries:
            table.write_parquet(path)
            return path
        import pyarrow as pa
        import pyarrow.parquet as pq

        if "pandas" in libraries:
            table = table.rename(columns=str)
            for name, dtype in table.dtypes.items():
                if hasattr(getattr(dtype, "categories", None), "left"):  # the intervals of pandas.cut
                    table[name] = table[name].cat.rename_categories(str)
            table = pa.Table.from_pandas(table, preserve_index=any(table.index.names))
        table = pa.table(table)
        pq.write_table(table, path, max(1, ROW_GROUP_BYTES * len(table) // max(table.nbytes, 1)))
    return path


def write_records(records: Sequence[Mapping[Any, Any]], directory: Path, *, encode_images: bool) -> Path:
    """Write `records` as JSON Lines, or with `encode_images` as Parquet if a field holds images or bytes."""
    names = list(dict.fromkeys(name for record in records for name in record))
    columns = {name: [record.get(name) for record in records] for name in names} if encode_images else {}
    image_names = [name for name, cells in columns.items() if _holds_files(cells) or are_mixed_images(cells)]
    if not image_names:
        with (directory / "records.jsonl").open("w", encoding="ascii", newline="") as file:
            for record in records:
                print(json.dumps(to_python_value(record), default=_to_json_value), file=file)
        return directory / "records.jsonl"
    with translate_table_errors():
        import pyarrow as pa

        table = pa.table(
            {
                str(name): list(map(_encode_image if name in image_names else to_python_value, cells))
                for name, cells in columns.items()
            }
        )
    return write_table(table, set(), directory / "records.parquet")


def are_mixed_images(cells: Sequence[Any]) -> bool:
    """Whether `cells` are images that do not stack into one array of pixels."""
    images = [cell for cell in cells if cell is not None]
    if images and all(map(_is_pil_image, images)):
        layouts = {(image.size, image.mode) for image in images}
        return len(layouts) > 1 or len(images) < len(cells) or images[0].mode not in ARRAY_MODES
    return all(map(_is_image_array, images)) and len({tuple(image.shape) for image in images}) > 1


def _holds_files(cells: Sequence[Any]) -> bool:
    """Whether the first value is a PIL image, bytes, a `{bytes, path}` record, or a list of them."""
    for cell in cells:
        if isinstance(cell, list | tuple) and len(cell):
            return _holds_files(cell[:1])
        if isinstance(cell, Mapping):
            return isinstance(cell.get("bytes"), bytes)
        is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
        if not is_missing and not isinstance(cell, list | tuple):
            return isinstance(cell, bytes) or _is_pil_image(cell)
    return False


def _is_pil_image(value: Any) -> bool:
    return hasattr(value, "getbands")


def _is_image_array(value: Any) -> bool:
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if len(shape) == 3:
        return shape[0] in CHANNEL_COUNTS or shape[2] in CHANNEL_COUNTS
    return len(shape) == 2 and str(value.dtype).endswith("uint8")  # other matrices may be sequences


def _encode_image(value: Any) -> Any:
    """Return the bytes of a lossless image file. A value that is not an image is converted as in a record."""
    if isinstance(value, list | tuple):
        return list(map(_encode_image, value))
    if _is_image_array(value):
        value = _to_pil_image(value)
    if not _is_pil_image(value):
        return to_python_value(value)
    file = io.BytesIO()
    value.save(file, "PNG" if value.mode in PNG_MODES else "TIFF", compress_level=1, exif=value.getexif())
    return file.getvalue()


def _to_pil_image(value: Any) -> Any:
    from PIL import Image

    pixels = np.atleast_3d(as_array(value, "an image"))
    is_tensor = hasattr(value, "detach") and value.ndim == 3  # torch has channels first
    if pixels.shape[2] not in CHANNEL_COUNTS or (is_tensor and pixels.shape[0] in CHANNEL_COUNTS):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.dtype != np.uint8:
        if not np.isfinite(pixels).all():
            raise InputError("an image has NaN or infinity")
        low, high = float(pixels.min()), float(pixels.max())
        low, high = (0.0, 1.0) if low >= 0 and high <= 1 else (low, high)
        pixels = np.rint((pixels - low) * (255 / (high - low or 1))).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _to_json_value(value: object) -> object:
    if isinstance(value, set):
        return sorted(value, key=str)
    array = as_array(value, "a record's value")
    return array.tolist() if array.dtype.kind in "biuf" else str(value)
