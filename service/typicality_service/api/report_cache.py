"""An LRU cache of audit reports, so that paging through a finding runs the audit once."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress

from cachetools import LRUCache

from typicality.audit import AuditReport

CAPACITY_ROWS = 10_000_000
MIN_REPORT_ROWS = 100_000  # bounds the number of reports


class ReportCache:
    def __init__(self) -> None:
        self._reports: LRUCache[Hashable, AuditReport] = LRUCache(
            CAPACITY_ROWS, lambda report: max(len(report.index), MIN_REPORT_ROWS)
        )
        self._cache_lock = threading.Lock()
        self._compute_lock = threading.Lock()  # one audit at a time bounds the replica's memory

    def get_or_compute(self, key: Hashable, compute: Callable[[], AuditReport]) -> AuditReport:
        if (report := self._get_cached(key)) is not None:
            return report
        with self._compute_lock:
            report = self._get_cached(key) or compute()
            with self._cache_lock, suppress(ValueError):  # a report that exceeds the capacity is not cached
                self._reports[key] = report
        return report

    def _get_cached(self, key: Hashable) -> AuditReport | None:
        with self._cache_lock:
            return self._reports.get(key)
