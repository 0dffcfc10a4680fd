"""Converters from each form of input to a `Dataset`. They call a reader, then the encoders."""
