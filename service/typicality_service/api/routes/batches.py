"""A static sampler's batches as NDJSON, for clients in other languages."""

import inspect
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

import typicality
from typicality.core.arrays import read_npy
from typicality.errors import InputError
from typicality.samplers.base import Sampler
from typicality_service.api.dependencies import LoadedIndex, ProjectStore
from typicality_service.store.store import Store
from typicality_service.store.uploads import UPLOAD_ID_PATTERN

router = APIRouter(prefix="/indexes", tags=["indexes"])
SamplerName = Literal[
    "stratified", "typicality", "uniform", "importance", "antithetic", "representative", "contrastive"
]
SAMPLER_CLASSES: dict[SamplerName, type[Sampler]] = {
    "stratified": typicality.StratifiedSampler,
    "typicality": typicality.TypicalitySampler,
    "uniform": typicality.UniformSampler,
    "importance": typicality.ImportanceSampler,
    "antithetic": typicality.AntitheticSampler,
    "representative": typicality.RepresentativeSampler,
    "contrastive": typicality.ContrastiveSampler,
}
MEDIA_TYPE = "application/x-ndjson"
CHUNK_BYTES = 2**18


@router.get(
    "/{reference}/batches", response_class=StreamingResponse, responses={200: {"content": {MEDIA_TYPE: {}}}}
)
def stream_batches(
    request: Request,
    store: ProjectStore,
    index: LoadedIndex,
    batch_size: Annotated[int, Query(ge=1, le=2**20)],
    sampler: SamplerName = "stratified",
    seed: int = 0,
    epoch: int = 0,
    step: int = 0,
    rank: int = 0,
    world_size: int = 1,
    options: Annotated[
        str, Query(description="The sampler's keyword arguments as JSON. Pass an array as an upload id.")
    ] = "{}",
) -> StreamingResponse:
    """Stream one epoch, starting at `step`. Each line has one batch's epoch, step, indices and weights."""
    # Ignoring a misspelt world_size would give every rank the same rows.
    unknown = request.query_params.keys() - inspect.signature(stream_batches).parameters.keys()
    if unknown:
        raise InputError(f"unknown parameter {', '.join(sorted(unknown))}")
    keywords = _parse_options(store, options)
    try:
        batch_sampler = SAMPLER_CLASSES[sampler](index, batch_size, seed, **keywords)
    except TypeError as error:
        raise InputError(f"invalid options for the {sampler} sampler: {error}") from error
    batch_sampler.shard(rank, world_size).seek(epoch, step)

    def iter_chunks() -> Iterator[str]:
        text = ""
        for batch_step, (indices, weights) in enumerate(batch_sampler.batches(), step):
            batch = {
                "epoch": epoch,
                "step": batch_step,
                "indices": indices.tolist(),
                "weights": weights.tolist(),
            }
            text += json.dumps(batch, separators=(",", ":")) + "\n"
            if len(text) > CHUNK_BYTES:
                yield text
                text = ""
        yield text

    chunks = iter_chunks()
    # Compute the first chunk before the headers are sent, so that a sampler's error sets the status code.
    return StreamingResponse(chain([next(chunks)], chunks), media_type=MEDIA_TYPE)


def _parse_options(store: Store, options: str) -> dict[str, Any]:
    try:
        keywords = {**json.loads(options)}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"options must be a JSON object: {error}") from error
    for name, value in keywords.items():
        if isinstance(value, str) and re.fullmatch(UPLOAD_ID_PATTERN, value):
            with store.uploads.open_upload(value) as path:
                keywords[name] = np.array(read_npy(path))
        elif isinstance(value, str) and name not in ("strata", "allocation"):
            # The sampler would open the string as a path on the server.
            raise InputError(f"the option {name} must be an upload id")
    return keywords
