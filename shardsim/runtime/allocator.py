"""Tuning the C allocator of a process that is ours."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def keep_freed_memory(at_any_size: bool = False) -> None:
    """Or glibc hands each large array back to the system, and the next step faults it in again.

    By default a process keeps 1 GiB, of arrays up to 32 MiB, since it may live on idle.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, -1 if at_any_size else 1 << 30)
        mallopt(*((_MMAP_MAX, 0) if at_any_size else (_MMAP_THRESHOLD, 32 << 20)))
