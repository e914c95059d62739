"""Whose turn it is, when threads wait for each other through global memory."""

from collections.abc import Hashable

_PATIENCE = 256


class Turns:
    """Threads fall `asleep` before each poll, and wake together once nothing else can run."""

    def __init__(self) -> None:
        self.asleep = 0
        self._seen: set[int] = set()
        self._idle_rounds = 0

    def observe(self, sight: Hashable) -> None:
        """What a poll found, and where. Anything new may be what some thread waits for."""
        if (key := hash(sight)) not in self._seen:
            self._seen.add(key)
            self._idle_rounds = 0

    def wake(self) -> bool:
        """False if nobody sleeps, or if the sleepers have long seen nothing new."""
        if not self.asleep or self._idle_rounds >= _PATIENCE:
            self._idle_rounds = 0
            return False
        self.asleep = 0
        self._idle_rounds += 1
        return True
