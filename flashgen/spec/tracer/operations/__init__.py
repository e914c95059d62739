"""What a traced function may call, by its name in PyTorch, in NumPy or in Python's `operator`.

Each takes terms and plain numbers, and names its parameters as PyTorch does. A number becomes a run-time argument,
except where compiling it in saves many instructions: a small divisor or exponent, a shift, or a bit mask.
"""

from flashgen.spec.tracer.operations import arithmetic, casts, floats, logic, rows
from flashgen.spec.tracer.operations.registry import OPERATIONS

__all__ = ["OPERATIONS", "arithmetic", "casts", "floats", "logic", "rows"]
