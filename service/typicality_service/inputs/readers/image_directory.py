"""Take the classes of images from their directories."""

import posixpath
from collections.abc import Collection, Sequence

from typicality.request.splits import is_split_name


def find_classes(
    paths: Sequence[str], known_classes: Collection[str], *, skip_splits: bool
) -> list[str] | None:
    """Return each image's top directory, or "" if it has none. Return None if no image has one.

    With `skip_splits`, the classes are below a split's directory that contains all the images, unless its
    name is in `known_classes`.
    """
    directories = {posixpath.dirname(path) for path in paths}
    common_names = [] if "" in directories else posixpath.commonpath(directories).split("/")
    depth = 0
    if skip_splits and common_names and common_names[0] not in known_classes:
        depth = max((depth for depth, name in enumerate(common_names, 1) if is_split_name(name)), default=0)
    classes = ["".join(path.split("/")[:-1][depth : depth + 1]) for path in paths]
    return classes if any(classes) else None
