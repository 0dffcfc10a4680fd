"""The parameters of a build, validated here for Python, the REST API and the command line."""

from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

from typicality.core.validation import check_flag, check_integer, check_number
from typicality.errors import InputError


@dataclass(frozen=True)
class BuildParams:
    """How to build an index. Each field is a keyword argument of `build`.

    "tsne" is the built-in t-SNE, and "opentsne" and "umap" run those libraries on the same neighbour graph.
    Only the KDE and plots need an embedding.

    Attributes:
        embedding: The algorithm for the 2-D embedding. "none" skips it, and implies density="knn".
        density: A Gaussian KDE on the embedding, or closeness to the nearest neighbours in feature space.
        gamma: The fraction of rows, densest first, that form the high-density set H. Above 0 and below 1.
        per_class: Select that fraction within each class.
        perplexity: The effective number of neighbours, from 1 to 500. Lowered for small datasets.
        bandwidth: The KDE's kernel width relative to the embedding's standard deviation, from 0.01 to 10.
            Defaults to Scott's rule.
        metric: The distance between rows.
        scale: Whether to standardize each column. "auto" does so for tables, not for pixels or embeddings.
        quality: "fast" takes about 60% of the time, and gives a slightly worse embedding.
        device: The device that runs the build.
        seed: The seed of every random choice.
        task: What the labels are. "auto" infers it from them, and `info["task"]` has the result.

    Raises:
        InputError: A value has the wrong type or is out of range.

    Example:
        >>> BuildParams(embedding="none").density
        'knn'
    """

    embedding: Literal["tsne", "opentsne", "umap", "none"] = "tsne"
    density: Literal["kde", "knn"] = "kde"
    gamma: float = 0.5
    per_class: bool = False
    perplexity: float = 30.0
    bandwidth: float | None = None
    metric: Literal["euclidean", "cosine"] = "euclidean"
    scale: Literal["auto", "standard", "none"] = "auto"
    quality: Literal["standard", "fast"] = "standard"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: int = 0
    task: Literal["auto", "classification", "regression", "multilabel"] = "auto"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            choices = get_args(field.type)
            if get_origin(field.type) is Literal and not (isinstance(value, str) and value in choices):
                raise InputError(f"{field.name} must be one of {', '.join(choices)}, not {value!r}")
        # Convert to built-in types, so that 30, 30.0 and np.int64(30) give the same index id. The dataclass
        # is frozen, so the values are assigned through vars().
        vars(self).update(
            gamma=check_number("gamma", self.gamma, 0, 1, inclusive=False),
            perplexity=check_number("perplexity", self.perplexity, 1, 500),
            seed=check_integer("seed", self.seed, 0),
            per_class=check_flag("per_class", self.per_class),
            density="knn" if self.embedding == "none" else self.density,
        )
        if self.bandwidth is not None:
            vars(self).update(bandwidth=check_number("bandwidth", self.bandwidth, 0.01, 10))
