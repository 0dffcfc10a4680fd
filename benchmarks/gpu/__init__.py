"""Checks and times everything on a GPU."""
