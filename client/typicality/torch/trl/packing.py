"""Pack each batch's rows when it is collated. TRL packs the dataset once, which would fix the batches."""

import heapq
from dataclasses import dataclass
from typing import Any

from typicality.torch.transformers.layout import TOKEN_ROWS_KEY, Collator, Segment, find_token_rows


@dataclass(frozen=True)
class PackingCollator:
    """Packs rows into sequences of at most `max_length` tokens, in the format of `trl.pack_dataset`.

    Attributes:
        collate: The collator of packed sequences.
        splits_rows: Whether a row longer than `max_length` is split into segments, rather than truncated.
        records_rows: Whether to add each token's row to the batch.
    """

    collate: Collator
    max_length: int
    splits_rows: bool
    records_rows: bool

    def __call__(self, items: list[Any]) -> Any:
        segments = []
        for row, item in enumerate(items):
            length = len(item["input_ids"])
            for start in range(0, length, self.max_length) if self.splits_rows else [0]:
                segments.append(Segment(row, start, min(start + self.max_length, length)))
        packs = pack_segments(segments, self.max_length)
        inputs = self.collate([_concatenate_segments(items, pack) for pack in packs])
        if self.records_rows:
            inputs[TOKEN_ROWS_KEY] = find_token_rows(inputs, packs)
        return inputs


def pack_segments(segments: list[Segment], max_length: int) -> list[list[Segment]]:
    """Distribute the segments over few packs of similar length, since the longest sets the batch's width."""
    segments = sorted(segments, key=lambda segment: -segment.length)
    pack_count = -(-sum(segment.length for segment in segments) // max_length)
    while True:
        packs: list[list[Segment]] = [[] for _ in range(pack_count)]
        heap = [(0, index) for index in range(pack_count)]  # (length, pack index)
        for segment in segments:
            length, index = heap[0]
            packs[index].append(segment)
            heapq.heapreplace(heap, (length + segment.length, index))
        if max(heap)[0] <= max_length:
            return packs
        pack_count += 1


def _concatenate_segments(items: list[Any], pack: list[Segment]) -> dict[str, list[int]]:
    columns: dict[str, list[int]] = {"input_ids": [], "labels": []}
    for name, column in columns.items():
        for row, start, stop in pack:
            values = items[row][name][start:stop]
            column += values if isinstance(values, list) else values.tolist()  # a formatted dataset's array
    return columns | {"seq_lengths": [segment.length for segment in pack]}
