"""Whose turn it is: threads that wait on global memory yield, and under a seed any may be held back for a while."""

from collections.abc import Hashable

import numpy as np

from flashgen.emulator.dtypes import Vector
from flashgen.emulator.lanes import to_bits

_PATIENCE = 256
_RESHUFFLES = 1 / 16  # the chance at each basic block
_OVERTAKES = 3 / 4


class Turns:
    """Threads fall `asleep` before each poll, and wake together once nothing else can run.

    Those that are `held` run only when no others can.
    """

    def __init__(self, random: np.random.Generator | None) -> None:
        self.asleep = 0
        self.held = 0
        self._random = random
        self._seen: set[int] = set()
        self._idle_rounds = 0

    def observe(self, sight: Hashable) -> None:
        """What a poll found, and where. Anything new may be what some thread waits for."""
        if (key := hash(sight)) not in self._seen:
            self._seen.add(key)
            self._idle_rounds = 0

    def wake(self) -> bool:
        """Let some more threads run. False if there are none, or only sleepers that have long seen nothing new."""
        if self.held and self._random:
            # Sleepers may go first, so that a block can overtake a warp of the one that it waits for.
            if self.asleep and self._random.random() < _OVERTAKES:
                self.asleep = 0
            else:
                self.held = 0
            return True
        if not self.asleep or self._idle_rounds >= _PATIENCE:
            self._idle_rounds = 0
            return False
        self.asleep = 0
        self._idle_rounds += 1
        return True

    def vary(self, groups: Vector) -> None:
        """Now and then, hold back another half of the groups. `groups` gives each lane the first lane of its own."""
        if self._random and self._random.random() < _RESHUFFLES:
            self.held = to_bits(self._random.integers(2, size=groups.size, dtype=bool)[groups])

    def hurries(self) -> bool:
        """Whether writes that may land late do so at once."""
        return self._random is not None and self._random.random() < 1 / 2

    def order(self, count: int) -> Vector:
        """For accesses that one instruction makes at the same time."""
        return self._random.permutation(count) if self._random else np.arange(count)
