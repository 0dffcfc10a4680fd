"""`ContrastiveSampler` batches related rows together, and never two rows that duplicate each other."""

import numpy as np
import pandas as pd
import pytest

import typicality
from samplers.factories import make_index
from typicality import ContrastiveSampler, Index, InputError

TOPIC_COUNT = 40


def make_texts(topics, rng):
    """One distinct text per entry of `topics`, drawn from that topic's vocabulary."""
    return [" ".join(f"w{topic}x{word}" for word in rng.choice(30, 8, replace=False)) for topic in topics]


def build_index(table, **options):
    return typicality.build(table, encoder="tfidf", embedding="none", **options)


def assert_valid_epoch(sampler, table, epoch=0):
    batches = [batch.indices for batch in sampler.batches(epoch)]
    assert len(batches) == len(sampler)
    assert sorted(np.concatenate(batches)) == list(range(len(table)))
    for rows in batches:
        texts = [text for row in table.to_numpy()[rows] for text in set(row)]
        assert len(set(texts)) == len(texts)


@pytest.fixture(scope="module")
def pairs():
    """Each anchor has three positives, and some positives are other rows' anchors."""
    rng = np.random.default_rng(0)
    topics = np.repeat(rng.integers(TOPIC_COUNT, size=700), 3)
    anchors = np.repeat(make_texts(topics[::3], rng), 3).tolist()
    positives = make_texts(topics, rng)
    positives[:100] = anchors[300:400]
    table = pd.DataFrame({"anchor": anchors, "positive": positives})
    return table, topics, build_index(table)


def test_batches_hold_related_rows(pairs):
    _, topics, index = pairs

    def count_topics(**options):
        return np.mean([len(set(topics[rows])) for rows in ContrastiveSampler(index, 32, **options)])

    assert count_topics() < 11
    assert count_topics(cluster_size=1) > 19  # shuffling gives 22


@pytest.mark.parametrize("batch_size", [1, 7, 32, 200])
def test_no_batch_repeats_a_text_in_any_column(pairs, batch_size):
    table, _, index = pairs
    for epoch in range(2):
        assert_valid_epoch(ContrastiveSampler(index, batch_size), table, epoch)


def test_subset_and_extension_keep_texts_apart(pairs):
    table, _, index = pairs
    rows = np.random.default_rng(0).permutation(len(table))[:900]
    assert_valid_epoch(ContrastiveSampler(index.subset(rows), 32), table.iloc[rows])
    new_rows = table[:300].assign(positive=table.positive[::-1][:300].to_numpy())
    extended = typicality.extend(index, new_rows)
    assert_valid_epoch(ContrastiveSampler(extended, 32), pd.concat([table, new_rows]))


def test_list_of_texts_with_as_many_copies_as_batches():
    texts = make_texts(np.arange(300) % 10, np.random.default_rng(0))
    texts += texts[:2] * 10
    index = build_index(texts)
    assert_valid_epoch(ContrastiveSampler(index, 30), pd.DataFrame({"text": texts}))
    with pytest.raises(InputError, match=r"occur in 11 rows.* 10 batches: lower batch_size"):
        ContrastiveSampler(index, 32)


@pytest.mark.parametrize("seed", range(20))
def test_random_keys_and_near_duplicates_never_share_a_batch(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(200, 400))
    base = make_index(row_count, seed=seed)
    hashes = rng.integers(0, row_count, size=(row_count, 2))
    distances = np.sort(rng.uniform(0.01, 1, base.neighbours.shape), axis=1)
    index = Index("keys", base.arrays | {"text_hashes": hashes, "distances": distances}, {})
    batches = list(ContrastiveSampler(index, int(rng.integers(2, 14)), seed))
    assert sorted(row for rows in batches for row in rows) == list(range(row_count))
    for rows in batches:
        keys = [key for row in rows for key in set(hashes[row]) - {0}]
        assert len(set(keys)) == len(keys)
        assert not set(rows) & set(index.neighbours[rows][distances[rows] <= 0.1])


def test_inseparable_near_duplicates_raise():
    base = make_index(16)
    index = Index("near", base.arrays | {"distances": np.full((16, 15), 0.05)}, {})
    with pytest.raises(InputError, match=r"duplicate_distance=0\.1"):
        list(ContrastiveSampler(index, 4))


def test_state_resumes_and_ranks_partition_each_batch(pairs):
    *_, index = pairs
    expected = [batch.indices for batch in ContrastiveSampler(index, 32, 5).batches(1)]
    source = ContrastiveSampler(index, 32, 5)
    source.seek(1, 9)
    samplers = [ContrastiveSampler(index, 32, 5).shard(rank, 2) for rank in range(2)]
    for sampler in samplers:
        sampler.load_state_dict(source.state_dict())
    for rows, first, second in zip(expected[9:], *samplers, strict=True):
        assert sorted(first + second) == sorted(rows)
    with pytest.raises(InputError, match="another cluster_size"):
        ContrastiveSampler(index, 32, 5, cluster_size=4).load_state_dict(source.state_dict())
