"""The command that audits an index, and fails a data pipeline whose findings exceed its limits."""

from dataclasses import asdict, dataclass

import numpy as np
from cyclopts import Parameter

from typicality import InputError
from typicality.core.filesystem import atomic_write
from typicality.core.validation import check_number
from typicality_service.cli import output
from typicality_service.cli.indexes import (
    DEFAULT_COMMON_FLAGS,
    CommonFlags,
    ReadFlags,
    Reference,
    collect_options,
    open_backend,
)


class LimitExceededError(Exception):
    """The audit ran, and a finding exceeds its limit."""


@Parameter(name="*", group="Limits")
@dataclass(frozen=True)
class LimitFlags:
    """The highest acceptable fractions, from 0 to 1. If one is exceeded, the exit status is 3.

    Attributes:
        max_label_errors: Of the labelled rows, those that probably have a wrong label.
        max_duplicates: Of the rows, those that repeat another row.
        max_conflicts: Of the rows, those in a group of duplicates with different labels.
        max_outliers: Of the rows, those that are far from the other rows.
        max_leakage: Of the test rows, those that repeat a training row.
    """

    max_label_errors: float | None = None
    max_duplicates: float | None = None
    max_conflicts: float | None = None
    max_outliers: float | None = None
    max_leakage: float | None = None


def audit_index(
    index: Reference,
    /,
    *,
    test: str | None = None,
    probabilities: str | None = None,
    losses: str | None = None,
    findings: str | None = None,
    keep: str | None = None,
    limits: LimitFlags | None = None,
    read: ReadFlags = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Find wrong labels, duplicates, outliers and leakage.

    Args:
        test: The path or URL of the test data, to which the read options apply.
        probabilities: A .npy file of a model's predictions for the index's rows.
        losses: A .npy file of a model's loss on each row.
        findings: The .csv or .parquet file to write the findings to.
        keep: The .npy file to write the indices of the rows to keep to.
    """
    max_rates = {
        name.removeprefix("max_"): check_number(_format_flag(name), value, 0, 1)
        for name, value in asdict(limits or LimitFlags()).items()
        if value is not None
    }
    with open_backend(common) as backend:
        report = backend.audit_index(
            backend.index(index), test, probabilities, losses=losses, **collect_options(read)
        )
    rates = {str(finding): rate for finding, rate in report.get_rates().items()}
    for finding in max_rates.keys() - rates.keys():
        requirement = "--test" if finding == "leakage" else "an index with labels"
        raise InputError(f"{_format_flag(f'max_{finding}')} needs {requirement}")
    if findings is not None:
        report.export_findings(findings)
    if keep is not None:
        with atomic_write(keep) as file:
            np.save(file, report.rows_to_keep)
    exceeded = [finding for finding, max_rate in max_rates.items() if rates[finding] > max_rate]
    result = {
        "rates": rates,
        "counts": report.count_findings(),
        "kept": len(report.rows_to_keep),
        "exceeded": exceeded,
    }
    output.print_result(result, repr(report).splitlines(), as_json=common.json)
    if exceeded:
        raise LimitExceededError(
            "; ".join(
                f"{rates[name]:.4g} exceeds {_format_flag(f'max_{name}')} {max_rates[name]:g}"
                for name in exceeded
            )
        )


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
