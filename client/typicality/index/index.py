"""`Index`: the result of a build, and the input of every sampler."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.hashing import digest_arrays
from typicality.core.labels import Task, decode_labels, decode_rows, get_task
from typicality.core.strings import make_string_array, unpack_terminated
from typicality.core.types import Array
from typicality.core.validation import check_integer, check_number
from typicality.errors import InputError
from typicality.index import queries
from typicality.index.duplicates import label_duplicates, split_groups
from typicality.index.export import export_columns
from typicality.index.info import IndexInfo
from typicality.index.label_errors import find_label_errors
from typicality.index.partition import partition_rows
from typicality.index.plotting import PlotColor, plot_embedding
from typicality.index.selection import select_rows_to_label
from typicality.index.serialization import SavedIndex, read_index_file, write_index_file
from typicality.index.subset import create_subset, find_rows_by_id
from typicality.index.summary import format_summary_html, summarize_index


class Index:
    """An immutable index of one dataset. Row i of each per-row array describes row i of the dataset.

    `typicality.build`, `typicality.fetch`, `Client` and `Index.load` return one. The index splits the rows
    into H, the fraction `gamma` with the highest density, and L, the rest.

    Attributes:
        id: A hash of the data, labels and parameters that the index was built from.
        info: The row and feature counts, the parameters, and each stage's metadata, as an `IndexInfo`.
        arrays: Every array by name, read-only.

    Example:
        ```python
        index = typicality.build(X, y)
        typical_features = X[index.high]
        ```
    """

    def __init__(self, id: str, arrays: Mapping[str, Array], info: IndexInfo) -> None:
        self.id = id
        self.info: IndexInfo = {**info}
        self.arrays = {name: _make_read_only(array) for name, array in arrays.items()}

    def __reduce__(self) -> tuple[type[Self], tuple[str, dict[str, Array], IndexInfo]]:
        return type(self), (self.id, self.arrays, self.info)

    def __len__(self) -> int:
        return len(self.density)

    def __repr__(self) -> str:
        return f"Index(id={self.id!r}, rows={len(self)}, high={len(self.high)})"

    def _repr_html_(self) -> str:
        return format_summary_html(summarize_index(self.id, self.info))

    @property
    def embedding(self) -> Array:
        """Each row's 2-D coordinates, of shape (n, 2).

        Raises:
            InputError: If the index was built with `embedding="none"`.
        """
        if "embedding" not in self.arrays:
            raise InputError('this index has no embedding, because it was built with embedding="none"')
        return self.arrays["embedding"]

    @property
    def density(self) -> Array:
        """Each row's density, of shape (n,). A higher value means a more typical row."""
        return self.arrays["density"]

    @property
    def high(self) -> Array:
        """The row indices of H, ascending."""
        return self.arrays["high"]

    @property
    def low(self) -> Array:
        """The row indices of L, ascending."""
        return self.arrays["low"]

    @property
    def neighbours(self) -> Array:
        """The indices of each row's nearest other rows, nearest first, of shape (n, 15) or narrower."""
        return self.arrays["neighbours"]

    @property
    def order(self) -> Array:
        """A permutation of the row indices in which adjacent rows are similar."""
        return self.arrays["order"]

    @property
    def strata(self) -> Array:
        """Each row's stratum, of shape (n,). A stratum is a contiguous run of `order`."""
        return self.arrays["strata"]

    @property
    def agreement(self) -> Array | None:
        """The fraction of each row's neighbours that agree with its label, or None without labels.

        Unlabelled neighbours are not counted, and an unlabelled row has the mean of the labelled rows.
        """
        return self.arrays.get("agreement")

    @cached_property
    def labels(self) -> Array | None:
        """The labels that were passed to the build, or None. A missing number is NaN, and a name None.

        One-hot rows become class indices. Multi-label targets become a matrix of 0 and 1, with -1 in an
        unlabelled row, whose columns are `info["label_names"]` if the labels have names.
        """
        labels = self.arrays.get("labels")
        return (
            None if labels is None else _make_read_only(decode_labels(labels, self.info.get("label_names")))
        )

    @property
    def task(self) -> Task | None:
        """The task of the labels: "classification", "regression", "multilabel", or None without labels."""
        return get_task(self.arrays["labels"]) if "labels" in self.arrays else None

    @cached_property
    def ids(self) -> Array | None:
        """Each row's id or path, or None if the build had none."""
        if "ids_utf8" in self.arrays:
            return _make_read_only(unpack_terminated(self.arrays["ids_utf8"]))
        ids = self.arrays.get("ids")
        if ids is None or ids.ndim == 1:
            return ids
        return _make_read_only(make_string_array(decode_rows(ids)))

    @cached_property
    def digest(self) -> str:
        """A hash of the arrays. Two platforms can compute different arrays for the same `id`."""
        return digest_arrays(self.arrays)

    def split(self, gamma: float) -> tuple[Array, Array]:
        """Compute H and L for another `gamma`, without a rebuild.

        Args:
            gamma: The fraction of rows in H, above 0 and below 1. It applies to each class if the index
                was built with `per_class=True`.

        Returns:
            The row indices of H and of L, each ascending.

        Raises:
            InputError: If `gamma` is out of range.

        Example:
            ```python
            high, low = index.split(0.2)
            ```
        """
        per_class = self.info.get("params", {}).get("per_class", False)
        gamma = check_number("gamma", gamma, 0, 1, inclusive=False)
        return partition_rows(self.density, gamma, self.arrays.get("labels"), per_class=per_class)

    def subset(self, rows: ArrayLike, *, keep_reference: bool = False) -> Index:
        """Derive the index of `torch.utils.data.Subset(dataset, rows)`, without a rebuild.

        By default the result depends on no label of a row outside `rows`, so held-out labels do not leak into
        it. Its reference probabilities then come from the neighbours' votes alone, and are less accurate.

        Args:
            rows: At least 2 distinct row indices, or a boolean mask of shape (n,).
            keep_reference: Whether to keep this index's reference probabilities, which were fitted on the
                labels of all its rows. Use it unless the other rows are held out for evaluation.

        Returns:
            An index whose row i is row `rows[i]` of this one.

        Raises:
            InputError: If `rows` selects fewer than 2 rows, repeats a row or is out of range.

        Example:
            ```python
            train_index = index.subset(train_rows)
            ```
        """
        return type(self)(
            *create_subset(self.id, self.arrays, self.info, rows, keep_reference=keep_reference)
        )

    def align(self, keys: ArrayLike) -> Index:
        """Derive the index of a dataset that has some or all of these rows, in another order.

        Args:
            keys: The id of each row of that dataset.

        Returns:
            An index whose row i has the id `keys[i]`.

        Raises:
            InputError: If the index has no ids, an id or a key is repeated, or a key is not in the index.

        Example:
            ```python
            aligned_index = index.align(dataset["id"])
            ```
        """
        return self.subset(find_rows_by_id(self.ids, keys))

    def most_typical(self, count: int = 10) -> Array:
        """Find the rows with the highest density.

        Args:
            count: The maximum number of rows.

        Returns:
            Row indices, in descending order of density.

        Raises:
            InputError: If `count` is not a positive integer.

        Example:
            ```python
            prototypes = X[index.most_typical(5)]
            ```
        """
        count = check_integer("count", count, 1)
        return queries.rank_by_density(self.density, descending=True)[:count]

    def least_typical(self, count: int = 10) -> Array:
        """Find the rows with the lowest density.

        Args:
            count: The maximum number of rows.

        Returns:
            Row indices, in ascending order of density.

        Raises:
            InputError: If `count` is not a positive integer.

        Example:
            ```python
            outliers = X[index.least_typical(5)]
            ```
        """
        count = check_integer("count", count, 1)
        return queries.rank_by_density(self.density, descending=False)[:count]

    def near_duplicates(self, within: float = 0.1) -> list[Array]:
        """Find groups of identical or almost identical rows. `audit_index` chooses the distance itself.

        Args:
            within: The maximum distance between two linked neighbours, from 0 to 1000, as a multiple of
                the dataset's typical neighbour distance. A group is a connected component of these links.
                Linked rows must also have similar texts, if the index has any.

        Returns:
            The row indices of each group, largest group first.

        Raises:
            InputError: If `within` is out of range.

        Example:
            ```python
            redundant_rows = [row for group in index.near_duplicates() for row in group[1:]]
            ```
        """
        within = check_number("within", within, 0, 1000)
        return split_groups(label_duplicates(self.arrays, np.full(len(self), within)))

    def suspect_labels(self, count: int = 100) -> Array:
        """Find rows whose label the other rows contradict. An unlabelled row is never among them.

        Args:
            count: The maximum number of rows.

        Returns:
            Row indices, in descending order of confidence that the label is wrong.

        Raises:
            InputError: If the index has no labels, or `count` is not a positive integer.

        Example:
            ```python
            rows_to_review = index.suspect_labels(20)
            ```
        """
        if self.agreement is None:
            raise InputError("suspect_labels needs an index that was built with labels")
        count = check_integer("count", count, 1)
        return find_label_errors(self.arrays).rank_contradicted_rows()[:count]

    def class_shares(self) -> dict[Any, float]:
        """Compute the fraction of each class's rows that are in H.

        Returns:
            The fractions by label. Empty if there are no labels, or they are a regression target.

        Example:
            ```python
            underrepresented = [label for label, share in index.class_shares().items() if share < 0.2]
            ```
        """
        label_names = self.info.get("label_names")
        return queries.compute_high_fractions(self.arrays.get("labels"), label_names, self.high)

    def pick(self, count: int) -> Array:
        """Select typical rows that cover the dataset, to be labelled first. It uses no labels.

        Args:
            count: The number of rows, from 1 to `len(index)`.

        Returns:
            Row indices, ascending.

        Raises:
            InputError: If `count` is out of range.

        Example:
            ```python
            rows_to_label = index.pick(50)
            ```
        """
        count = check_integer("count", count, 1, len(self))
        embedding = self.arrays.get("embedding")
        return select_rows_to_label(self.arrays["feature_order"], self.neighbours, embedding, count)

    def columns(self) -> dict[str, Array]:
        """Collect the per-row results.

        Returns:
            Arrays of shape (n,) by column name: "row", "density", "high", "stratum", "neighbour" (the
            nearest row), "nearest" (its distance) and "closeness" (the k-NN density). If the index has
            them, also "id", "label", "x" and "y" (the embedding), "agreement" and "doubt" (the estimated
            probability that the label is wrong). A missing label is None. A row's multiple labels are
            joined by "|", and probabilities or several targets are the columns "label_0", "label_1"...

        Example:
            ```python
            frame = pandas.DataFrame(index.columns())
            ```
        """
        return queries.collect_columns(self.arrays, self.ids, self.info.get("label_names"))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write `columns()` to a CSV or Parquet file.

        In a CSV file, a string that a spreadsheet would evaluate as a formula gets a leading `'`.

        Args:
            path: The output file. Its suffix, .csv or .parquet, selects the format.

        Raises:
            InputError: If the suffix is neither, the file cannot be written, or the format is Parquet and
                pyarrow is not installed.

        Example:
            ```python
            index.export("rows.parquet")
            ```
        """
        export_columns(self.columns(), path)

    def plot(self, color: PlotColor = "density", ax: Any = None) -> Any:
        """Draw a scatter plot of the embedding, with at most 200,000 randomly chosen rows.

        Args:
            color: What the color shows: "density", "split" (H or L) or "label".
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The matplotlib axes.

        Raises:
            InputError: If the index has no embedding, `color` is invalid or needs labels that the index
                lacks, or matplotlib is not installed.

        Example:
            ```python
            index.plot("label").figure.savefig("embedding.png")
            ```
        """
        return plot_embedding(self.embedding, self.arrays, self.info.get("label_names"), color, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index to a file, as an .npz archive. If this fails, an existing file is unchanged.

        Args:
            path: The output file. No suffix is appended.

        Raises:
            InputError: If the file cannot be written.

        Example:
            ```python
            index.save("train.index")
            ```
        """
        write_index_file(path, SavedIndex(self.id, self.digest, self.info, self.arrays))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote, and verify its digest.

        Args:
            path: The file.

        Returns:
            The saved index.

        Raises:
            NotFoundError: If the file cannot be opened.
            CorruptError: If it is not a saved index, is corrupt, or has a newer format.
            InputError: If an I/O error occurs while reading it.

        Example:
            ```python
            index = typicality.Index.load("train.index")
            ```
        """
        saved = read_index_file(path)
        index = cls(saved.id, saved.arrays, saved.info)
        index.digest = saved.digest  # already verified, so the arrays need not be hashed again
        return index


def _make_read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
