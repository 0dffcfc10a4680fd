"""Keep glibc's allocator from adding page faults to some timed runs and not to others."""

import ctypes

M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4


def retain_freed_memory():
    """Stop `free` from returning memory to the kernel, except for a thread's blocks of over 64 MB.

    Otherwise, depending on the heap's layout, some runs release their gradients' pages in every step and
    fault them in again. That makes a small model's step up to 60% slower, with or without a sampler.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TOP_PAD, 1 << 27)  # a thread's arena keeps its empty 64 MB heaps only below this
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
