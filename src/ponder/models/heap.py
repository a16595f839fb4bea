"""glibc's heap. It keeps freed memory, since fresh pages cost more than the arithmetic done on them, but not all of it.

The hole that a tensor leaves is often a few bytes too small for the next one of that size, so a heap that gave
nothing back could grow to many times what is in it.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
SLACK = 1.5  # times the most that has been in use
HEADROOM = 0.95  # of the limit, since the heap grows between two looks
SECONDS = 0.02  # between them


def keep_freed() -> None:
    if _GLIBC:
        trim_threshold, mmap_max = -1, -4
        _GLIBC.mallopt(trim_threshold, 2**31 - 1)
        _GLIBC.mallopt(mmap_max, 0)


def give_back() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def watched(limit: int) -> Iterator[None]:
    """Give the holes back whenever they take the process well past what it has needed, or near `limit` bytes."""
    ended = Event()
    if _GLIBC:
        Thread(target=_watch, args=(limit, ended), name="ponder-heap", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _watch(limit: int, ended: Event) -> None:
    process, needed, left = psutil.Process(), 0, 0
    while not ended.wait(SECONDS):
        held = process.memory_info()  # whose shared part is mapped files, such as the weights
        left = min(left, held.rss)  # by the last trim. If that is near the limit, only growth is worth another.
        if held.rss - held.shared > SLACK * needed or held.rss > max(HEADROOM * limit, left + limit / 100):
            give_back()
            held = process.memory_info()
            needed, left = max(needed, held.rss - held.shared), held.rss
