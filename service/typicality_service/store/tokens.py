"""Access tokens. The store holds only their hashes."""

import hashlib
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, cast

from typicality.core.hashing import digest_json
from typicality.core.validation import NAME_PATTERN, check_name
from typicality.errors import ConflictError, NotFoundError, TokenError
from typicality_service.settings import get_state_directory
from typicality_service.store.backends.base import ObjectStore, get_timestamp
from typicality_service.store.keys import TOKENS_PREFIX, get_record_key
from typicality_service.store.store import DEFAULT_PROJECT

BOOTSTRAP_TOKEN_NAME = "first"


class Grant(TypedDict):
    """A caller's permissions. `name` is the token's, or None on a service that requires no token."""

    name: str | None
    project: str
    write: bool


class TokenInfo(Grant):
    """A token's grant, with the timestamps of its creation and revocation."""

    created: str
    revoked: str | None


class TokenRecord(TokenInfo):
    """The stored record of a token. `hash` is the token's SHA-256."""

    hash: str


class TokenStore:
    """Tokens of the form `typ_<name>_<secret>`.

    A revoked token keeps its record, so revoking the last one does not disable authentication.
    """

    def __init__(self, object_store: ObjectStore) -> None:
        self.object_store = object_store

    def create(self, name: str, project: str, *, write: bool, token: str | None = None) -> str:
        """Store `token`, or a new random one, and return it. It cannot be recovered from the store."""
        self._check_project_case(check_name(project))
        token = token or _generate_token(name)
        record: TokenRecord = {
            "name": name,
            "project": project,
            "write": write,
            "created": get_timestamp(),
            "revoked": None,
            "hash": _hash_token(token),
        }
        if not self.object_store.write_json(_get_key(check_name(name)), record, replace=False):
            raise ConflictError(f"there is or was a token named {name!r}; choose another name")
        return token

    def revoke(self, name: str) -> None:
        record = self._read_record(check_name(name))
        if not record:
            raise NotFoundError(f"there is no token named {name!r}")
        record["revoked"] = record["revoked"] or get_timestamp()
        self.object_store.write_json(_get_key(name), record)

    def list_grants(self) -> list[TokenInfo]:
        """Return every token's record, without its hash."""
        records = filter(None, map(self._read_record, self.object_store.list_names(TOKENS_PREFIX)))
        return [
            cast(TokenInfo, {key: value for key, value in record.items() if key != "hash"})
            for record in records
        ]

    def has_tokens(self) -> bool:
        return bool(self.object_store.list_names(TOKENS_PREFIX))

    def authenticate(self, token: str) -> Grant:
        """Return the permissions of `token`, or raise TokenError if it is invalid or revoked."""
        match = re.fullmatch(f"typ_({NAME_PATTERN})_[0-9a-f]{{48}}", token)
        record = self._read_record(match[1]) if match else None
        if not record or not secrets.compare_digest(record["hash"], _hash_token(token)) or record["revoked"]:
            raise TokenError("this service needs a valid token: pass token=, or set TYPICALITY_TOKEN")
        return record

    def ensure_bootstrap_token(self) -> None:
        """Create a token if the store has none, and save it outside the store for `get_bootstrap_token`."""
        if self.has_tokens():
            return
        path = self._get_bootstrap_token_path()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_path = path.with_name(secrets.token_hex(8))
        temporary_path.touch(0o600)
        temporary_path.write_text(_generate_token(BOOTSTRAP_TOKEN_NAME))
        with suppress(FileExistsError):  # replicas that share the directory all use the first one's token
            path.hardlink_to(temporary_path)
        temporary_path.unlink()
        with suppress(ConflictError):
            self.create(BOOTSTRAP_TOKEN_NAME, DEFAULT_PROJECT, write=True, token=path.read_text())

    def get_bootstrap_token(self) -> str:
        """Return the token that `ensure_bootstrap_token` saved, if it is still valid."""
        with suppress(FileNotFoundError, TokenError):
            token = self._get_bootstrap_token_path().read_text()
            self.authenticate(token)
            return token
        raise NotFoundError(
            "no valid first token is saved on this machine; create one with `typicality token create NAME`"
        )

    def _check_project_case(self, project: str) -> None:
        """Raise ConflictError if `project` is new, and would share a directory on macOS or Windows."""
        keys = map(_get_key, self.object_store.list_names(TOKENS_PREFIX))
        records = filter(None, map(self.object_store.read_if_valid, keys))
        projects = {DEFAULT_PROJECT, *(record["project"] for record in records)}
        similar_projects = sorted(other for other in projects if other.lower() == project.lower())
        if similar_projects and project not in similar_projects:
            raise ConflictError(
                f"the project {project!r} differs from {similar_projects[0]!r} only in case, "
                "so some file systems would not isolate them; choose another name"
            )

    def _read_record(self, name: str) -> TokenRecord | None:
        record: TokenRecord | None = self.object_store.read_json(_get_key(name))
        return record

    def _get_bootstrap_token_path(self) -> Path:
        return get_state_directory() / f"token-{digest_json(self.object_store.location)}"


def _get_key(name: str) -> str:
    return get_record_key(TOKENS_PREFIX, name)


def _generate_token(name: str) -> str:
    return f"typ_{name}_{secrets.token_hex(24)}"


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
