"""Implements logic, shifts and bit fields."""

from collections.abc import Callable

import numpy as np

from flashgen.emulator.batch import Step
from flashgen.emulator.dtypes import INTEGERS, S32, TYPES, U32, U64, UNSIGNED, Vector
from flashgen.emulator.instructions.table import InstructionForm, Opcode, apply, elementwise, instruction
from flashgen.emulator.registers import Operands, integer

_LOGIC: dict[str, Callable[[Vector, Vector], Vector]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_WORDS = ("b32", "b64")
_NUMBERS = ("u32", "u64", "s32", "s64")


@instruction(*_LOGIC, "not")
def _logic(opcode: Opcode) -> InstructionForm:
    dtype = TYPES[opcode.one_of(("pred", "b16", *_WORDS))]
    if opcode.name == "not":
        return elementwise(np.invert, dtype, dtype)
    return elementwise(_LOGIC[opcode.name], dtype, dtype, dtype)


@instruction("lop3")
def _lop3(opcode: Opcode) -> InstructionForm:
    opcode.require("b32")

    def bind(operands: Operands) -> Step:
        operands.expect(5)
        rows = [row for row in range(8) if integer(operands.tokens[4]) >> row & 1]

        def look_up(a: Vector, b: Vector, c: Vector) -> Vector:
            result = np.zeros_like(a)
            for row in rows:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            return result

        return apply(look_up, operands.target(0, U32), [operands.source(i, U32) for i in (1, 2, 3)], (U32,) * 3)

    return InstructionForm(bind)


@instruction("shl", "shr")
def _shift(opcode: Opcode) -> InstructionForm:
    """Implements the shifts. NumPy, like PTX, shifts everything out when the count reaches the width."""
    dtype = INTEGERS[opcode.one_of(INTEGERS)]
    shift = np.left_shift if opcode.name == "shl" else np.right_shift
    if dtype.itemsize == 4:
        return elementwise(shift, dtype, dtype, dtype)
    return elementwise(lambda a, count: shift(a, np.minimum(count, 64).astype(dtype)), dtype, dtype, U32)


@instruction("shf")
def _funnel_shift(opcode: Opcode) -> InstructionForm:
    left, clamp = opcode.one_of(("l", "r")) == "l", opcode.one_of(("clamp", "wrap")) == "clamp"
    opcode.require("b32")

    def shift(low: Vector, high: Vector, count: Vector) -> Vector:
        count = np.minimum(count, 32) if clamp else count & 31
        shifted: Vector = high << count | low >> (32 - count) if left else low >> count | high << (32 - count)
        return shifted

    return elementwise(shift, U32, U32, U32, U32)


@instruction("bfe")
def _extract(opcode: Opcode) -> InstructionForm:
    dtype = INTEGERS[opcode.one_of(_NUMBERS)]
    width = 8 * dtype.itemsize

    def extract(a: Vector, start: Vector, length: Vector) -> Vector:
        spare = (width - np.minimum(length & 0xFF, width)).astype(dtype)
        field: Vector = a >> (start & 0xFF).astype(dtype) << spare >> spare
        return field

    return elementwise(extract, dtype, dtype, U32, U32)


@instruction("bfi")
def _insert(opcode: Opcode) -> InstructionForm:
    dtype = INTEGERS[opcode.one_of(_WORDS)]

    def insert(field: Vector, into: Vector, start: Vector, length: Vector) -> Vector:
        start = (start & 0xFF).astype(dtype)
        mask = ((1 << (length & 0xFF).astype(dtype)) - 1) << start
        merged: Vector = into & ~mask | field << start & mask
        return merged

    return elementwise(insert, dtype, dtype, dtype, U32, U32)


@instruction("bmsk")
def _mask(opcode: Opcode) -> InstructionForm:
    opcode.require("b32")
    limit = 0xFFFFFFFF if opcode.one_of(("clamp", "wrap")) == "clamp" else 31
    return elementwise(lambda start, length: ((1 << (length & limit)) - 1) << (start & limit), U32, U32, U32)


@instruction("szext")
def _extend(opcode: Opcode) -> InstructionForm:
    dtype, clamp = INTEGERS[opcode.one_of(("u32", "s32"))], opcode.one_of(("clamp", "wrap")) == "clamp"

    def extend(a: Vector, length: Vector) -> Vector:
        spare = (32 - (np.minimum(length, 32) if clamp else length & 31)).view(dtype)
        extended: Vector = a << spare >> spare
        return extended

    return elementwise(extend, dtype, dtype, U32)


@instruction("prmt")
def _permute(opcode: Opcode) -> InstructionForm:
    opcode.require("b32")

    def permute(a: Vector, b: Vector, selectors: Vector) -> Vector:
        pool = b.astype(U64) << 32 | a
        result = np.zeros_like(a)
        for position in range(4):
            selector = selectors >> 4 * position
            byte = (pool >> ((selector & 7) << 3)).astype(U32) & 0xFF
            result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
        return result

    return elementwise(permute, U32, U32, U32, U32)


def _bit_length(a: Vector) -> Vector:
    for count in (1, 2, 4, 8, 16, 32):
        a = a | a >> count
    length: Vector = np.bitwise_count(a).astype(U32)
    return length


@instruction("popc", "clz")
def _count(opcode: Opcode) -> InstructionForm:
    dtype = INTEGERS[opcode.one_of(_WORDS)]
    if opcode.name == "popc":
        return elementwise(lambda a: np.bitwise_count(a).astype(U32), U32, dtype)
    return elementwise(lambda a: 8 * dtype.itemsize - _bit_length(a), U32, dtype)


@instruction("bfind")
def _find(opcode: Opcode) -> InstructionForm:
    dtype, as_shift = INTEGERS[opcode.one_of(_NUMBERS)], opcode.flag("shiftamt")

    def find(a: Vector) -> Vector:
        position = _bit_length(np.where(a < 0, ~a, a).view(UNSIGNED[dtype.itemsize])).view(S32) - 1
        return np.where(position < 0, position, 8 * dtype.itemsize - 1 - position) if as_shift else position

    return elementwise(find, U32, dtype)


@instruction("brev")
def _reverse(opcode: Opcode) -> InstructionForm:
    dtype = INTEGERS[opcode.one_of(_WORDS)]

    def reverse(a: Vector) -> Vector:
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(dtype)

    return elementwise(reverse, dtype, dtype)
