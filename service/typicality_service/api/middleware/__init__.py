"""ASGI middleware for authentication, metrics and relative Location headers."""
