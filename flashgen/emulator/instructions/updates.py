"""Implements read-modify-write on global memory, for atomics and bulk reductions."""

from collections.abc import Callable

import numpy as np

from flashgen.emulator.dtypes import UNITS, Vector
from flashgen.emulator.instructions.rounding import flush
from flashgen.emulator.memory import Memory


def add_floats(old: Vector, value: Vector) -> Vector:
    """In global memory, fp32 adds round to nearest even, and flush subnormal inputs and results."""
    return flush(flush(old) + flush(value))


def update(memory: Memory, addresses: Vector, operation: Callable[..., Vector], *operands: Vector) -> Vector:
    """Applies the operation at each address in order, and returns the old values. An operand has a row per address.

    Only equal addresses need to be serialized, so each round performs the next access to every address at once.
    """
    dtype, width = operands[0].dtype, operands[0][0].nbytes
    order = np.argsort(addresses, kind="stable")
    starts = np.flatnonzero(np.diff(addresses.take(order), prepend=-1))
    counts, distinct = np.diff(starts, append=order.size), addresses.take(order.take(starts))
    cells = memory.gather(distinct, width).view(dtype).reshape(distinct.size, -1)
    found = np.empty_like(operands[0])
    for turn in range(counts.max()):
        busy = slice(None) if turn < counts.min() else np.flatnonzero(counts > turn)
        accesses = order.take(starts[busy] + turn)
        found[accesses] = old = cells[busy]
        cells[busy] = operation(old, *(operand.take(accesses, axis=0) for operand in operands))
    memory.scatter(distinct, cells.reshape(-1).view(UNITS[width]))
    return found
