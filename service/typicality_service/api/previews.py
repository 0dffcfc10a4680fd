"""The start of a row's text, or its thumbnail. Previews are a stage, not an index array, so may be absent."""

import base64
import io
from contextlib import suppress

from fastapi.concurrency import run_in_threadpool

from typicality.core.labels import unpack_text
from typicality.core.types import Array
from typicality.errors import CorruptError, NotFoundError
from typicality_service.api.array_cache import ArrayCache
from typicality_service.store.array_store import Manifest
from typicality_service.store.store import Store


async def load_previews(cache: ArrayCache, store: Store, manifest: Manifest) -> Array | None:
    stage_key = manifest["info"]["kept"].get("preview", "none")
    with suppress(CorruptError, NotFoundError):
        if stage_manifest := await run_in_threadpool(store.stages.load_manifest, stage_key):
            return await cache.get_array(store.stages, stage_manifest, "preview")
    return None


def describe_preview(previews: Array | None, row: int) -> dict[str, str]:
    """Return the `text` or `image` field for `row`, or an empty dict if it has no preview."""
    if previews is None or row >= len(previews):
        return {}
    if previews.ndim == 2:
        return {"text": unpack_text(previews[row : row + 1]).item()}
    return {"image": _encode_png_url(previews[row])}


def _encode_png_url(pixels: Array) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
