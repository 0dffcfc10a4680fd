"""Check that a framework's installed version is one that its adapter supports."""

import re
from importlib import metadata


def check_version(distribution: str, *, minimum: str, below: str) -> None:
    """Raise ImportError unless `distribution` is installed, with `minimum` <= version < `below`.

    An adapter calls this before it imports from the framework, where another version may lack a name.
    Pre-releases and development builds count as the release that they precede.
    """
    requirement = f"{distribution}>={minimum},<{below}"
    try:
        installed = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"{distribution} is not installed: pip install '{requirement}'") from None
    if not _parse_release(minimum) <= _parse_release(installed) < _parse_release(below):
        raise ImportError(
            f"{distribution} {installed} is outside the range that Typicality's adapter supports: "
            f"pip install '{requirement}'"
        )


def _parse_release(version: str) -> list[int]:
    """Return the major, minor and patch numbers, such as [5, 28, 0] for "5.28.dev1+cpu"."""
    numbers = re.findall(r"\d+", re.split(r"[^\d.]", version)[0])
    return [int(number) for number in [*numbers, 0, 0, 0][:3]]
