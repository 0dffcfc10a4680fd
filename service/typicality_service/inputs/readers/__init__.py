"""Readers for each input format. They need no store, stage cache or base index."""
