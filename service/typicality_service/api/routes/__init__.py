"""The REST endpoints and the web page's routes.

A route's name, by default its function's name, is public: it is the `route` label in logs and metrics, and
part of the OpenAPI operation id. A route function's docstring is its description in /docs.
"""
