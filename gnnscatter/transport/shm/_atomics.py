"""The compiled half of `ShmSignals`: release stores, acquire loads, and a futex to sleep on.

Importing this imports Numba, which is slow.
"""

from numba import types
from numba.extending import register_jitable

from ..._kernels.cpu import compiled, load_acquire, pause, pointer, store_release

_FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 0, 1, 2**31 - 1
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 5))


@register_jitable
def _words(cell: int, count: int) -> int:
    """Two triples follow the counter and alternate: a rank can be one round ahead of a reader."""
    return cell + 8 + 24 * (count & 1)


def _post_and_collect(
    cells: int, stride: int, ranks: int, poster: int, count: int,
    digest: int, origin: int, flags: int, spins: int, futex: int,
) -> int:  # fmt: skip
    """Post `count` in the cell of `poster`, if not negative. Then look for it in `ranks` cells.

    Returns the OR of their flags, -1 if a digest or origin differs, or -2 after `spins` misses.
    """
    if poster >= 0:
        mine = cells + poster * stride
        words = pointer(_words(mine, count), "int64")
        words[0], words[1], words[2] = digest, origin, flags
        store_release(mine, count)
        _syscall(futex, mine, _FUTEX_WAKE, _EVERYONE, 0)
    merged = 0
    for peer in range(ranks):
        cell = cells + peer * stride
        while load_acquire(cell) < count:
            pause()
            spins -= 1
            if spins < 0:
                return -2
        words = pointer(_words(cell, count), "int64")
        merged |= words[2] if words[0] == digest and words[1] == origin else -1
    return merged


def _sleep(cell: int, count: int, timespec: int, futex: int) -> None:
    seen = load_acquire(cell)
    if seen < count:
        _syscall(futex, cell, _FUTEX_WAIT, seen & 0xFFFFFFFF, timespec)


post_and_collect, sleep = compiled(_post_and_collect), compiled(_sleep)
