"""Implements floating-point arithmetic."""

from collections.abc import Callable

import numpy as np

from flashgen.emulator.batch import Step
from flashgen.emulator.dtypes import F64, FLOATS, PAIRS, TYPES, UNSIGNED, Type, Vector
from flashgen.emulator.hazard import unsupported
from flashgen.emulator.instructions import approximate
from flashgen.emulator.instructions.rounding import MODES, flush, round_to, saturate, sticky_sum
from flashgen.emulator.instructions.table import InstructionForm, Opcode, elementwise, instruction
from flashgen.emulator.registers import Operands

Function = Callable[..., Vector]
_ELEMENTS = FLOATS | PAIRS

# Each operation has its arity, its round-to-nearest form, and a float64 form that can be rounded in any direction.
_ROUNDED: dict[str, tuple[int, Function, Function]] = {
    "add": (2, np.add, sticky_sum),
    "sub": (2, np.subtract, lambda a, b: sticky_sum(a, -b)),
    "mul": (2, np.multiply, np.multiply),
    "div": (2, np.divide, np.divide),
    "rcp": (1, np.reciprocal, np.reciprocal),
    "sqrt": (1, np.sqrt, np.sqrt),
    "fma": (3, lambda a, b, c: (a.astype(F64) * b + c).astype(a.dtype), lambda a, b, c: sticky_sum(a * b, c)),
}


def _finish(opcode: Opcode, name: str, function: Function) -> Function:
    """Wraps a function with what these instructions share: `.ftz`, `.sat` and packed pairs."""
    if opcode.flag("ftz"):
        function = _around(function, flush, flush)
    if opcode.flag("sat"):
        function = _around(function, lambda x: x, saturate)
    if name in PAIRS:
        function = _around(function, lambda x: x.view(PAIRS[name]), lambda x: x.view(TYPES[name]))
    return function


def _around(function: Function, before: Function, after: Function) -> Function:
    return lambda *operands: after(function(*map(before, operands)))


def _form(opcode: Opcode, name: str, arity: int, function: Function) -> InstructionForm:
    return elementwise(_finish(opcode, name, function), TYPES[name], *[TYPES[name]] * arity)


def _in_float64(function: Function, dtype: Type, mode: str) -> Function:
    return _around(function, lambda x: x.astype(F64), lambda x: round_to(x, dtype, mode))


@instruction(*approximate.NAMES, when=("approx", "full"))
def _approximate(opcode: Opcode) -> InstructionForm:
    full = opcode.one_of(("approx", "full")) == "full"
    name = opcode.one_of(_ELEMENTS)
    function = approximate.worst_case(opcode.name + ".full" * full, _ELEMENTS[name], ftz="ftz" in opcode.modifiers)
    return _form(opcode, name, 2 if opcode.name == "div" else 1, function)


@instruction(*_ROUNDED, when=_ELEMENTS)
def _rounded(opcode: Opcode) -> InstructionForm:
    name = opcode.one_of(_ELEMENTS)
    mode = opcode.choice(MODES) or "rn"
    dtype = _ELEMENTS[name]
    if dtype is F64 and (mode != "rn" or opcode.name == "fma"):
        raise unsupported("float64 arithmetic that needs more than float64 to round")
    arity, nearest, exact = _ROUNDED[opcode.name]
    native = mode == "rn" and dtype.itemsize >= 4
    return _form(opcode, name, arity, nearest if native else _in_float64(exact, dtype, mode))


@instruction("abs", "neg", when=_ELEMENTS)
def _sign(opcode: Opcode) -> InstructionForm:
    return _form(opcode, opcode.one_of(_ELEMENTS), 1, np.abs if opcode.name == "abs" else np.negative)


@instruction("copysign")
def _copysign(opcode: Opcode) -> InstructionForm:
    dtype = FLOATS[opcode.one_of(("f32", "f64"))]
    return elementwise(lambda sign, magnitude: np.copysign(magnitude, sign), dtype, dtype, dtype)


def extreme_of(which: str, dtype: Type, *, keep_nan: bool) -> Function:
    """Returns PTX's "min" or "max", over any number of vectors."""
    bits = UNSIGNED[dtype.itemsize]
    propagating, ignoring, tie = (
        (np.maximum, np.fmax, np.bitwise_and) if which == "max" else (np.minimum, np.fmin, np.bitwise_or)
    )
    pick = propagating if keep_nan else ignoring

    def extreme(a: Vector, *others: Vector) -> Vector:
        for b in others:
            result = pick(a, b)
            if not result.all():  # PTX puts -0 below +0, and NumPy does not
                result = np.where(a == b, tie(a.view(bits), b.view(bits)).view(a.dtype), result)
            a = result
        return a

    return extreme


@instruction("min", "max", when=_ELEMENTS)
def _extreme(opcode: Opcode) -> InstructionForm:
    name = opcode.one_of(_ELEMENTS)
    extreme = extreme_of(opcode.name, _ELEMENTS[name], keep_nan=opcode.flag("NaN"))
    function, dtype = _finish(opcode, name, extreme), TYPES[name]

    def bind(operands: Operands) -> Step:
        operands.expect(3, 4)
        return elementwise(function, *[dtype] * len(operands.tokens)).bind(operands)

    return InstructionForm(bind)
