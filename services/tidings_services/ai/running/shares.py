"""Keeps one user from filling a replica's slots, however few of them there are."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tidings import Owner, Snooze

_SNOOZE_SECONDS = 1


class Shares:
    def __init__(self, slots: int) -> None:
        self._share = max(1, slots // 2)
        self._running: Counter[Owner] = Counter()

    @contextmanager
    def slot(self, owner: Owner) -> Iterator[None]:
        if self._running[owner] >= self._share:
            raise Snooze(_SNOOZE_SECONDS, "The owner's other tasks have half of the slots.")
        self._running[owner] += 1
        try:
            yield
        finally:
            self._running[owner] -= 1
            if not self._running[owner]:
                del self._running[owner]
