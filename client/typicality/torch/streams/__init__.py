"""Datasets that are read sequentially, in shards: Hugging Face's `IterableDataset`, and WebDataset."""
