"""The key prefixes of the store. They are part of the stored format, which docs/store.md describes."""

from typing import Literal

# Prefixes that all projects share. A project's name cannot start with an underscore.
PROJECTS_PREFIX = "_projects"
TOKENS_PREFIX = "_tokens"
QUEUE_PREFIX = "_queue"
PROGRESS_PREFIX = "_progress"
GC_LEASES_PREFIX = "_running"
TEMPORARY_PREFIX = "_drafts"

# "answers" maps the digest of a request to the id of the index that it produced.
ProjectSection = Literal["indexes", "stages", "names", "uploads", "jobs", "answers", "leases"]


def get_project_prefix(project: str, section: ProjectSection) -> str:
    return f"{project}/{section}"


def get_record_key(prefix: str, name: str) -> str:
    """Return the key of the JSON record that `ObjectStore.list_names(prefix)` lists as `name`."""
    return f"{prefix}/{name}.json"
