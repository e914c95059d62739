"""Interleaves threads. Those that poll global memory yield, and with a seed any may be delayed for a while."""

from collections.abc import Hashable

import numpy as np

from flashgen.emulator.dtypes import Vector
from flashgen.emulator.lanes import to_bits

_MAX_IDLE_ROUNDS = 256
_RESHUFFLES = 1 / 16  # the chance at each basic block
_OVERTAKES = 3 / 4


class Interleaving:
    """Decides which threads may run.

    Threads fall `asleep` before each poll, and wake together once nothing else can run. Those that are `held` run only
    when no others can.
    """

    def __init__(self, random: np.random.Generator | None) -> None:
        self.asleep = 0
        self.held = 0
        self._random = random
        self._seen: set[int] = set()
        self._idle_rounds = 0

    def observe(self, observation: Hashable) -> None:
        """Records a poll's addresses and values. Anything new may be what some thread is waiting for."""
        if (key := hash(observation)) not in self._seen:
            self._seen.add(key)
            self._idle_rounds = 0

    def wake(self) -> bool:
        """Lets more threads run. Returns False if there are none, or only pollers that have long seen nothing new."""
        if self.held and self._random:
            # Sleepers may go first, so that a block can overtake a warp of the one that it waits for.
            if self.asleep and self._random.random() < _OVERTAKES:
                self.asleep = 0
            else:
                self.held = 0
            return True
        if not self.asleep or self._idle_rounds >= _MAX_IDLE_ROUNDS:
            self._idle_rounds = 0
            return False
        self.asleep = 0
        self._idle_rounds += 1
        return True

    def vary(self, groups: Vector) -> None:
        """Occasionally holds back a new random half of the groups. `groups` has the first lane of each lane's group."""
        if self._random and self._random.random() < _RESHUFFLES:
            self.held = to_bits(self._random.integers(2, size=groups.size, dtype=bool)[groups])

    def completes_early(self) -> bool:
        """Returns whether writes that may complete late do so at once this time."""
        return self._random is not None and self._random.random() < 1 / 2

    def order(self, count: int) -> Vector:
        """Returns the order in which to apply the simultaneous accesses of one instruction."""
        return self._random.permutation(count) if self._random else np.arange(count)
