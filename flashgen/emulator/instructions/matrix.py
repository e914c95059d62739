"""Implements `ldmatrix`, `stmatrix` and `mma.sync`, for all the warps of a batch at once.

One layout underlies both. A register, read across a warp, is a tile of 8 rows: lane 4r + c holds the c-th 32 bits
of row r. A is such tiles, down and then across; B is the same for its transpose; and each pair of fp32 registers of
C or D holds the even and the odd columns of 8 rows.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import BF16, E4M3, F16, F32, F64, U8, U16, U32, U64, UNSIGNED, Type, Vector
from flashgen.emulator.hazard import unsupported
from flashgen.emulator.instructions.convert import TF32_BITS
from flashgen.emulator.instructions.fp8_accumulation import fp8_sums
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction
from flashgen.emulator.lanes import WARP, Lanes
from flashgen.emulator.registers import Operands

_EVERY_LANE = -1
_ROW_BYTES = 16
_ADA = 89
_FRAGMENT_LIMIT = 24
FLOAT32_BITS = np.uint64(2**64 - 2**29)  # masks the bits of a float64 that a float32 keeps
# This is the number of registers in a B fragment, by input type and shape. A has twice as many.
_B_REGISTERS = {
    ("f16", "m16n8k8"): 1,
    ("f16", "m16n8k16"): 2,
    ("bf16", "m16n8k8"): 1,
    ("bf16", "m16n8k16"): 2,
    ("tf32", "m16n8k4"): 1,
    ("tf32", "m16n8k8"): 2,
    ("e4m3", "m16n8k32"): 2,
}


@functools.cache
def _values(dtype: Type) -> Vector:
    """Returns every value of a narrow float, indexed by its bits. A lookup is faster than NumPy's conversion."""
    return np.arange(256**dtype.itemsize, dtype=UNSIGNED[dtype.itemsize]).view(dtype).astype(F64)


UNPACK: dict[str, Callable[[Vector], Vector]] = {
    "f16": lambda words: _values(F16).take(words.view(U16)),
    "bf16": lambda words: words.view(BF16).astype(F32).astype(F64),
    "tf32": lambda words: (words & TF32_BITS).view(F32).astype(F64),
    "e4m3": lambda words: _values(E4M3).take(words.view(U8)),
}


