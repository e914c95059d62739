"""The values of a trace, and the rules for their types.

An integer has 32 bits where its bounds prove that it fits them, and otherwise 64. So a product of indices does not
overflow, as it would in int32 tensors.
"""

import functools
import math
from contextvars import ContextVar
from typing import Any, NamedTuple

from flashgen.errors import ArgumentError
from flashgen.spec.expr import LANE, ONE, SCORE, ZERO, Expr, nodes
from flashgen.spec.expr.graph import is_position
from flashgen.spec.expr.ops import STEPS
from flashgen.spec.functions import ELEMENT_TYPES, MAX_NDIM, MAX_NODES, MAX_ROW

INT, LONG = 2**31, 2**63  # each type holds the integers from minus this up to, but not including, this
FP32_OVERFLOW = 2.0**128 - 2.0**103  # this is the least number that rounds to infinity
BOUNDS = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-(2**15), 2**15 - 1),
    "int32": (-INT, INT - 1),
    "int64": (-LONG, LONG - 1),
    "uint64": (0, LONG - 1),  # only of a sum
}
WRAPPING = "int8", "uint8", "int16", "uint64"  # eager code keeps these types, so that modest values wrap around
_NUMBER_TYPES = {bool: "bool", int: "int", float: "float"}
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class Untraceable(ArgumentError):
    """The function did something that cannot become CUDA. `trace` adds the user's line to the message."""


class Term(NamedTuple):
    """One number for each score, or a short row of them."""

    expr: Expr
    low: int = 0  # these two bound an integer
    high: int = 1
    length: int = 0  # of a row, whose element LANE the expression gives; 0 for one number
    from_array: bool = False  # whether it comes from an int32 or int64 array, whose bounds say little
    is_double: bool = False  # whether it comes from data in float64, which a kernel rounds to fp32
    dtype: str = ""  # its type in eager mode, if that is one of WRAPPING

    @property
    def type(self) -> str:
        return self.expr.type


Number = bool | int | float
Operand = Term | Number


class Tape:
    """What one trace has captured. Its arrays and numbers are named by their places here."""

    def __init__(self, kind: str, device: Any) -> None:
        self.kind, self.device = kind, device
        self.arrays: list[Any] = []
        self.shapes: list[tuple[int, ...]] = []
        self.forms: list[tuple[int, str, bool]] = []  # each array's axes, its dtype, and whether it needs a gradient
        self.numbers: list[int | float] = []
        self.steps = 0  # the operations and reads so far
        self.guards_gradients = False  # whether a backward pass may follow, which a custom one would be missing from

    def place_of(self, array: Any) -> int:
        for place, known in enumerate(self.arrays):
            if known is array:
                return place
        shape, dtype = tuple(map(int, array.shape)), dtype_name(array.dtype)
        if dtype not in ELEMENT_TYPES:
            raise Untraceable(f"a captured array has the dtype {dtype}: convert it to a signed integer or to float32")
        if len(shape) > MAX_NDIM:
            raise Untraceable(f"a captured array has {len(shape)} axes, and the limit is {MAX_NDIM}: merge some")
        if shape and not 0 < min(shape) <= max(shape) < INT:
            raise Untraceable(f"a captured array has the shape {shape}: each axis must have 1 to 2^31 - 1 elements")
        self.arrays.append(array)
        self.shapes.append(shape)
        self.forms.append((len(shape), dtype, self.kind == "score" and getattr(array, "requires_grad", False) is True))
        return len(self.arrays) - 1


TAPE: ContextVar[Tape] = ContextVar("tape")


