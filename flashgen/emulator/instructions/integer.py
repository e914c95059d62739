"""Implements integer arithmetic."""

from collections.abc import Callable

import numpy as np

from flashgen.emulator.dtypes import INTEGERS, SIGNED, U64, UNSIGNED, Type, Vector
from flashgen.emulator.hazard import unsupported
from flashgen.emulator.instructions.table import InstructionForm, Opcode, elementwise, instruction


def _divide(a: Vector, b: Vector) -> Vector:
    """Divides toward zero, where NumPy rounds down. A division by zero is unspecified, so it gives all ones."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _remainder(a: Vector, b: Vector) -> Vector:
    return np.where(b == 0, ~b, np.fmod(a, b))


_UNARY: dict[str, Callable[[Vector], Vector]] = {"abs": np.abs, "neg": np.negative}
_BINARY: dict[str, Callable[[Vector, Vector], Vector]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide,
    "rem": _remainder,
}


@instruction(*_UNARY, when=INTEGERS)
def _unary(opcode: Opcode) -> InstructionForm:
    dtype = INTEGERS[opcode.one_of(INTEGERS)]
    return elementwise(_UNARY[opcode.name], dtype, dtype)


@instruction(*_BINARY, when=INTEGERS)
def _binary(opcode: Opcode) -> InstructionForm:
    dtype = INTEGERS[opcode.one_of(INTEGERS)]
    function = _BINARY[opcode.name]
    if opcode.name in ("min", "max") and opcode.flag("relu"):
        return elementwise(lambda a, b: np.maximum(function(a, b), 0), dtype, dtype, dtype)
    return elementwise(function, dtype, dtype, dtype)


def _high_64(a: Vector, b: Vector) -> Vector:
    """Returns the top half of a 128-bit product, computed from 32-bit pieces."""
    x, y, low = a.view(U64), b.view(U64), 0xFFFFFFFF
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    high: Vector = ((x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)).view(a.dtype)
    signed: Vector = high - (a < 0) * b - (b < 0) * a
    return signed


def _product(part: str, dtype: Type) -> tuple[Callable[[Vector, Vector], Vector], Type]:
    if part == "lo":
        return np.multiply, dtype
    if dtype.itemsize == 8:
        if part == "wide":
            raise unsupported("a 128-bit product")
        return _high_64, dtype
    wide = (SIGNED if dtype.kind == "i" else UNSIGNED)[2 * dtype.itemsize]
    if part == "wide":
        return lambda a, b: np.multiply(a, b, dtype=wide), wide
    return lambda a, b: (np.multiply(a, b, dtype=wide) >> 8 * dtype.itemsize).astype(dtype), dtype


@instruction("mul", "mad", when=INTEGERS)
def _multiply(opcode: Opcode) -> InstructionForm:
    dtype = INTEGERS[opcode.one_of(INTEGERS)]
    product, result = _product(opcode.one_of(("lo", "hi", "wide")), dtype)
    if opcode.name == "mul":
        return elementwise(product, result, dtype, dtype)
    return elementwise(lambda a, b, c: product(a, b) + c, result, dtype, dtype, result)
