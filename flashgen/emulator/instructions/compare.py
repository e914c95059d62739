"""Implements comparison and selection."""

from collections.abc import Callable

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import FLOATS, INTEGERS, PAIRS, PRED, TYPES, U16, U32, Vector
from flashgen.emulator.instructions.rounding import flush
from flashgen.emulator.instructions.table import InstructionForm, Opcode, apply, elementwise, instruction
from flashgen.emulator.registers import Operands

Test = Callable[[Vector, Vector], Vector]
_ORDER: dict[str, Test] = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_INTEGER_TESTS: dict[str, Test] = {
    **_ORDER,
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
# A name that ends in u is also true when either side is NaN.
_FLOAT_TESTS: dict[str, Test] = {
    **_ORDER,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINE: dict[str, Test] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@instruction("setp")
def _set_predicate(opcode: Opcode) -> InstructionForm:
    name = opcode.one_of(INTEGERS | FLOATS)
    dtype, tests = TYPES[name], _FLOAT_TESTS if name in FLOATS else _INTEGER_TESTS
    plain = tests[opcode.one_of(tests)]
    test: Test = (lambda a, b: plain(flush(a), flush(b))) if name in FLOATS and opcode.flag("ftz") else plain
    combine = _COMBINE.get(opcode.choice(_COMBINE) or "")

    def bind(operands: Operands) -> Step:
        operands.expect(4 if combine else 3)
        targets = [operands.file.register(token, PRED) for token in operands.elements(0)]
        a, b = operands.source(1, dtype), operands.source(2, dtype)
        if len(targets) == 1 and not combine:
            return apply(test, targets[0], [a, b], (dtype, dtype))
        c, negated = operands.condition(3) if combine else (a, False)

        def step(batch: Batch) -> None:
            registers = batch.registers
            holds = test(registers[a].view(dtype), registers[b].view(dtype))
            results = [holds, ~holds]
            if combine:
                results = [combine(result, registers[c] ^ negated) for result in results]
            for target, result in zip(targets, results, strict=False):
                registers[target] = result

        return step

    return InstructionForm(bind)


@instruction("set")
def _set_pair(opcode: Opcode) -> InstructionForm:
    """Compares two packed pairs. Each half of the result is all ones where the test holds."""
    opcode.one_of(("u32", "s32"))
    test, half = _FLOAT_TESTS[opcode.one_of(_FLOAT_TESTS)], PAIRS[opcode.one_of(("f16x2", "bf16x2"))]

    def compare(a: Vector, b: Vector) -> Vector:
        return np.where(test(a.view(half), b.view(half)), 0xFFFF, 0).astype(U16).view(U32)

    return elementwise(compare, U32, U32, U32)


@instruction("selp")
def _select(opcode: Opcode) -> InstructionForm:
    dtype = TYPES[opcode.one_of(INTEGERS | FLOATS)]

    def select(a: Vector, b: Vector, condition: Vector) -> Vector:
        return np.where(condition, a, b)

    return elementwise(select, dtype, dtype, dtype, PRED)
