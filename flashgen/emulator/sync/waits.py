"""Tracks which lanes of a batch are blocked, and on what."""

from typing import Protocol


class Blocker(Protocol):
    def describe(self) -> str:
        """Says what the waiters are missing, for a deadlock report."""


class Waits:
    def __init__(self) -> None:
        self.bits = 0
        self.on: dict[Blocker, int] = {}

    def block(self, blocker: Blocker, bits: int) -> None:
        self.on[blocker] = self.on.get(blocker, 0) | bits
        self.bits |= bits

    def wake(self, blocker: Blocker) -> None:
        self.bits &= ~self.on.pop(blocker, 0)
