"""The dimensionality reduction of a wide input preserves a column that indicates a subgroup."""

import numpy as np
import pandas as pd
import pytest

import typicality
from typicality_service.stages.indicators import find_indicator_columns

ROW_COUNT = 4000
RNG = np.random.default_rng(0)
CLUSTERS = RNG.integers(2, size=ROW_COUNT)
FEATURES = RNG.normal(size=(ROW_COUNT, 128)) + 0.4 * RNG.normal(size=(2, 128))[CLUSTERS]
IN_SUBGROUP = RNG.random(ROW_COUNT) < 0.05
TABLE = pd.DataFrame(FEATURES).add_prefix("x")
OTHER_CATEGORIES = {f"c{column}": RNG.choice(list("pqrs"), ROW_COUNT) for column in range(3)}
INPUTS = {
    "text": TABLE.assign(group=np.where(IN_SUBGROUP, "B", "A")),
    "boolean": TABLE.assign(group=IN_SUBGROUP),
    "among other categories": TABLE.assign(group=np.where(IN_SUBGROUP, "B", "A"), **OTHER_CATEGORIES),
    "array": np.column_stack([FEATURES, IN_SUBGROUP]),
}


@pytest.mark.parametrize("name", INPUTS)
def test_subgroup_rows_have_neighbours_in_the_subgroup(name):
    data = INPUTS[name]
    index = typicality.build(data, CLUSTERS ^ IN_SUBGROUP, embedding="none")
    assert IN_SUBGROUP[index.neighbours[IN_SUBGROUP]].mean() > 0.6  # chance: 0.05
    assert (CLUSTERS[index.neighbours] == CLUSTERS[:, None]).mean() > 0.95
    assert index.arrays["doubt"][IN_SUBGROUP].mean() < 0.05
    assert typicality.place(index, data[:100]).neighbours[:, 0].tolist() == list(range(100))


def test_mostly_binary_array_has_no_indicators():
    bag_of_words = np.random.default_rng(0).random((500, 100)) < 0.1
    assert len(find_indicator_columns(bag_of_words, is_table=False)) == 0
    assert len(find_indicator_columns(bag_of_words, is_table=True)) == 100
