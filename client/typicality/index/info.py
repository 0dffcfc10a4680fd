"""The types of `Index.info`. It is stored and sent as JSON, so every key here is part of the formats."""

from typing import Any, Literal, NotRequired, TypedDict


class StageInfo(TypedDict):
    """What every cached stage records.

    Attributes:
        key: The stage's cache key in the store.
        cached: Whether the build read the result from the store.
        seconds: The time that computing the result took, excluding the stages that it depends on.
    """

    key: str
    cached: bool
    seconds: float


class ReduceStageInfo(StageInfo):
    """Scaling, dimensionality reduction and merging of duplicate rows.

    Attributes:
        scale: The scaling that was applied, with `scale="auto"` resolved.
        columns: The number of dimensions after reduction.
        distinct: The number of distinct rows.
    """

    scale: str
    columns: int
    distinct: int


class SearchInfo(TypedDict):
    """One nearest-neighbour search.

    Attributes:
        search: "exact", or "ivf" for an approximate search of inverted lists.
        recall: The fraction of the true neighbours that it found, estimated on a sample.
        lists: The number of inverted lists, for "ivf".
        probes: The number of lists scanned per query, for "ivf".
    """

    search: Literal["exact", "ivf"]
    recall: float
    lists: NotRequired[int]
    probes: NotRequired[int]


class NeighboursStageInfo(StageInfo, SearchInfo):
    """The neighbour graph. The keys of `SearchInfo` describe the search among the landmarks.

    Attributes:
        k: The number of neighbours per landmark.
        landmarks: The number of distinct rows that the embedding is fitted to.
        usual_reach: The typical distance to a row's neighbours, and the unit of `arrays["distances"]`.
        outer: The search for the nearest landmarks of the remaining rows, if there are any.
    """

    k: int
    landmarks: int
    usual_reach: float
    outer: NotRequired[SearchInfo]


class EmbedStageInfo(StageInfo):
    """The 2-D embedding. `QualityInfo` describes the keys."""

    kl: NotRequired[float]
    neighbours_kept: NotRequired[float]


class DensityStageInfo(StageInfo):
    """The kernel density estimate.

    Attributes:
        bandwidth: The kernel width, as a multiple of the embedding's standard deviation.
    """

    bandwidth: float


class StratificationInfo(TypedDict):
    """The arrays that the samplers use.

    Attributes:
        strata: The number of strata.
        agreement: The mean of `Index.agreement`, if there are labels.
        wrong_labels: The estimated fraction of wrong labels, if the labels are classes.
    """

    strata: int
    agreement: NotRequired[float]
    wrong_labels: NotRequired[float]


class StagesInfo(TypedDict, total=False):
    """The metadata of each stage. "embed" needs an embedding, "density" a KDE, and "reference" labels."""

    reduce: ReduceStageInfo
    neighbours: NeighboursStageInfo
    embed: EmbedStageInfo
    density: DensityStageInfo
    order: StageInfo
    reference: StageInfo
    guide: StratificationInfo


class QualityInfo(TypedDict):
    """Quality metrics of a build. A metric is None if the build did not measure it.

    Attributes:
        recall: The lowest recall of the nearest-neighbour searches.
        kl: The Kullback-Leibler divergence of the t-SNE embedding.
        neighbours_kept: The fraction of nearest neighbours that the embedding preserves.
        density_agreement: The rank correlation between the KDE and the k-NN density.
    """

    recall: float
    kl: float | None
    neighbours_kept: float | None
    density_agreement: float | None


class InputInfo(TypedDict, total=False):
    """How the input was read. New rows are read in the same way.

    Attributes:
        fields: One serialized column spec per input column. Each has a "name" and a "kind".
        encoders: The names of the encoders that the columns use.
        read: The read settings that new rows inherit.
        version: The version of the rules that select and order files, if it is above 1.
        warnings: What the conversion of the input left out.
        label_field: The position of the label in a dataset's items, if they are not pairs.
    """

    fields: list[dict[str, Any]]
    encoders: list[str]
    read: dict[str, Any]
    version: int
    warnings: list[str]
    label_field: int


class DeviceInfo(TypedDict):
    """Where a build ran.

    Attributes:
        device: "cpu" or "cuda".
        built_by: The name of the kernel backend.
        device_note: Why the device differs from the preferred one, if it does.
    """

    device: str
    built_by: str
    device_note: NotRequired[str]


class BuildInfo(DeviceInfo):
    """The part of `IndexInfo` that is known once the stages have run.

    Attributes:
        features: The number of features per row, after encoding.
        data: The digest of the data, labels and ids.
        created: The time of the build, in ISO 8601.
        input: How the input was read.
        stages: The metadata of each stage.
        kept: The cache keys of the stages that the index pins against garbage collection, by role.
        base: The id of the index that `extend` added rows to, if any.
    """

    features: int
    data: str
    created: str
    input: InputInfo
    stages: StagesInfo
    kept: dict[str, str]
    base: NotRequired[str]


class IndexInfo(BuildInfo):
    """What an index was built from, and how. It also has the keys of `BuildInfo` and `DeviceInfo`.

    A subset keeps its parent's values, except "rows", "high", "classes", "unlabelled", "label_names" and
    `stages["guide"]`.

    Attributes:
        rows: The number of rows.
        distinct: The number of distinct rows.
        high: The number of rows in H.
        scale: The scaling that was applied, with `scale="auto"` resolved.
        params: The fields of the `BuildParams`.
        quality: The quality metrics.
        warnings: The build's warnings about the input.
        classes: The fraction of each class's rows that are in H, by label.
        task: "classification", "regression" or "multilabel", if there are labels. See also `Index.task`.
        unlabelled: The number of rows whose label is missing, if there are any.
        label_names: The names of the classes, if they have any. `arrays["labels"]` indexes this list, or for
            the task "multilabel" has one column per name.
        subset_of: The id of the index that `subset` or `align` was called on, if any.
    """

    rows: int
    distinct: int
    high: int
    scale: str
    params: dict[str, Any]
    quality: QualityInfo
    warnings: list[str]
    classes: dict[str, float]
    task: NotRequired[str]
    unlabelled: NotRequired[int]
    label_names: NotRequired[list[str]]
    subset_of: NotRequired[str]
