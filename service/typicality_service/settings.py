"""The service's settings. Each comes from a flag, or from the environment variable TYPICALITY_<NAME>."""

import ipaddress
import os
from pathlib import Path
from typing import Any, Self

from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from typicality.errors import InputError


class EnvironmentSettings(BaseSettings):
    """Reads each field from TYPICALITY_<NAME>. An empty variable counts as unset."""

    model_config = SettingsConfigDict(env_prefix="TYPICALITY_", env_ignore_empty=True, enable_decoding=False)

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        """Read the environment, overridden by the `flags` that are not None.

        Raises:
            InputError: A value is invalid.
        """
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            detail = error.errors()[0]
            name = str(detail["loc"][0])
            raise InputError(
                f"invalid value {detail['input']!r} for the setting {name} (TYPICALITY_{name.upper()}): "
                f"{detail['msg']}"
            ) from error


class Settings(EnvironmentSettings):
    """The settings of the API and of its cluster. docs/operations.md describes each."""

    store: str | None = None
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    scheduler: str | None = None  # a Dask scheduler's address; if None, the service embeds a cluster
    workers: int = Field(1, ge=1)
    worker_memory: ByteSize | None = None
    worker_wait: float = Field(300, ge=0)  # seconds
    share_after: float = Field(2, ge=0)  # seconds


def get_state_directory() -> Path:
    """The directory for the user's secrets, which are kept outside the store."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "typicality"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
