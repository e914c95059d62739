"""Assigns each operand a slot in a batch's list of register vectors."""

import re
import struct
from collections.abc import Container, Mapping

import numpy as np

from flashgen.emulator.batch import SPECIAL_REGISTERS, Batch
from flashgen.emulator.dtypes import F32, F64, PRED, S64, U32, UNSIGNED, Type, Vector, poison
from flashgen.emulator.hazard import unsupported
from flashgen.emulator.parser import Statement
from flashgen.emulator.shared import RANK_SHIFT
from flashgen.scalars import counted

_SINK = 0  # the slot of `_`, and of results that nothing reads
_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+([-\w]+))?\]")
_INTEGER = re.compile(r"(-?(?:0[xX][0-9a-fA-F]+|0|[1-9]\d*))U?")
_FLOAT = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")


def integer(token: str) -> int:
    match = _INTEGER.fullmatch(token)
    if not match:
        raise unsupported(f"the operand `{token}`")
    return int(match[1], 0)


class RegisterFile:
    """Gives slots to constants and special registers too, so that an instruction reads all its sources alike."""

    def __init__(self, types: Mapping[str, Type], symbols: Mapping[str, int], shared: Container[str]) -> None:
        self.types = types
        self.symbols = symbols
        self._shared = shared
        self.slots = {"_": _SINK}
        self._size = 1
        self._free_slots: list[int] = []
        self._unset: dict[int, Type] = {}
        # keyed by bits, type and whether it is a shared address
        self._constants: dict[tuple[int, Type, bool], int] = {}
        self._specials: dict[str, int] = {}

    def _new_slot(self) -> int:
        self._size += 1
        return self._size - 1

    def keep(self, name: str) -> None:
        """Gives a register a slot for the whole kernel. It starts as NaN."""
        self.slots[name] = slot = self._new_slot()
        self._unset[slot] = self.types[name]

    def allocate(self, name: str) -> None:
        """Gives a register a slot until `release`. Reuse frees dead vectors, and keeps live ones in the CPU cache."""
        self.slots[name] = self._free_slots.pop() if self._free_slots else self._new_slot()

    def release(self, name: str) -> None:
        self._free_slots.append(self.slots.pop(name))

    def register(self, name: str, dtype: Type) -> int:
        declared = self.types.get(name)
        if declared is None:
            if name == "_":
                return _SINK
            raise unsupported(f"the operand `{name}`")
        if declared.itemsize != dtype.itemsize:
            raise unsupported(f"the {8 * declared.itemsize}-bit register {name} as a {8 * dtype.itemsize}-bit operand")
        return self.slots[name]

    def source(self, token: str, dtype: Type) -> int:
        if token in self.types:
            return self.register(token, dtype)
        if token in SPECIAL_REGISTERS and dtype.itemsize == U32.itemsize:
            if token not in self._specials:
                self._specials[token] = self._new_slot()
            return self._specials[token]
        key = (self._constant_bits(token, dtype), dtype, token.partition("+")[0] in self._shared)
        if key not in self._constants:
            self._constants[key] = self._new_slot()
        return self._constants[key]

    def _constant_bits(self, token: str, dtype: Type) -> int:
        symbol, _, offset = token.partition("+")
        if symbol in self.symbols:
            return self.symbols[symbol] + integer(offset or "0")
        if _FLOAT.fullmatch(token) and len(token) == 2 + 2 * dtype.itemsize:
            return int(token[2:], 16)
        if dtype in (F32, F64) and re.fullmatch(r"-?\d+\.\d*", token):
            return int.from_bytes(struct.pack(f"<{dtype.char}", float(token)), "little")
        value = integer(token)
        if value and dtype.kind not in "biu":
            raise unsupported(f"the integer {token} as a floating-point operand")
        return int(value != 0) if dtype is PRED else value % (1 << 8 * dtype.itemsize)

    def initial(self, batch: Batch) -> list[Vector]:
        unset = {dtype: poison(batch.total, dtype) for dtype in {U32, *self._unset.values()}}
        vectors = [unset[U32]] * self._size
        for slot, dtype in self._unset.items():
            vectors[slot] = unset[dtype]
        for (bits, dtype, shared), slot in self._constants.items():
            value = bits + (batch.rank << RANK_SHIFT) if shared else bits
            vectors[slot] = np.full(batch.total, value, UNSIGNED[dtype.itemsize]).view(dtype)
        for name, slot in self._specials.items():
            vectors[slot] = batch.special(name)
        return vectors


class Operands:
    """Resolves one statement's operands to slots."""

    def __init__(self, statement: Statement, file: RegisterFile) -> None:
        self.tokens = statement.operands
        self._statement = statement
        self.chained = statement.chained
        self.file = file

    @property
    def line(self) -> int:
        return self._statement.line

    def expect(self, *counts: int) -> None:
        if len(self.tokens) not in counts:
            raise unsupported(f"this instruction with {counted(len(self.tokens), 'operand')}")

    def elements(self, position: int) -> list[str]:
        """Returns the parts of `{a, b}` or `a|b`, or else the operand alone."""
        return self.tokens[position].strip("{}").replace("|", ",").split(",")

    def source(self, position: int, dtype: Type) -> int:
        return self.file.source(self.tokens[position].strip("{}"), dtype)

    def sources(self, position: int, dtype: Type, count: int) -> list[int]:
        return [self.file.source(token, dtype) for token in self.vector(position, count)]

    def target(self, position: int, dtype: Type) -> int:
        return self.file.register(self.tokens[position].strip("{}"), dtype)

    def targets(self, position: int, dtype: Type, count: int) -> list[int]:
        return [self.file.register(token, dtype) for token in self.vector(position, count)]

    def vector(self, position: int, count: int) -> list[str]:
        tokens = self.elements(position)
        if len(tokens) != count:
            raise unsupported(f"{counted(len(tokens), 'register')} where this instruction takes {count}")
        return tokens

    def condition(self, position: int) -> tuple[int, bool]:
        """Returns a predicate's slot, and whether it is negated."""
        token = self.tokens[position]
        return self.file.source(token.removeprefix("!"), PRED), token.startswith("!")

    def holder(self, token: str, dtype: Type) -> Type:
        """Returns the type to access a register as. A load, store or conversion allows one wider than its own."""
        size = self.file.types.get(token, dtype).itemsize
        return UNSIGNED[size] if size > dtype.itemsize else dtype

    def address(self, position: int) -> tuple[int, int]:
        """Returns the slot of the base address, which has 32 or 64 bits, and the constant offset."""
        return self.address_in(self.tokens[position])

    def address_in(self, token: str) -> tuple[int, int]:
        match = _ADDRESS.fullmatch(token)
        if not match:
            raise unsupported(f"the address `{token}`")
        return self.file.source(match[1], self.file.types.get(match[1], S64)), integer(match[2] or "0")
