"""Copies of a kernel's arrays between pages that cannot be read or written."""

import ctypes
import mmap
from ctypes import c_int, c_size_t, c_void_p

allocations = {}
"""The size of each live allocation on a device, by its address. memory.py keeps it."""

GUARD = 2**24  # bytes on each side; they cost only addresses

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [c_void_p, c_size_t, c_int]


def _round_up(size, unit):
    return -(-size // unit) * unit


class Copies:
    """The arguments of a launch, pointing into guarded copies of the allocations that they name.

    Each copy starts at a guard page or, given `end_alignment`, ends as near to one as that allows.
    Any word of an argument that holds an address on the device is taken for a pointer.
    """

    def __init__(self, arguments, sizes, end_alignment=None):
        self._end_alignment = end_alignment
        self._maps, self._copies = [], {}
        addresses = (c_void_p * len(sizes)).from_address(arguments) if sizes else ()
        self._values = [self._redirect(*pair) for pair in zip(addresses, sizes, strict=True)]
        self._table = (c_void_p * len(sizes))(*map(ctypes.addressof, self._values))
        self.arguments = ctypes.addressof(self._table)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pages in self._maps:
            pages.close()

    def write_back(self):
        for start, (copy, size) in self._copies.items():
            ctypes.memmove(start, copy, size)

    def _redirect(self, address, size):
        words = (c_size_t * (_round_up(size, 16) // 8))()
        ctypes.memmove(words, address, size)
        live = allocations.copy()
        for i, word in enumerate(words[: size // 8]):
            start = max((start for start in live if start <= word), default=None)
            if start and word <= start + live[start]:
                if start not in self._copies:
                    self._copies[start] = self._copy(start, live[start]), live[start]
                words[i] = self._copies[start][0] + word - start
        return words

    def _copy(self, start, size):
        room = _round_up(size, mmap.PAGESIZE)
        pages = mmap.mmap(-1, GUARD + room + GUARD, mmap.MAP_PRIVATE)
        self._maps.append(pages)
        first = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + GUARD
        for guard in (first - GUARD, first + room):
            if _libc.mprotect(guard, GUARD, 0):
                raise MemoryError("cannot protect a guard page")
        ctypes.memset(first, 0xFF, room)
        if self._end_alignment:
            first += room - _round_up(size, self._end_alignment)
        ctypes.memmove(first, start, size)
        return first
