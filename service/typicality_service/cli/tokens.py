"""The `typicality token` subcommands."""

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from typicality_service.cli.flags import StoreFlag, Switch

if TYPE_CHECKING:
    from typicality_service.store.tokens import TokenStore


def show_token(*, store: StoreFlag = None) -> None:
    """Print the token that the service created on its first start."""
    print(_open_token_store(store).get_bootstrap_token())


def create_token(
    name: str, /, *, store: StoreFlag = None, project: str = "default", read_only: Switch = False
) -> None:
    """Create a token and print it. It cannot be printed again.

    Args:
        name: The name under which the token is listed and revoked.
        project: The project whose indexes the token can access.
        read_only: Do not allow uploads, builds or deletions.
    """
    token_store = _open_token_store(store, create=True)
    print(token_store.create(name, project, write=not read_only))
    print(f"A service on {token_store.object_store.location} now requires a token.", file=sys.stderr)


def list_tokens(*, store: StoreFlag = None) -> None:
    """Print the name and permissions of each token."""
    print(json.dumps(_open_token_store(store).list_grants(), indent=2))


def revoke_token(name: str, /, *, store: StoreFlag = None) -> None:
    """Revoke a token, with immediate effect.

    Args:
        name: The token's name.
    """
    _open_token_store(store).revoke(name)


def _open_token_store(location: str | None, *, create: bool = False) -> TokenStore:
    from typicality_service.store.store import open_object_store
    from typicality_service.store.tokens import TokenStore

    return TokenStore(open_object_store(location, create=create))


COMMANDS: dict[str, Callable[..., None]] = {
    "show": show_token,
    "create": create_token,
    "list": list_tokens,
    "revoke": revoke_token,
}
