"""Build requests: their parameters, read options and data sources."""
