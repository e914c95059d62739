"""Implements the `.approx` instructions and `div.full` with the largest error that the PTX manual allows.

A hash of the operand picks the sign of the error. So a result repeats, as it does on a GPU, and the errors of a row's
exponentials do not cancel in the softmax, as one constant factor would.
"""

from collections.abc import Callable

import numpy as np

from flashgen.emulator.dtypes import BF16, F16, F32, F64, S32, U32, U64, UNSIGNED, Type, Vector
from flashgen.emulator.hazard import unsupported
from flashgen.emulator.instructions.rounding import round_to

Function = Callable[..., Vector]
Bound = Callable[[Vector, Vector], Vector | float]  # maps the operand and the exact result to the absolute error

_HASH = np.uint32(0x9E3779B1).view(S32)
_MAGNITUDE, _SMALLEST_NORMAL, _INFINITY = 0x7FFFFFFF, 0x00800000, 0x7F800000  # a float32's bits
_UPPER_WORD = np.uint64(0xFFFFFFFF00000000)


def _side(bits: Vector) -> Vector:
    """Returns 1 or -1, from a hash of the bits."""
    side: Vector = bits * _HASH >> 31 | 1
    return side


def _off_by_ulps(function: Function, ulps: int) -> Function:
    """Adds `ulps` of error to a float32 function, where the result stays normal and the first operand is not 0."""

    def approximate(a: Vector, *others: Vector) -> Vector:
        bits = function(a, *others).view(S32)
        normal = ((bits & _MAGNITUDE) - (_SMALLEST_NORMAL + ulps)).view(U32) < _INFINITY - _SMALLEST_NORMAL - 2 * ulps
        side = _side(a.view(S32) + others[0].view(S32) * _HASH if others else a.view(S32))
        moved: Vector = bits + side * ulps * (normal & (a != 0))
        return moved.view(F32)

    return approximate


def _off_by(function: Function, bound: Bound) -> Function:
    """Moves each result to the farthest value within the bound. Zeros and infinities stay exact, as in the manual."""

    def approximate(a: Vector) -> Vector:
        wide = a.astype(F64)
        exact = function(wide)
        error, side = bound(wide, exact), _side(a.view(UNSIGNED[a.itemsize]).astype(S32))
        moved = np.where(side > 0, round_to(exact + error, a.dtype, "rm"), round_to(exact - error, a.dtype, "rp"))
        nearest = exact.astype(a.dtype)
        movable = (wide != 0) & np.isfinite(wide) & np.isfinite(nearest) & (np.abs(moved.astype(F64) - exact) <= error)
        return np.where(movable, moved, nearest)

    return approximate


def _relative(power: float) -> Bound:
    return lambda a, exact: 2.0**power * np.abs(exact)


def _absolute(power: float) -> Bound:
    return lambda a, exact: 2.0**power


def _sine_error(a: Vector, exact: Vector) -> Vector:
    """Returns the error bound of sin and cos. The manual gives none past 100 pi, where this keeps the wider one."""
    bound: Vector = np.where(np.abs(a) <= 2 * np.pi, 2.0**-20.5, 2.0**-14.7)
    return bound


def _rsqrt(a: Vector) -> Vector:
    inverse: Vector = 1 / np.sqrt(a)
    return inverse


def _fast_quotient(a: Vector, b: Vector) -> Vector:
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(F32.type(0), b), a / b)


def _of_upper_words(function: Function) -> Function:
    def cut(x: Vector) -> Vector:
        return np.where(np.isnan(x), x, (x.view(U64) & _UPPER_WORD).view(F64))

    return lambda a: cut(function(cut(a)))


_FUNCTIONS: dict[tuple[str, Type], Function] = {
    ("ex2", F32): _off_by_ulps(lambda a: np.exp2(a, dtype=F64).astype(F32), 2),
    ("rcp", F32): _off_by_ulps(np.reciprocal, 1),
    ("div", F32): _off_by_ulps(_fast_quotient, 2),
    ("div.full", F32): _off_by_ulps(np.divide, 2),
    ("lg2", F32): _off_by(np.log2, lambda a, exact: 2.0**-22 * np.maximum(np.abs(exact), 1)),
    ("sqrt", F32): _off_by(np.sqrt, _relative(-23)),
    ("rsqrt", F32): _off_by(_rsqrt, _relative(-22.9)),
    ("sin", F32): _off_by(np.sin, _sine_error),
    ("cos", F32): _off_by(np.cos, _sine_error),
    ("tanh", F32): _off_by(np.tanh, lambda a, exact: 2.0**-11 * np.abs(exact) * (np.abs(a) >= 2.0**-126)),
    ("ex2", F16): _off_by(np.exp2, _relative(-9.9)),
    ("ex2", BF16): _off_by(np.exp2, _relative(-7)),
    ("tanh", F16): _off_by(np.tanh, _absolute(-10.987)),
    ("tanh", BF16): _off_by(np.tanh, _absolute(-8)),
    ("rcp", F64): _of_upper_words(np.reciprocal),
    ("rsqrt", F64): _of_upper_words(_rsqrt),
}
NAMES = {name.partition(".")[0] for name, _ in _FUNCTIONS}


def worst_case(name: str, dtype: Type, *, ftz: bool) -> Function:
    if (name, dtype, ftz) == ("rsqrt", F64, False):
        return _rsqrt  # it is done in software, and the manual states no error
    if (name, dtype) not in _FUNCTIONS:
        raise unsupported(f"this form of {name}")
    return _FUNCTIONS[name, dtype]
