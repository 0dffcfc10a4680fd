"""Variance-reduced optimizers."""
