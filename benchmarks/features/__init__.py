"""Benchmarks of every feature and interface, at two input sizes a factor of ten apart."""
