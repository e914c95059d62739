"""Turns a user's score or mask function into an expression graph, by calling it on values that overload operators.

It imports neither PyTorch nor NumPy. Every call is traced afresh, so a changed array or number is never missed.
"""

from flashgen.spec.tracer.operands import captured, operation_name
from flashgen.spec.tracer.operations import OPERATIONS
from flashgen.spec.tracer.run import trace

__all__ = ["OPERATIONS", "captured", "operation_name", "trace"]
