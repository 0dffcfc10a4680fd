"""The `Index` class, and the functions that compute and query its arrays."""

from typicality.index.index import Index
from typicality.index.info import IndexInfo

__all__ = ["Index", "IndexInfo"]
