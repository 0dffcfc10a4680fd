"""The REST client, with its transport, uploads, downloads and index cache."""

from typicality.client.client import Client

__all__ = ["Client"]
