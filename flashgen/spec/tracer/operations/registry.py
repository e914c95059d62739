"""The table of operations, and the types of their results."""

from collections.abc import Callable
from typing import Any

from flashgen.spec.tracer.terms import BOUNDS, WRAPPING, Term, Untraceable, fits, literal

Operation = Callable[..., Term]
OPERATIONS: dict[str, Operation] = {}


def named(names: str, adapt: Callable[[Operation], Operation] = lambda x: x) -> Callable[[Operation], Operation]:
    def register(function: Operation) -> Operation:
        OPERATIONS.update(dict.fromkeys(names.split(), adapt(function)))
        return function

    return register


def elementwise(names: str) -> Callable[[Operation], Operation]:
    """Registers an operation whose result has its operands' common type."""
    return named(names, promoting)


def promoting(function: Operation) -> Operation:
    """Returns the operation that refuses whatever may not fit its operands' small integer type.

    Eager code would wrap around, but PyTorch and NumPy differ on a number that does not fit, and on a row's type.
    """

    def operation(*args: Any, **kwargs: Any) -> Term:
        result, given = function(*args, **kwargs), (*args, *kwargs.values())
        terms = [x for x in given if isinstance(x, Term) and x.type != "bool"]
        typed = [x for x in terms if x.length] or terms  # in PyTorch, no single number widens a row
        if not typed or not all(x.dtype for x in typed):
            return result
        numbers = [*terms, *(literal(x) for x in given if type(x) in (int, float)), result]
        if any(x.type == "float" for x in numbers):
            return result
        ends = [literal(end) for x in typed for end in BOUNDS[x.dtype]]
        dtype = next((name for name in WRAPPING if all(fits(end, name) for end in ends)), "")
        if dtype and not all(fits(x, dtype) for x in numbers):
            raise Untraceable(
                f"it computes in {dtype}, where an operand or the result may wrap around: "
                f"convert the {dtype} value first, with .int() or .astype(np.int32)"
            )
        return result if result.type == "bool" else result._replace(dtype=dtype)

    return operation
