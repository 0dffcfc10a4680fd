"""The store: all of the service's state, in a directory or on S3. docs/store.md describes the layout."""
