"""Builds: from a request, through the pipeline's stages, to a stored index."""
