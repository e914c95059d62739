"""Implements `cvt` between integers and floats."""

from collections.abc import Callable

import numpy as np

from flashgen.emulator.batch import Step
from flashgen.emulator.dtypes import E4M3, F16, F32, F64, FLOATS, INTEGERS, PAIRS, U8, U16, U32, UNSIGNED, Type, Vector
from flashgen.emulator.hazard import unsupported
from flashgen.emulator.instructions.rounding import MODES, flush, round_to, saturate, sticky_sum
from flashgen.emulator.instructions.table import InstructionForm, Opcode, apply, elementwise, instruction
from flashgen.emulator.registers import Operands

Stage = Callable[[Vector], Vector]
TF32_BITS = 0xFFFFE000
_E4M3_LARGEST = 448
_E4M3_NAN = 0x7F
_E4M3_AS_F16 = np.arange(256, dtype=U8).view(E4M3).astype(F32).astype(F16)
_SCALARS = INTEGERS | FLOATS
_TO_INTEGRAL: dict[str, Stage] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def widen(values: Vector, holder: Type) -> Vector:
    """Widens values for a larger register. A signed integer is sign-extended, and anything else is zero-extended."""
    return (values if values.dtype.kind == "i" else values.view(UNSIGNED[values.itemsize])).astype(holder)


def narrow(values: Vector, dtype: Type) -> Vector:
    """Returns the low bits of a register as `dtype`."""
    return values.view(UNSIGNED[values.itemsize]).astype(UNSIGNED[dtype.itemsize], copy=False).view(dtype)


@instruction("cvt", when=("tf32",))
def _to_tf32(opcode: Opcode) -> InstructionForm:
    opcode.require("tf32", "f32")
    mode = opcode.one_of(("rna", "rn", "rz"))

    def convert(x: Vector) -> Vector:
        bits = x.view(U32)
        bias = 0x1000 if mode == "rna" else 0xFFF + (bits >> 13 & 1) if mode == "rn" else 0
        return np.where(np.isnan(x), 0x7FFFFFFF, bits + bias) & TF32_BITS

    return elementwise(convert, U32, F32)


@instruction("cvt", when=("e4m3x2",))
def _e4m3_pair(opcode: Opcode) -> InstructionForm:
    types = opcode.modifiers[-2:]
    opcode.require("rn", *types)
    if types == ["f16x2", "e4m3x2"]:
        return elementwise(lambda pair: _E4M3_AS_F16.take(pair.view(U8)).view(U32), U32, U16)
    opcode.require("satfinite")
    if types == ["e4m3x2", "f16x2"]:
        return elementwise(lambda pair: _e4m3_pairs(pair.view(F16).astype(F32)), U16, U32)
    if types == ["e4m3x2", "f32"]:
        return elementwise(lambda upper, lower: _e4m3_pairs(np.stack([lower, upper], axis=1).ravel()), U16, F32, F32)
    raise unsupported("this form of cvt")


def _e4m3_pairs(values: Vector) -> Vector:
    codes = values.clip(-_E4M3_LARGEST, _E4M3_LARGEST).astype(E4M3).view(U8)
    codes[np.isnan(values)] = _E4M3_NAN
    return codes.view(U16)


@instruction("cvt", when=("f16x2", "bf16x2"))
def _to_pair(opcode: Opcode) -> InstructionForm:
    dtype = PAIRS[opcode.one_of(("f16x2", "bf16x2"))]
    opcode.require("f32")
    half = _chain(_float_stages(opcode, dtype, F32))

    def convert(upper: Vector, lower: Vector) -> Vector:
        pair = np.empty(2 * lower.size, U16)
        pair[0::2], pair[1::2] = half(lower).view(U16), half(upper).view(U16)
        return pair.view(U32)

    return elementwise(convert, U32, F32, F32)


@instruction("cvt")
def _to_scalar(opcode: Opcode) -> InstructionForm:
    result, source = _SCALARS[opcode.one_of(_SCALARS)], _SCALARS[opcode.one_of(_SCALARS)]
    stages = (_integer_stages if result.kind in "iu" else _float_stages)(opcode, result, source)

    def bind(operands: Operands) -> Step:
        operands.expect(2)
        into, out_of = operands.holder(operands.tokens[0], result), operands.holder(operands.tokens[1], source)
        before: list[Stage] = [] if out_of is source else [lambda x: narrow(x, source)]
        after: list[Stage] = [] if into is result else [lambda x: widen(x, into)]
        return apply(_chain(before + stages + after), operands.target(0, into), [operands.source(1, out_of)], (out_of,))

    return InstructionForm(bind)


def _chain(stages: list[Stage]) -> Stage:
    def convert(x: Vector) -> Vector:
        for stage in stages:
            x = stage(x)
        return x

    return stages[0] if len(stages) == 1 else convert


def _integer_stages(opcode: Opcode, result: Type, source: Type) -> list[Stage]:
    limits = np.iinfo(result)
    if source.kind in "iu":
        lowest, highest = max(limits.min, np.iinfo(source).min), min(limits.max, np.iinfo(source).max)
        if opcode.flag("sat"):
            return [lambda x: np.clip(x, lowest, highest).astype(result)]
        return [lambda x: x.astype(result)]

    opcode.flag("sat")  # a float always saturates
    to_integral = _TO_INTEGRAL[opcode.one_of(_TO_INTEGRAL)]
    from_nan = 1 << limits.bits - 1 if 8 in (source.itemsize, result.itemsize) else 0

    def convert(x: Vector) -> Vector:
        x = to_integral(x.astype(F64))
        converted = np.maximum(x, limits.min).astype(result)
        converted[x >= limits.max] = limits.max
        converted.view(UNSIGNED[result.itemsize])[np.isnan(x)] = from_nan
        return converted

    return [flush, convert] if opcode.flag("ftz") else [convert]


def _float_stages(opcode: Opcode, result: Type, source: Type) -> list[Stage]:
    stages: list[Stage] = []
    flushes = opcode.flag("ftz")  # it applies to float32 alone
    if flushes and source is F32:
        stages.append(flush)
    if source.kind in "iu":
        if source.itemsize == 8 and result is not F64:
            stages.append(lambda x: sticky_sum((x >> 32).astype(F64) * 2.0**32, (x & 0xFFFFFFFF).astype(F64)))
        else:
            stages.append(lambda x: x.astype(F64))
    elif source.itemsize == 2:
        stages.append(lambda x: x.astype(F32))
    if integral := opcode.choice(_TO_INTEGRAL):
        stages.append(_TO_INTEGRAL[integral])
    mode = opcode.choice(MODES) or "rn"
    if result is F64 and mode != "rn":
        raise unsupported("directed rounding to float64")
    if opcode.flag("relu"):
        stages.append(lambda x: np.where(x < 0, 0, x))
    if opcode.flag("satfinite"):
        largest = float(np.nextafter(result.type(np.inf), result.type(0)))
        stages.append(lambda x: np.clip(x, -largest, largest))
    stages.append(lambda x: round_to(x, result, mode))
    if flushes and result is F32:
        stages.append(flush)
    if opcode.flag("sat"):
        stages.append(saturate)
    return stages
