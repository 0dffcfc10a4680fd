"""Audit an index for wrong labels, duplicates, outliers and leakage."""

from typicality.audit.leakage import Leakage
from typicality.audit.report import AuditReport

__all__ = ["AuditReport", "Leakage"]
