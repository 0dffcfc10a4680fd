"""Builds as Dask tasks: submission to the store's queue, dispatch, execution and monitoring."""
