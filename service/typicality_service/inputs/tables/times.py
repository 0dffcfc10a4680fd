"""Parse string columns of dates, times and durations."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from typicality.errors import InputError
from typicality_service.inputs.cells import (
    DATE_PATTERN,
    Column,
    apply_replacements,
    compute_match_fraction,
    majority_matches,
)

HEAD_ROWS = 100
SAMPLE_CELLS = 1000
# A pandas Timedelta.
DURATION_PATTERN = (
    r"^(?P<days>-?\d{1,6}) days? \+?(?P<clock>(?:[01]\d|2[0-3])(?::[0-5]\d){2})\.?(?P<digits>\d*)$"
)
SECOND_FRACTION_PATTERN = r":\d\d:\d\d[.,](?P<digits>\d{1,6})"
# These are in one group, because %Y also matches the 13 of 13.01.15.
DOTTED_FORMATS = ("%d.%m.%y", "%d.%m.%Y", "%Y.%m.%d")
# The first matching format of each group is a candidate. A column with two candidates is ambiguous.
DATE_FORMAT_GROUPS = (
    ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y", *DOTTED_FORMATS, "%Y-%m-%d", "%Y/%m/%d", "%b-%d"),
    ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y", "%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y"),
    ("%Y-%m", "%H:%M", "%H:%M:%S", "%I:%M %p", "%Y%m%dT%H%M%S", "%a %b %d %H:%M:%S %Y"),
    ("%b-%y", "%b-%Y", "%b %Y", "%b %d %Y", "%m/%Y"),
    ("%a, %b %d, %Y", "%a, %d %b %Y", "%d%b%Y:%H:%M:%S", "%Y\u5e74%m\u6708%d\u65e5"),
)
TIME_SUFFIXES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S%z")
# Arrow parses at most microseconds, and no time zone names. Dropping a name shifts a time by hours at most.
TIME_ZONE_REPLACEMENTS = (
    (r"(\.\d{6})\d+", r"\1"),
    (r" ([-+]\d\d:?\d\d)$", r"\1"),
    (r"(:\d\d[\d. AMP]*) (UTC|GMT[-+\d:]*|[A-Z]{1,3}T|\+0000)( \d{4})?$", r"\1\3"),
)
# Arrow's strptime parses no fractions of a second, and abbreviates months to three letters.
STRPTIME_REPLACEMENTS = ((r"(:\d\d:\d\d)[.,]\d+", r"\1"), (r"Sept\b", "Sep"))


class ParsedTimestamps(NamedTuple):
    column: Column
    date_format: str | None  # None for ISO 8601


def is_duration_column(cells: Column, sample: Column) -> bool:
    return majority_matches(sample, DURATION_PATTERN) and compute_match_fraction(cells, DURATION_PATTERN) == 1


def parse_durations(cells: Column) -> Column:
    days, clock, digits = pc.extract_regex(cells, DURATION_PATTERN).flatten()
    clock_seconds = pc.strptime(clock, "%H:%M:%S", "s").cast(pa.time32("s")).cast(pa.int32())
    seconds = pc.add(pc.multiply(days.cast(pa.int64()), 86_400), clock_seconds)
    microseconds = _parse_microseconds(pc.utf8_slice_codeunits(digits, 0, 6))
    return pc.add(pc.multiply(seconds, 10**6), microseconds).cast(pa.duration("us"))


def parse_timestamps(
    name: str, cells: Column, requested_format: str | None, inherited_format: str | None
) -> ParsedTimestamps | None:
    """Parse `cells` as ISO 8601, or else with `requested_format`, `inherited_format` or an inferred format.

    Returns:
        None if the cells neither match `requested_format`, which applies to all columns, nor resemble dates.

    Raises:
        InputError: No format matches all cells, or two do.
    """
    if timestamps := _try_parse_iso(cells):
        return ParsedTimestamps(timestamps, None)
    if requested_format:
        candidates = _try_formats(cells, [(re.sub("[.,]%f", "", requested_format),)])
    else:
        original_cells = cells
        cells = apply_replacements(cells, TIME_ZONE_REPLACEMENTS)
        if timestamps := _try_parse_iso(cells):
            return ParsedTimestamps(timestamps, None)
        candidates = {}
        if inherited_format:
            # %y goes first, because %Y also accepts a two-digit year, as a year of the first century.
            group = inherited_format.replace("%Y", "%y"), inherited_format.replace("%y", "%Y")
            candidates = _try_formats(original_cells, [group]) or _try_formats(cells, [group])
        candidates = candidates or _try_formats(cells, DATE_FORMAT_GROUPS)
    if len(candidates) == 1:
        date_format, timestamps = candidates.popitem()
        digits = pc.struct_field(pc.extract_regex(cells, SECOND_FRACTION_PATTERN), "digits")
        fractions = _parse_microseconds(digits).cast(pa.duration("us"))
        return ParsedTimestamps(pc.add(timestamps, fractions), date_format)
    sample = _take_strptime_sample(cells)
    if requested_format and not majority_matches(sample, DATE_PATTERN):
        return None
    cause = f"match both {' and '.join(candidates)}" if candidates else "match no single format"
    raise InputError(
        f"the dates in the column {name!r}, such as {sample[0].as_py()!r}, {cause}; "
        "pass date_format=, or name the column in categories= or exclude="
    )


def _try_parse_iso(cells: Column) -> Column | None:
    for time_zone in (None, "UTC"):
        timestamp_type = pa.timestamp("us", time_zone)
        with suppress(pa.ArrowInvalid):
            cells[:HEAD_ROWS].cast(timestamp_type)  # a failing cast is slow, so the head goes first
            return cells.cast(timestamp_type)
    return None


def _try_formats(cells: Column, format_groups: Iterable[tuple[str, ...]]) -> dict[str, Column]:
    """Return the timestamps by each group's first format that matches all cells, with any time suffix."""
    sample = _take_strptime_sample(cells)
    candidates = {}
    for group in format_groups:
        for date_format, time_suffix in itertools.product(group, TIME_SUFFIXES):
            format = date_format + time_suffix
            if pc.strptime(sample, format, "s", error_is_null=True).null_count:
                continue
            normalized = apply_replacements(cells, STRPTIME_REPLACEMENTS)
            timestamps = pc.strptime(normalized, format, "s", error_is_null=True)
            if timestamps.null_count == cells.null_count:
                candidates[date_format] = timestamps
                break
    return candidates


def _take_strptime_sample(cells: Column) -> Column:
    return apply_replacements(cells.drop_null()[:SAMPLE_CELLS], STRPTIME_REPLACEMENTS)


def _parse_microseconds(fraction_digits: Column) -> Column:
    return pc.utf8_rpad(fraction_digits, 6, "0").cast(pa.int64()).fill_null(0)
