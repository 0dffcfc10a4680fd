"""Kernels for the GPU, in torch and Triton."""
