"""Translate the exceptions of parsing libraries to Typicality errors."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from typicality.errors import InputError, ServiceError, TypicalityError

MAX_CAUSE_CHARACTERS = 400
# The quoted path of a scratch copy, which the user would not recognize.
SCRATCH_PATH = re.compile(r' "/[^"]*/[0-9a-f]{32}[^"/]*"')
# The start of a library's own advice, which names options that Typicality does not have.
LIBRARY_ADVICE_START = re.compile(r"\n\n|Possible fixes")


@contextmanager
def translate_read_errors(subject: str, advice: str = "") -> Iterator[None]:
    """Re-raise a library's exception as `InputError("cannot read {subject}: {cause}; {advice}")`.

    Parsers raise many exception types for a malformed file, so all are caught. `TypicalityError` and
    `MemoryError` propagate, and a full disk raises `ServiceError`.
    """
    try:
        yield
    except TypicalityError, MemoryError:
        raise
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise ServiceError(f"the scratch disk filled up while reading {subject}") from error
        message = LIBRARY_ADVICE_START.split(SCRATCH_PATH.sub("", str(error)))[0]
        cause = " ".join(message.split())[:MAX_CAUSE_CHARACTERS]
        suffix = f"; {advice}" if advice else ""
        raise InputError(f"cannot read {subject}: {cause}{suffix}") from error
