"""The revision of a pretrained encoder: a Hugging Face commit hash, or the digest of a local directory."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from typicality.core.hashing import digest_json
from typicality.errors import InputError
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.limits import IMAGE_ENCODER

DIRECTORY_PREFIX = "directory:"
TIMM_DIRECTORY_PREFIX = "timm/local-dir:"


def resolve_revision(encoder: str) -> str:
    """Return the revision that the name `encoder` currently refers to."""
    with translate_read_errors(
        f"the encoder {encoder}", 'encoder="tfidf" and encoder="pixels" need no model'
    ):
        directory = _get_directory(encoder)
        if directory.is_dir():
            return _digest_directory(directory)
        repository, _, reference = get_repository(encoder).partition("@")
        # timm's registry lists a few models by a fixed URL instead of a repository.
        return _resolve_commit(repository, reference or None) if repository else "registry"


def check_revision(encoder: str, revision: str) -> None:
    """Raise InputError unless loading `encoder` gives `revision`. A commit is loaded by its hash."""
    directory = _get_directory(encoder)
    is_local = revision.startswith(DIRECTORY_PREFIX)
    if is_local != directory.is_dir() or (is_local and resolve_revision(encoder) != revision):
        raise InputError(
            f"the encoder {encoder} is not at revision {revision}, which encoded the index's rows: "
            f"{directory.absolute()} was modified, removed or created; restore it, or build a new index"
        )


def get_repository(encoder: str) -> str:
    """Return the Hugging Face repository that the encoder's library loads, or "" if there is none."""
    if encoder.startswith("timm/") and encoder != IMAGE_ENCODER:  # importing timm takes seconds
        import timm

        source, name = timm.models.parse_model_name(encoder.removeprefix("timm/"))
        if source:
            return name if source == "hf-hub" else ""
        return getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None) or ""
    if "/" in encoder:
        return encoder
    from sentence_transformers.util.misc import ORIGINAL_TRANSFORMER_MODELS

    return encoder if encoder.lower() in ORIGINAL_TRANSFORMER_MODELS else f"sentence-transformers/{encoder}"


def download_file(repository: str, commit: str, name: str) -> Path:
    """Return the path of a repository's file in the Hugging Face cache, downloading it if necessary."""
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))


def _get_directory(encoder: str) -> Path:
    return Path(encoder.removeprefix(TIMM_DIRECTORY_PREFIX))


def _resolve_commit(repository: str, reference: str | None) -> str:
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError, RevisionResolutionError

    try:
        return huggingface_hub.resolve_revision(repository, revision=reference).resolved
    except HfHubHTTPError:  # a rate limit or an expired token does not block a downloaded model
        with suppress(RevisionResolutionError):
            return huggingface_hub.resolve_revision(
                repository, revision=reference, local_files_only=True
            ).resolved
        raise


def _digest_directory(directory: Path) -> str:
    """Hash the top-level files and those of the modules in modules.json, but not checkpoints or Markdown."""
    paths = list(directory.iterdir())
    manifest = directory / "modules.json"
    if manifest.is_file():
        for module in json.loads(manifest.read_bytes()):
            module_directory = directory / module["path"]
            if module_directory != directory:
                paths += module_directory.rglob("*")
    digests = {}
    for path in paths:
        if path.is_file() and not path.name.startswith(".") and path.suffix != ".md":
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            digests[path.relative_to(directory).as_posix()] = digest.hexdigest()
    return DIRECTORY_PREFIX + digest_json(digests)
