"""Parameters of the tree of 2-means splits that orders the points, shared by all devices."""

import math

LEAF_SIZE = 4
SPLIT_ITERATIONS = 2
MIN_SIDE_FRACTION = 1 / 16  # bounds the tree's depth, and so the running time, for any data


def get_sample_size(node_size: int) -> int:
    """Return the number of a node's points that its split is fitted on."""
    return 2 + int(1.5 * math.sqrt(node_size))
