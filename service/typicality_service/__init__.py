"""The Typicality service: builds, stores and serves indexes."""