def _tile_rows(registers: list[Vector]) -> Vector:
    """Returns the registers' tiles side by side, shaped (warp, row, words)."""
    rows = np.empty((registers[0].size // 4, len(registers)), "V16")
    for column, register in enumerate(registers):
        rows[:, column] = register.view("V16")
    return rows.view(U32).reshape(-1, 8, 4 * len(registers))


def matrix_a(registers: list[Vector], kind: str) -> Vector:
    """Returns the A fragment shaped (upper or lower half, warp, row, k)."""
    return UNPACK[kind](np.array([_tile_rows(registers[0::2]), _tile_rows(registers[1::2])]))


def matrix_b(registers: list[Vector], kind: str) -> Vector:
    """Returns the B fragment shaped (warp, k, column)."""
    return UNPACK[kind](_tile_rows(registers)).transpose(0, 2, 1)


def accumulator_registers(product: Vector) -> Vector:
    """Rearranges (half, warp, row, column) into (half, even or odd column, lane)."""
    return product.reshape(2, -1, 2).transpose(0, 2, 1)


def _fragment(batch: Batch, slots: list[int], kind: str, build: Callable[[list[Vector], str], Vector]) -> Vector:
    """Returns an unpacked fragment. The last few are cached, because neighbouring instructions share operands."""
    registers = [batch.registers[slot] for slot in slots]
    key = (id(registers[0]), len(registers), kind, build)
    known = batch.fragments.get(key)
    if known and all(map(operator.is_, known[0], registers)):
        return known[1]
    if len(batch.fragments) >= _FRAGMENT_LIMIT:
        del batch.fragments[next(iter(batch.fragments))]
    matrix = build(registers, kind)
    batch.fragments[key] = registers, matrix
    return matrix


def _fp32_sums(a: Vector, b: Vector, addends: list[Vector]) -> Vector:
    """Returns the registers of D, given `matrix_a`, `matrix_b` and the registers of C."""
    total = np.concatenate(addends, dtype=F64).reshape(2, 2, -1)
    total += accumulator_registers(a @ b)
    bits = total.view(U64)
    bits &= FLOAT32_BITS  # tensor cores truncate their sums
    return total.astype(F32).reshape(4, -1)


def _ada_fp8_sums(a: Vector, b: Vector, addends: list[Vector]) -> Vector:
    """Returns the registers of D for Ada's FP8 MMA, which accumulates each half of K in a 14-bit step."""
    rows = np.concatenate(tuple(a), axis=1)
    total = np.array(addends).reshape(2, 2, -1, WARP).transpose(2, 0, 3, 1).reshape(-1, 16, 8)
    for half in (slice(0, 16), slice(16, 32)):
        total = fp8_sums(rows[:, :, half], b[:, half], total)
    return accumulator_registers(total.reshape(-1, 2, 8, 8).transpose(1, 0, 2, 3)).reshape(4, -1)


@instruction("mma")
def _multiply_accumulate(opcode: Opcode) -> InstructionForm:
    opcode.require("sync", "aligned")
    shape = opcode.one_of({shape for _, shape in _B_REGISTERS})
    kind = opcode.one_of(UNPACK)
    if (kind, shape) not in _B_REGISTERS or opcode.modifiers != ["row", "col", "f32", kind, "f32"]:
        raise unsupported("this form of mma")
    opcode.modifiers.clear()
    count = _B_REGISTERS[kind, shape]

    def bind(operands: Operands) -> Step:
        operands.expect(4)
        d, c = operands.targets(0, F32, 4), operands.sources(3, F32, 4)
        a, b = operands.sources(1, U32, 2 * count), operands.sources(2, U32, count)

        def step(batch: Batch) -> None:
            batch.require_whole_warps(among=_EVERY_LANE)
            registers = batch.registers
            sums = _ada_fp8_sums if kind == "e4m3" and batch.launch.capability == _ADA else _fp32_sums
            addends = [x if (x := registers[slot]).dtype is F32 else x.view(F32) for slot in c]
            result = sums(_fragment(batch, a, kind, matrix_a), _fragment(batch, b, kind, matrix_b), addends)
            registers[d[0]], registers[d[1]], registers[d[2]], registers[d[3]] = result

        return step

    return InstructionForm(bind, collective=True)


def loaded_registers(tiles: Vector, transposed: bool) -> Vector:
    """Rearranges 16-byte rows from (warp, tile, row) into (tile, lane)."""
    by_tile = np.ascontiguousarray(tiles.transpose(1, 0, 2))
    if transposed:
        by_tile = np.ascontiguousarray(by_tile.view(U16).reshape(-1, 8, 8).transpose(0, 2, 1))
    return by_tile.view(U32).reshape(tiles.shape[1], -1)


def stored_rows(registers: list[Vector], transposed: bool) -> Vector:
    """Inverts `loaded_registers`, and returns the row that each lane addresses."""
    by_tile = np.array([register.view(U16) for register in registers]).reshape(len(registers), -1, 8, 8)
    tiles = np.zeros((by_tile.shape[1], 4, 8, 8), U16)
    tiles[:, : len(registers)] = by_tile.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
    return tiles.view("V16").reshape(-1)


def _tiles(opcode: Opcode) -> tuple[int, bool]:
    """Returns how many tiles move, and whether they are transposed."""
    opcode.require("sync", "aligned", "m8n8", "b16")
    opcode.one_of(("shared", "shared::cta"))
    return int(opcode.one_of(("x1", "x2", "x4"))[1:]), opcode.flag("trans")


def _addressing_lanes(batch: Batch, tiles: int) -> Lanes:
    """Returns the lanes that supply addresses. Lane i gives the address of row i."""
    batch.require_whole_warps(among=_EVERY_LANE)
    if 8 * tiles == WARP:
        return batch.active
    first_lanes = ((1 << batch.total) - 1) // ((1 << WARP) - 1)
    return batch.lanes(batch.active.bits & first_lanes * ((1 << 8 * tiles) - 1))


@instruction("ldmatrix")
def _load_matrix(opcode: Opcode) -> InstructionForm:
    count, transposed = _tiles(opcode)

    def bind(operands: Operands) -> Step:
        operands.expect(2)
        targets, (base, offset), line = operands.targets(0, U32, count), operands.address(1), operands.line

        def step(batch: Batch) -> None:
            lanes = _addressing_lanes(batch, count)
            access = batch.shared.access(lanes, batch.registers[base], offset, _ROW_BYTES, line, collective=True)
            tiles = lanes.spread(batch.shared.load(access)).reshape(-1, 4, 8)[:, :count]
            for target, register in zip(targets, loaded_registers(tiles, transposed), strict=True):
                batch.registers[target] = register

        return step

    return InstructionForm(bind, collective=True)


@instruction("stmatrix")
def _store_matrix(opcode: Opcode) -> InstructionForm:
    count, transposed = _tiles(opcode)

    def bind(operands: Operands) -> Step:
        operands.expect(2)
        (base, offset), sources, line = operands.address(0), operands.sources(1, U32, count), operands.line

        def step(batch: Batch) -> None:
            lanes, registers = _addressing_lanes(batch, count), batch.registers
            access = batch.shared.access(lanes, registers[base], offset, _ROW_BYTES, line, collective=True)
            batch.shared.store(access, lanes.pick(stored_rows([registers[slot] for slot in sources], transposed)))

        return step

    return InstructionForm(bind, has_result=False, collective=True)
