"""An encoder's results by row content, so that a build encodes only the rows that no earlier build did.

The cache is a set of segments in the stage store. No index pins them, so garbage collection expires them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched

import numpy as np

from typicality.core.hashing import digest_array, digest_json
from typicality.core.types import Array
from typicality.errors import CorruptError, InputError, NotFoundError
from typicality_service.inputs.encoders.context import EncoderContext
from typicality_service.inputs.scratch import allocate_array
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.store.array_store import ArrayStore

KEY_BYTES = 16
SEGMENT_ROWS = 16_384  # also the most work that an interrupted build loses

# Arrays by name, with one entry per row.
type RowArrays = dict[str, Array]


def encode_with_cache(
    row_digests: Sequence[bytes],
    encode: Callable[[list[int]], Iterable[RowArrays]],
    spec: ColumnSpec,
    context: EncoderContext,
    progress: Callable[[float], None],
) -> RowArrays:
    """Return the results for all rows. Rows with equal digests are encoded once, and get equal results.

    `encode` takes ascending row indices, and yields the results of consecutive batches of them.
    """
    keys = np.array(row_digests, f"V{KEY_BYTES}")
    distinct_keys, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    results: RowArrays = {}
    is_missing = np.ones(len(distinct_keys), bool)

    def store_results(rows: Array, arrays: RowArrays) -> None:
        for name, array in arrays.items():
            if name not in results:
                shape = (len(keys), *array.shape[1:])
                results[name] = allocate_array(shape, array.dtype, context.limits, context.scratch_directory)
            if array.shape[1:] != results[name].shape[1:]:
                raise InputError("the encoder returned vectors of different widths for different batches")
            results[name][rows] = array
        is_missing[inverse[rows]] = False
        progress(1 - np.count_nonzero(is_missing) / len(is_missing))

    cache = _open_cache(spec, context)
    if cache:
        for positions, arrays in cache.read_segments(distinct_keys, is_missing):
            store_results(first_rows[positions], arrays)
    missing_rows = np.sort(first_rows[is_missing])
    done_count = saved_count = 0
    for arrays in encode(missing_rows.tolist()):
        batch_rows = missing_rows[done_count : done_count + len(arrays["vectors"])]
        store_results(batch_rows, arrays)
        done_count += len(batch_rows)
        if cache and done_count >= min(saved_count + SEGMENT_ROWS, len(missing_rows)):
            rows = missing_rows[saved_count:done_count]
            cache.write_segment(keys[rows], {name: array[rows] for name, array in results.items()})
            saved_count = done_count
    source_rows = first_rows[inverse]
    for batch in batched(np.flatnonzero(source_rows != np.arange(len(keys))), SEGMENT_ROWS, strict=False):
        for array in results.values():
            array[list(batch)] = array[source_rows[list(batch)]]
    return results


@dataclass(frozen=True)
class _SegmentCache:
    array_store: ArrayStore
    prefix: str

    def read_segments(self, sorted_keys: Array, is_missing: Array) -> Iterator[tuple[Array, RowArrays]]:
        """Yield positions in `sorted_keys` for which `is_missing` is still set, and their results."""
        store = self.array_store
        for name in store.object_store.list_names(store.prefix):
            if not name.startswith(self.prefix) or not is_missing.any():
                continue
            with suppress(CorruptError, NotFoundError):  # its rows are encoded again
                manifest = store.load_manifest(name)
                if manifest is None:
                    continue
                keys = store.read_array(manifest, "keys").view(sorted_keys.dtype).ravel()
                positions = np.searchsorted(sorted_keys, keys) % len(sorted_keys)
                is_hit = (sorted_keys[positions] == keys) & is_missing[positions]
                if is_hit.any():
                    store.touch(manifest)
                    names = manifest["arrays"].keys() - {"keys"}
                    yield (
                        positions[is_hit],
                        {name: store.read_array(manifest, name)[is_hit] for name in names},
                    )

    def write_segment(self, keys: Array, arrays: RowArrays) -> None:
        key_bytes = keys.view(np.uint8).reshape(len(keys), KEY_BYTES)
        self.array_store.save_arrays(self.prefix + digest_array(key_bytes), arrays | {"keys": key_bytes}, {})


def _open_cache(spec: ColumnSpec, context: EncoderContext) -> _SegmentCache | None:
    """Only a build with a pretrained model uses the cache. Each call of `place` would add a segment."""
    array_store = context.stage_context.array_store
    if array_store is None or spec.revision is None or context.base_stages is not None:
        return None
    return _SegmentCache(array_store, f"rows-{digest_json(context.get_encoder_settings(spec))}-")
