"""The typed stage results keep the array names of the store's format."""

import pytest

from typicality_service.stages import results

STORED_NAMES = {
    results.ReduceArrays: ["points", "hashes", "point", "centre", "factor", "shift", "axes"],
    results.NeighbourArrays: [
        *("neighbours", "distances", "links", "lengths"),
        *("node", "closeness", "near", "gaps"),
    ],
    results.EmbedArrays: ["embedding"],
    results.DensityArrays: ["density"],
    results.OrderArrays: ["order", "leverage"],
}


@pytest.mark.parametrize("arrays_type", STORED_NAMES)
def test_fields_round_trip_through_stored_names(arrays_type):
    stored = {name: index for index, name in enumerate(STORED_NAMES[arrays_type])}
    arrays = results.from_stored_arrays(arrays_type, stored)
    assert list(arrays) == list(range(len(stored)))
    assert results.to_stored_arrays(arrays) == stored
