"""`AuditReport`: the findings of an audit, as arrays, as a table and as a summary."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from typicality.audit.leakage import Leakage
from typicality.core.labels import decode_labels, decode_rows, find_labelled_rows
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.index.export import export_columns
from typicality.index.label_columns import collect_label_columns
from typicality.index.summary import format_summary_html

Finding = Literal["label_errors", "duplicates", "conflicts", "outliers", "leakage"]
FINDINGS: tuple[Finding, ...] = get_args(Finding)
DESCRIPTIONS: dict[Finding, str] = {
    "label_errors": "labelled rows probably have a wrong label",
    "duplicates": "rows repeat another row",
    "conflicts": "rows are in a group of duplicates with different labels",
    "outliers": "rows are far from the other rows",
    "leakage": "test rows repeat a training row",
}
ALL_ENTRIES = slice(None)


@dataclass(frozen=True, repr=False, eq=False)
class AuditReport:
    """The result of `audit_index`. Printing it, or displaying it in a notebook, gives a summary.

    Attributes:
        index: The audited index.
        label_error_scores: Of shape (n,), from 0 to 1; higher is more likely wrong. It is a ranking, not a
            probability. An unlabelled row, and every row of an index without labels, has 0.
        label_errors: As many of the top-ranked rows as are estimated to have a wrong label, worst first.
        duplicate_groups: The rows of each group of duplicates, ascending. The largest group is first.
        conflicting_groups: Those of the groups whose labels differ.
        outlier_scores: Each row's mean distance to its nearest rows, of shape (n,), where 1 is typical.
        outliers: The rows whose score is exceptionally high, highest first.
        leakage: The test rows that duplicate a training row, or None without test data.
        rows_to_keep: The row indices, ascending, without `label_errors`, all but one row of each group of
            duplicates, and the duplicates of test rows. Outliers are kept.

    Example:
        ```python
        report = typicality.audit_index(index, test_data=X_test)
        clean_dataset = torch.utils.data.Subset(dataset, report.rows_to_keep)
        ```
    """

    index: Index
    label_error_scores: Array
    label_errors: Array
    duplicate_groups: list[Array]
    conflicting_groups: list[Array]
    outlier_scores: Array
    outliers: Array
    leakage: Leakage | None
    rows_to_keep: Array
    _suggestions: Array | None  # in the stored form of labels
    _text_previews: Array | None  # a `pack_text` array; in an extended index, of the first rows only

    def __repr__(self) -> str:
        return "\n".join(f"{heading:<13} {line}" for heading, line in self.summarize_findings().items())

    def _repr_html_(self) -> str:
        return format_summary_html(self.summarize_findings())

    @cached_property
    def suggested_labels(self) -> Array | None:
        """Each row's predicted label, in the form of `index.labels`, or None if that is None."""
        if self._suggestions is None:
            return None
        return decode_labels(self._suggestions, self.index.info.get("label_names"))

    @cached_property
    def kept_index(self) -> Index:
        """The index of `rows_to_keep`, for the samplers. It keeps the reference probabilities."""
        return self.index.subset(self.rows_to_keep, keep_reference=True)

    def get_rates(self) -> dict[Finding, float]:
        """Return the fraction of the rows that each finding affects.

        Returns:
            "duplicates" (the rows beyond the first of each group) and "outliers"; with labels, "label_errors"
            (of the labelled rows) and "conflicts"; with test data, "leakage" (of the test rows).

        Example:
            ```python
            assert report.get_rates()["leakage"] < 0.01
            ```
        """
        return {finding: count / max(total, 1) for finding, (count, total) in self._count_rows().items()}

    def summarize_findings(self) -> dict[str, str]:
        """Describe the findings in words.

        Returns:
            One line of text per heading.

        Example:
            ```python
            logger.info(report.summarize_findings()["duplicates"])
            ```
        """
        lines = {
            finding.replace(
                "_", " "
            ): f"{count:,} of {total:,} {DESCRIPTIONS[finding]} ({count / max(total, 1):.1%})"
            for finding, (count, total) in self._count_rows().items()
        }
        lines["rows to keep"] = f"{len(self.rows_to_keep):,} of {len(self.index):,}"
        has_truncated_texts = any(
            field.get("truncated") for field in self.index.info["input"].get("fields", ())
        )
        if has_truncated_texts and "text_signatures" not in self.index.arrays:
            lines["warning"] = (
                "this index compares only the start of long texts; build it again to compare all of them"
            )
        return lines

    def get_findings(self, finding: Finding | None = None, entries: slice = ALL_ENTRIES) -> dict[str, Array]:
        """Collect the findings as a table, with one entry per finding and row.

        Args:
            finding: The only finding to list: "label_errors", "duplicates", "conflicts", "outliers" or
                "leakage". By default, all in that order.
            entries: The part of each finding's list to return.

        Returns:
            Arrays by column name: "finding" and "row"; if the index has them, "id", "label",
            "suggested_label" and "text" (at most its first 200 characters); "score", for a label error or an
            outlier; "group", the position in `duplicate_groups` or `conflicting_groups`; and "test_row".
            A value that does not apply is None.

        Raises:
            InputError: If `finding` is unknown.

        Example:
            ```python
            frame = pandas.DataFrame(report.get_findings("label_errors"))
            ```
        """
        if finding not in (None, *FINDINGS):
            raise InputError(f"finding must be one of {', '.join(FINDINGS)}, not {finding!r}")
        parts = {
            name: {column: values[entries] for column, values in self._entries[name].items()}
            for name in ([finding] if finding else FINDINGS)
        }
        rows = np.concatenate([part["row"] for part in parts.values()])
        columns = {
            "finding": np.repeat(list(parts), [len(part["row"]) for part in parts.values()]),
            "row": rows,
        }
        columns |= self._describe_rows(rows)
        for name in ("score", "group", "test_row"):
            values = [part.get(name, np.full(len(part["row"]), None)) for part in parts.values()]
            columns[name] = np.concatenate(values, dtype=object)
        return columns

    def count_findings(self) -> dict[Finding, int]:
        """Count the entries of `get_findings`.

        Returns:
            The number of entries of each finding that `get_rates` has.

        Example:
            ```python
            page_count = math.ceil(report.count_findings()["duplicates"] / 100)
            ```
        """
        return {finding: len(self._entries[finding]["row"]) for finding in self._count_rows()}

    def export_findings(self, path: str | os.PathLike[str]) -> None:
        """Write `get_findings()` to a CSV or Parquet file.

        Args:
            path: The output file. Its suffix, .csv or .parquet, selects the format.

        Raises:
            InputError: As for `Index.export`.

        Example:
            ```python
            report.export_findings("findings.parquet")
            ```
        """
        export_columns(self.get_findings(), path)

    @cached_property
    def _entries(self) -> dict[Finding, dict[str, Array]]:
        no_rows = np.zeros(0, np.int64)
        leakage = self.leakage or Leakage(no_rows, no_rows, 0)

        def list_groups(groups: list[Array]) -> dict[str, Array]:
            sizes = np.fromiter(map(len, groups), np.int64)
            return {
                "row": np.concatenate([no_rows, *groups]),
                "group": np.repeat(np.arange(len(groups)), sizes),
            }

        def list_scores(rows: Array, scores: Array) -> dict[str, Array]:
            return {"row": rows, "score": scores[rows].astype(np.float64).round(6)}

        return {
            "label_errors": list_scores(self.label_errors, self.label_error_scores),
            "duplicates": list_groups(self.duplicate_groups),
            "conflicts": list_groups(self.conflicting_groups),
            "outliers": list_scores(self.outliers, self.outlier_scores),
            "leakage": {"row": leakage.train_rows, "test_row": leakage.test_rows},
        }

    def _count_rows(self) -> dict[Finding, tuple[int, int]]:
        """Return the numerator and the denominator of each rate."""
        row_count = len(self.index)
        sizes = {finding: len(columns["row"]) for finding, columns in self._entries.items()}
        sizes["duplicates"] -= len(self.duplicate_groups)
        totals: dict[Finding, int] = {"duplicates": row_count, "outliers": row_count}
        if "labels" in self.index.arrays:
            totals["label_errors"] = int(find_labelled_rows(self.index.arrays["labels"]).sum())
            totals["conflicts"] = row_count
        if self.leakage is not None:
            totals["leakage"] = self.leakage.test_row_count
        return {finding: (sizes[finding], totals[finding]) for finding in FINDINGS if finding in totals}

    def _describe_rows(self, rows: Array) -> dict[str, Array]:
        index = self.index
        columns = {} if index.ids is None else {"id": index.ids[rows]}
        if self._suggestions is not None:
            label_names = index.info.get("label_names")
            columns |= collect_label_columns(index.arrays["labels"][rows], label_names)
            suggestions = collect_label_columns(self._suggestions[rows], label_names)
            columns |= {f"suggested_{name}": values for name, values in suggestions.items()}
        if self._text_previews is not None:
            has_preview = rows < len(self._text_previews)
            columns["text"] = np.full(len(rows), None)
            columns["text"][has_preview] = decode_rows(self._text_previews[rows[has_preview]])
        return columns
