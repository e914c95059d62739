"""Tracks which lanes of a batch are blocked, and on what."""

from typing import Protocol


class Obstacle(Protocol):
    def describe(self) -> str:
        """Says what the waiters are missing, for a deadlock report."""


class Waits:
    def __init__(self) -> None:
        self.bits = 0
        self.on: dict[Obstacle, int] = {}

    def block(self, obstacle: Obstacle, bits: int) -> None:
        self.on[obstacle] = self.on.get(obstacle, 0) | bits
        self.bits |= bits

    def wake(self, obstacle: Obstacle) -> None:
        self.bits &= ~self.on.pop(obstacle, 0)
