"""A scatter plot of an index's embedding. matplotlib is optional, so it is imported on first use."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

from typicality.core.labels import encode_classes
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index.label_columns import compute_color_values
from typicality.index.queries import compute_high_fractions
from typicality.index.summary import MAX_LISTED_ITEMS

MAX_POINTS = 200_000  # more would only overplot
UNLABELLED_COLOR = "#dde2e7"

PlotColor = Literal["density", "split", "label"]


def plot_embedding(
    embedding: Array, arrays: Mapping[str, Array], label_names: list[str] | None, color: PlotColor, axes: Any
) -> Any:
    """Draw `embedding` on `axes`, or on a new figure, colored from the index's `arrays`. Return the axes."""
    if color not in get_args(PlotColor):
        raise InputError(f"color must be density, split or label, not {color!r}")
    if color == "label" and "labels" not in arrays:
        raise InputError("the index was built without labels")
    try:
        from matplotlib import colormaps, colors, pyplot
    except ImportError as error:
        raise InputError("plot needs matplotlib: install it") from error

    rows = np.random.default_rng(0).permutation(len(embedding))[:MAX_POINTS]
    x, y = embedding[rows].T
    axes = axes or pyplot.figure(figsize=(8, 7), layout="constrained").subplots()
    axes.set(xticks=[], yticks=[], aspect="equal")
    style = {"s": float(np.clip(30_000 / len(rows), 0.3, 20)), "linewidths": 0, "rasterized": True}
    classes = encode_classes(arrays["labels"]) if color == "label" else None
    if color == "split":
        groups = np.isin(rows, arrays["high"]).astype(int)
        group_names = ["L", "H"]
        palette = np.array(["#9aa5b1", "#d9480f"])
    elif classes is not None:
        groups = classes[rows]
        group_names = list(compute_high_fractions(arrays["labels"], label_names, arrays["high"]))
        colormap = colormaps["tab10" if len(group_names) <= 10 else "tab20"]
        palette = colormap(np.arange(len(group_names)) % 20)
        if (classes < 0).any():  # -1 selects the last color
            group_names.append("unlabelled")
            palette = np.vstack([palette, colors.to_rgba(UNLABELLED_COLOR)])
    else:
        values = arrays["density"] if color == "density" else compute_color_values(arrays["labels"])
        colormap = pyplot.get_cmap().with_extremes(bad=UNLABELLED_COLOR)
        points = axes.scatter(x, y, c=values[rows], cmap=colormap, plotnonfinite=True, **style)
        axes.figure.colorbar(points, ax=axes, label=color, shrink=0.7)
        return axes
    axes.scatter(x, y, c=palette[groups], **style)
    if len(group_names) <= MAX_LISTED_ITEMS:
        _add_legend(axes, group_names, palette)
    return axes


def _add_legend(axes: Any, names: list[str], palette: Array) -> None:
    handles = [axes.scatter([], [], color=color) for color in palette]
    labels = [f"{name!s:.30}" for name in names]
    legend = axes.legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5))
    for text in legend.get_texts():
        text.set_parse_math(False)  # matplotlib would parse a label with two $ as mathtext
