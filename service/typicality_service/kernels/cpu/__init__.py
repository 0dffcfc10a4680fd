"""Kernels for the CPU, in numba and FAISS."""
