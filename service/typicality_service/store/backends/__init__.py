"""Object storage in a local directory or on S3."""
