"""The `typicality` command."""

from typicality_service.cli.main import main

__all__ = ["main"]
