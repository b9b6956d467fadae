"""The tally of what a GPU would have been asked to do."""

from collections import Counter

count = Counter()
"""Totals since the last `count.clear()`.

"launch"                    kernels, memsets, copies on a device, sorts and library calls
"sync"                      waits of the host: copies to it, blocking copies from it, explicit
                            synchronisations, and library calls that wait
"d2h", "h2d", "d2d"         copies to the host, from it and on a device
"d2h bytes", ...            their sizes
"compile"                   modules that CuPy asked for, whether or not they were cached
"thrust sort"               sorts
("kernel", name)            launches of one kernel
(routine, *shape)           calls of cuBLAS and cuSOLVER. The routine's name ends in " LOOP" if
                            CuPy calls it once for each matrix, and each of those is a launch
"""

_idle = True


def launched(key=None, times=1):
    global _idle
    _idle = False
    count["launch"] += times
    if key:
        count[key] += 1


def waited(times=1):
    global _idle
    _idle = True
    count["sync"] += times


def synchronised():
    """CuPy follows each copy to the host with a synchronisation. Together they are one wait."""
    if not _idle:
        waited()


def copied(direction, size, blocking):
    global _idle
    _idle = False
    count[direction] += 1
    count[f"{direction} bytes"] += size
    if direction == "d2d":
        launched()
    elif blocking or direction == "d2h":
        waited()
