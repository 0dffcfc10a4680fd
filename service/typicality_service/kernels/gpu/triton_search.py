# mypy: ignore-errors
"""The Triton kernel of `BucketSearch`."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["list_count"])
def scan_lists(
    queries, query_order, tile_to_list, tile_starts, query_ends,
    points, offsets, centers, nearest_lists, probe_counts,
    scores, indices, list_count, column_count,
    BLOCK_QUERIES: tl.constexpr, BLOCK_CANDIDATES: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Fill one shard of the buckets for one tile of a list's queries.

    The concatenated probed lists form a stream of candidates. The stream is split into panels of
    BLOCK_CANDIDATES, which are assigned to the shards round-robin. Each lane retains its lowest score.
    """
    tile = tl.program_id(0)
    shard = tl.program_id(1)
    shard_count = tl.num_programs(1)
    list_index = tl.load(tile_to_list + tile)
    query_rank = tl.load(tile_starts + tile) + tl.arange(0, BLOCK_QUERIES)
    query_mask = query_rank < tl.load(query_ends + list_index)
    query = tl.load(query_order + query_rank, query_mask, 0)
    column = tl.arange(0, BLOCK_COLUMNS)
    lane = tl.arange(0, BLOCK_CANDIDATES)
    column_mask = (column < column_count)[None, :]
    center = tl.load(centers + list_index * column_count + column[None, :], column_mask, 0.0)
    query_tile = tl.load(queries + query[:, None] * column_count + column[None, :], column_mask, 0.0)
    query_tile = -2.0 * (query_tile - center)

    best_scores = tl.full((BLOCK_QUERIES, BLOCK_CANDIDATES), float("inf"), tl.float32)
    best_indices = tl.zeros((BLOCK_QUERIES, BLOCK_CANDIDATES), tl.int32)
    probe_count = tl.load(probe_counts + list_index)
    probe = 0
    stream_start = 0  # of the list being probed
    panel = shard
    while probe < probe_count:
        probed_list = tl.load(nearest_lists + list_index * list_count + probe)
        first_point = tl.load(offsets + probed_list).to(tl.int32)
        stream_end = stream_start + (tl.load(offsets + probed_list + 1).to(tl.int32) - first_point)
        while panel * BLOCK_CANDIDATES < stream_end:
            stream_index = panel * BLOCK_CANDIDATES + lane
            point_mask = (stream_index >= stream_start) & (stream_index < stream_end)
            point_index = tl.where(point_mask, first_point + (stream_index - stream_start), 0)
            pointers = points + point_index.to(tl.int64)[:, None] * column_count + column[None, :]
            point_tile = tl.load(pointers, column_mask, 0.0) - center
            squared_norms = tl.where(point_mask, tl.sum(point_tile * point_tile, 1), float("inf"))
            score = tl.dot(query_tile, tl.trans(point_tile), input_precision="tf32") + squared_norms[None, :]
            best_indices = tl.where(score < best_scores, point_index[None, :], best_indices)
            best_scores = tl.minimum(score, best_scores)
            panel += shard_count
        # A panel that extends past the end of this list is visited again for the next list.
        is_unfinished = (panel >= shard_count) & ((panel - shard_count + 1) * BLOCK_CANDIDATES > stream_end)
        panel = tl.where(is_unfinished, panel - shard_count, panel)
        stream_start = stream_end
        probe += 1
    out_index = query[:, None] * (shard_count * BLOCK_CANDIDATES) + (shard * BLOCK_CANDIDATES + lane)[None, :]
    tl.store(scores + out_index, best_scores, query_mask[:, None])
    tl.store(indices + out_index, best_indices, query_mask[:, None])
