"""Encoders from table columns, texts and images to feature vectors."""
