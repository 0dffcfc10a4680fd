"""Encode texts as vectors, with a model, a user's function, or TF-IDF and a truncated SVD."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
from scipy import sparse

from typicality.core.hashing import digest_json
from typicality.core.labels import pack_text, unpack_text
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.request.read_options import FUNCTION_ENCODER
from typicality_service.inputs.cells import UNSPACED_SCRIPT_RANGES
from typicality_service.inputs.encoders import pretrained
from typicality_service.inputs.encoders.context import EncoderContext
from typicality_service.inputs.encoders.replicas import Devices
from typicality_service.inputs.encoders.row_cache import RowArrays, encode_with_cache
from typicality_service.inputs.encoders.selection import resolve_encoder
from typicality_service.inputs.encoders.sparse import fit_sparse_projection, project_sparse
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.inputs.thumbnails import MAX_PREVIEW_BYTES
from typicality_service.stage_cache import StageResult

BATCH_SIZE = 512
MIN_BATCH_SIZE = 32
BATCH_CHARACTERS = 2**16
MIN_BATCH_CHARACTERS = 2**9
MAX_PREVIEW_CHARACTERS = 200
PROBE_COUNT = 8
MAX_PROBE_DISTANCE = 0.045  # a cosine of 0.999, which allows for rounding on another device
# In scripts that are written without spaces, each character is a token.
TOKEN_PATTERN = f"[{UNSPACED_SCRIPT_RANGES}]|[^\\W{UNSPACED_SCRIPT_RANGES}]+"


def encode_texts(texts: list[str], spec: ColumnSpec, context: EncoderContext) -> tuple[ColumnSpec, Array]:
    """Return the fitted spec and one vector per text."""
    had_revision = spec.revision is not None
    spec = resolve_encoder(spec, context)
    if spec.encoder != "tfidf" and not had_revision:
        _check_stored_vectors(spec, context)
    texts = [" ".join(text.split()) for text in texts]  # line endings differ between exports of one table
    stage = context.create_stage(spec, digest_json(texts), partial(_compute_stage, texts, spec, context))
    vectors = stage["vectors"]
    spec = replace(spec, truncated=stage.get_metadata()["truncated"])
    if spec.encoder == "tfidf":
        spec = replace(spec, model=spec.model or stage.key)
    return spec, vectors


def _compute_stage(
    texts: list[str], spec: ColumnSpec, context: EncoderContext, progress: Callable[[float], None]
) -> StageResult:
    progress(0)
    model: dict[str, Array] = {}
    if spec.encoder == "tfidf":
        model, vectors = _encode_with_tfidf(texts, spec, context, progress)
        truncated_count = 0
    else:
        vectors, truncated_count = _encode_with_model(texts, spec, context, progress)
    preview_length = _get_preview_length(len(texts))
    preview = pack_text(np.array([text[:preview_length] for text in texts]))
    return model | {"vectors": vectors, "preview": preview}, {"truncated": truncated_count}


def _encode_with_model(
    texts: list[str], spec: ColumnSpec, context: EncoderContext, progress: Callable[[float], None]
) -> tuple[Array, int]:
    """Return the vectors, and the number of truncated texts."""
    order = np.argsort([-len(text) for text in texts], kind="stable")  # a batch's lengths are then similar
    sorted_texts = [texts[row] for row in order]
    is_function = spec.encoder == FUNCTION_ENCODER
    map_batches = map if is_function else context.get_batch_map(spec)

    def encode_rows(rows: list[int]) -> Iterator[RowArrays]:
        return map_batches(
            _bind_model(spec, context), _split_texts([sorted_texts[row] for row in rows], spec)
        )

    digests = [hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in sorted_texts]
    results = encode_with_cache(digests, encode_rows, spec, context, progress)
    return results["vectors"][np.argsort(order)], int(results["is_truncated"].sum())


def _split_texts(texts: list[str], spec: ColumnSpec) -> Iterator[list[str]]:
    """Yield batches of the `texts`, which are sorted by descending length, for the cores to share.

    In int8 a small batch is as efficient as a large one, so the last batches shrink and no core waits long.
    """
    start = 0
    remaining_characters = sum(map(len, texts))
    while start < len(texts):
        if spec.precision == "int8":
            characters = np.clip(remaining_characters // 32, MIN_BATCH_CHARACTERS, BATCH_CHARACTERS)
            size = 1 + characters // (1 + len(texts[start]))
        else:
            size = max(MIN_BATCH_SIZE, BATCH_CHARACTERS // (1 + len(texts[start])))
        batch = texts[start : start + min(size, BATCH_SIZE)]
        yield batch
        start += len(batch)
        remaining_characters -= sum(map(len, batch))


def _bind_model(spec: ColumnSpec, context: EncoderContext) -> Callable[[list[str]], RowArrays]:
    if spec.encoder == FUNCTION_ENCODER:
        return lambda texts: {
            "vectors": context.call_function(texts),
            "is_truncated": np.zeros(len(texts), bool),
        }
    return partial(_embed_batch, spec, context.get_devices(spec))


def _embed_batch(spec: ColumnSpec, devices: Devices, texts: list[str]) -> RowArrays:
    vectors, is_truncated = pretrained.embed_texts(spec, devices, texts)
    return {"vectors": vectors, "is_truncated": is_truncated}


def _get_preview_length(row_count: int) -> int:
    return max(16, min(MAX_PREVIEW_CHARACTERS, MAX_PREVIEW_BYTES // row_count))


def _check_stored_vectors(spec: ColumnSpec, context: EncoderContext) -> None:
    """For a base that recorded no revision, check that the encoder reproduces vectors that it stored.

    Only texts that are not truncated in the stored preview can be encoded again.
    """
    if context.base_stages is None:
        return
    for name in context.base_stages.names:
        if not name.startswith("encode-"):
            continue
        stored = context.base_stages.load(name)
        if stored["preview"].ndim != 2:  # thumbnails of an image column
            continue
        texts = unpack_text(stored["preview"])
        rows = np.flatnonzero(np.strings.str_len(texts) < _get_preview_length(len(texts)))[:PROBE_COUNT]
        if not len(rows):
            continue
        expected = pretrained.normalize_rows(stored["vectors"][rows])
        vectors = pretrained.normalize_rows(_bind_model(spec, context)(texts[rows].tolist())["vectors"])
        if (
            vectors.shape != expected.shape
            or np.median(np.linalg.norm(vectors - expected, axis=1)) > MAX_PROBE_DISTANCE
        ):
            raise InputError(
                f"the encoder {spec.encoder} was modified since it encoded the index's rows; "
                "restore its weights, or build a new index"
            )
        return


def _encode_with_tfidf(
    texts: list[str], spec: ColumnSpec, context: EncoderContext, progress: Callable[[float], None]
) -> tuple[dict[str, Array], Array]:
    """Return the projection and the unit vectors. Equal texts count once in the fit."""
    distinct_texts = sorted(dict.fromkeys(texts), key=len)
    index_by_text = {text: index for index, text in enumerate(distinct_texts)}
    batches = list(batched(distinct_texts, BATCH_SIZE, strict=False))
    token_counts = []
    for counts in context.stage_context.kernels.map_distributed(_count_tokens, batches):
        token_counts.append(counts)
        progress(len(token_counts) / len(batches))
    model, vectors = _project_counts(sparse.vstack(token_counts, format="csr"), spec, context)
    return model, vectors[[index_by_text[text] for text in texts]]


def _count_tokens(texts: Iterable[str]) -> sparse.csr_array:
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        token_pattern=TOKEN_PATTERN, n_features=2**22, alternate_sign=False, norm=None
    )
    return vectorizer.transform(texts)


def _project_counts(
    counts: sparse.csr_array, spec: ColumnSpec, context: EncoderContext
) -> tuple[dict[str, Array], Array]:
    """Return the projection and the unit vectors. `counts` is overwritten with sublinear term frequencies."""
    counts.data = 1 + np.log(counts.data)
    model = context.load_fitted_model(spec)
    if model is None:
        tokens, document_frequencies = np.unique(counts.indices, return_counts=True)
        # A token in a single text adds no similarity, so it is dropped unless no token is shared.
        is_used = document_frequencies >= min(2, int(document_frequencies.max(initial=0)))
        idf = 1 + np.log(counts.shape[0] / document_frequencies[is_used])
        model = fit_sparse_projection(counts, tokens[is_used], idf, normalize=True)
    vectors = project_sparse(counts, model, normalize=True)
    return model, vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