@functools.cache  # a library's dtype is slow to print
def dtype_name(dtype: Any) -> str:
    """Returns the project's name for a dtype of any library, or for one of Python's number types."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return _DTYPES.get(name, name)


def node(op: str, type: str, *args: Term, low: int = 0, high: int = 1, name: str = "") -> Term:
    """Returns the term for an operation on terms of the right types."""
    length, from_array, is_double = 0, False, False
    for arg in args:
        if arg.length and length and arg.length != length:
            raise Untraceable(f"rows of length {length} and {arg.length} are combined: give them one length")
        length, from_array, is_double = length or arg.length, from_array or arg.from_array, is_double or arg.is_double
    if is_double and _magnifies_rounding(op, args):
        raise Untraceable(
            "it subtracts, compares or rounds float64 data, which a kernel would first round to float32: "
            "use integers, or if float32 is precise enough, say so with .float() or .astype(np.float32)"
        )
    expr = Expr(op, tuple([arg.expr for arg in args]), name, type)
    return Term(expr, low, high, length, from_array, is_double and type == "float")


def _magnifies_rounding(op: str, args: tuple[Term, ...]) -> bool:
    """Returns whether the result can rest on digits that fp32 lacks, as the difference of two timestamps does."""
    if op == "sub" and all(arg.is_double for arg in args):
        return True
    if op == "add":
        return all(arg.is_double for arg in args) and any(arg.expr.op == "neg" for arg in args)
    exprs = [arg.expr for arg in args]
    return (op == "sub" or op in STEPS) and ZERO not in exprs and SCORE not in nodes(*exprs)


def second_axis() -> Untraceable:
    return Untraceable(
        "a row gets a second axis, and only one can be traced: index every other axis, even one of length 1, "
        "and to pair the elements of two rows, loop over one of them"
    )


def too_long() -> Untraceable:
    return Untraceable(f"it has more than the limit of {MAX_NODES} operations: compute part of it into an array first")


# Leaves


def literal(value: Number) -> Term:
    """Returns a number that is compiled into the kernel."""
    if isinstance(value, bool | float):
        return Term(Expr("constant", (), repr(value), "bool" if isinstance(value, bool) else "float"))
    if not -LONG <= value < LONG:
        raise Untraceable(f"an integer of {value.bit_length()} bits is used: it must fit int64")
    return Term(Expr("constant", (), repr(value), "int" if -INT <= value < INT else "long"), value, value)


def as_term(x: Operand) -> Term:
    """Returns a term as it is, and a number as a run-time argument, unless no argument can hold it."""
    if isinstance(x, Term):
        return x
    if type_of(x) == "float" and not abs(x) < FP32_OVERFLOW:
        if math.isnan(x):
            raise Untraceable("a NaN is used as a number: use -inf to hide a score")
        return literal(math.copysign(math.inf, x))
    if isinstance(x, bool) or (isinstance(x, int) and not -INT < x < INT):
        return literal(x)
    numbers = TAPE.get().numbers
    numbers.append(x)
    if isinstance(x, float):
        return Term(Expr("number", (), str(len(numbers) - 1)))
    return Term(Expr("number", (), str(len(numbers) - 1), "int"), x, x)


def lane(length: int) -> Term:
    if length > MAX_ROW:
        raise Untraceable(f"a row has {length} elements, and the limit is {MAX_ROW}: index that axis too")
    return Term(LANE, 0, length - 1, length)


def as_index(x: Operand) -> Term:
    if type_of(x) not in ("int", "long"):
        raise Untraceable(f"an index is a {type_of(x)}: convert it with .long() or .astype(int)")
    x = as_term(x)
    if x.expr.op == "widen":
        return x._replace(expr=x.expr.args[0])
    return node("saturate", "int", x, low=max(x.low, -INT), high=min(x.high, INT - 1)) if x.type == "long" else x


def gather(place: int, dtype: str, *indices: Operand) -> Term:
    read = node("gather", ELEMENT_TYPES[dtype], *map(as_index, indices), name=str(place))
    low, high = BOUNDS.get(dtype, (0, 1))
    wrapping = dtype if dtype in WRAPPING else ""
    return Term(read.expr, low, high, read.length, dtype in ("int32", "int64"), dtype == "float64", wrapping)


# Casts


def type_of(x: Operand) -> str:
    if isinstance(x, Term):
        return x.expr.type
    return _NUMBER_TYPES[type(x)]


def as_float(x: Operand) -> Term:
    if not isinstance(x, Term):
        return as_term(x * 1.0)
    if x.type == "float":
        return x
    if x.type == "bool":
        return node("where", "float", x, Term(ONE), Term(ZERO))
    op, args = x.expr.op, x.expr.args
    if op == "widen":
        return as_float(x._replace(expr=args[0]))
    if op == "abs" and is_position(args[0]):  # a float's absolute value costs no instruction
        return node("abs", "float", as_float(x._replace(expr=args[0])))
    return node("convert", "float", x)


def as_integer(x: Operand) -> Term:
    if not isinstance(x, Term):
        return as_term(math.trunc(x))
    if x.type == "bool":
        return node("where", "int", x, literal(1), literal(0))
    return node("trunc", "long", x, low=-LONG, high=LONG - 1) if x.type == "float" else x


def as_bool(x: Operand) -> Term:
    if not isinstance(x, Term):
        return literal(x * 1.0 != 0)
    if x.type == "bool":
        return x
    return node("ne", "bool", x, Term(Expr("constant", (), "0.0" if x.type == "float" else "0", x.type)))


def fits(x: Term, dtype: str) -> bool:
    return BOUNDS[dtype][0] <= x.low and x.high <= BOUNDS[dtype][1]


def widened(x: Term) -> Term:
    if x.type == "long":
        return x
    if x.expr.op == "constant":
        return x._replace(expr=Expr("constant", (), x.expr.name, "long"))
    return node("widen", "long", x, low=x.low, high=x.high)


def narrowed(x: Term) -> Term:
    """Returns the low 32 bits of an integer."""
    if x.type == "int":
        return x
    low, high = (x.low, x.high) if fits(x, "int32") else (-INT, INT - 1)
    return node("narrow", "int", x, low=low, high=high)


def integer_node(op: str, low: int, high: int, *args: Term, condition: tuple[Term, ...] = ()) -> Term:
    """Returns an operation on integers whose result has these bounds, in a type that holds it and its arguments."""
    if low >= -INT and high < INT and all([arg.expr.type == "int" for arg in args]):  # noqa: C419
        return node(op, "int", *condition, *args, low=low, high=high)
    if low < -LONG or high >= LONG:
        low, high = -LONG, LONG - 1
    return node(op, "long", *condition, *map(widened, args), low=low, high=high)


def alike(a: Operand, b: Operand) -> tuple[Term, Term]:
    """Returns two operands in one type, which is a float or an integer."""
    if "float" in (type_of(a), type_of(b)):
        return as_float(a), as_float(b)
    a, b = as_integer(a), as_integer(b)
    return (a, b) if a.type == b.type else (widened(a), widened(b))
