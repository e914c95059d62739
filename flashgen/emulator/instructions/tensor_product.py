"""Implements `tcgen05.mma` and `tcgen05.commit`, which one thread issues for its block or for a pair of blocks.

An MMA is computed when it is issued. Until a wait sees its commit, the logs guard its shared and tensor memory.
"""

import functools
from typing import NamedTuple

import numpy as np

from flashgen.emulator import layouts
from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import F32, PRED, U16, U32, U64, Vector
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.instructions.matrix import FLOAT32_BITS, UNPACK
from flashgen.emulator.instructions.mbarrier import shared_address
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction
from flashgen.emulator.instructions.tensor_memory import takes_pairs
from flashgen.emulator.lanes import WARP
from flashgen.emulator.registers import Operands
from flashgen.emulator.shared import check_bounds
from flashgen.emulator.sync.access_log import TCGEN05_MMA, AccessKind, AccessRecord
from flashgen.emulator.sync.cta import Cta
from flashgen.emulator.sync.mbarrier import MBARRIER_BYTES
from flashgen.emulator.sync.tensor_memory import LANES, span, split_address
from flashgen.emulator.sync.tensor_order import ACCUMULATE, OPERAND, TensorAccess

_TYPES = {"kind::f16": {0: "f16", 1: "bf16"}, "kind::f8f6f4": {0: "e4m3"}}  # by the descriptor's code
_RESERVED_BITS = 0xE080004F  # with those of sparse, integer and weight-stationary products
_A_COLUMNS = 8  # a row of A is always 32 bytes


class Product(NamedTuple):
    """Holds an instruction descriptor's fields. `rows` and `columns` are M and N, over both blocks of a pair."""

    rows: int
    columns: int
    kind: str
    negated: bool
    a_transposed: bool
    b_transposed: bool


@functools.lru_cache(maxsize=256)
def read_product(bits: int, family: str, blocks: int) -> Product:
    name = f"the instruction descriptor {bits:#010x}"
    if bits & _RESERVED_BITS:
        raise Hazard("descriptor", f"{name} sets the bits {bits & _RESERVED_BITS:#x}, which a dense product leaves 0")
    a_type, b_type = bits >> 7 & 7, bits >> 10 & 7
    if bits >> 4 & 3 != 1 or a_type != b_type or a_type not in _TYPES[family]:
        raise unsupported(f"the types in {name}: it takes fp16, bf16 or e4m3 for both A and B, and fp32 for D")
    negate_a, negate_b, a_transposed, b_transposed = (bool(bits >> bit & 1) for bit in range(13, 17))
    rows, columns, kind = (bits >> 24 & 31) * 16, (bits >> 17 & 63) * 8, _TYPES[family][a_type]
    unit = 8 * blocks * (2 if kind == "e4m3" and b_transposed else 1)
    if rows not in (64 * blocks, 128 * blocks) or columns not in range(unit, 257, unit):
        allowed = f"M is {64 * blocks} or {128 * blocks}, and N is a multiple of {unit} up to 256"
        raise Hazard("descriptor", f"{name} has M = {rows} and N = {columns}, where {allowed}")
    return Product(rows, columns, kind, negate_a != negate_b, a_transposed, b_transposed)


class _Mma(NamedTuple):
    """Describes the MMA that one thread issues. The thread is numbered across the cluster."""

    batch: Batch
    product: Product
    thread: int
    done: int
    line: int

    def shared_operand(self, cta: Cta, descriptor: int, rows: int, transposed: bool) -> Vector:
        """Returns A, or the transpose of B, shaped (row, k)."""
        layouts.check_tcgen05_descriptor(descriptor)
        itemsize = 1 if self.product.kind == "e4m3" else 2
        chunks, start, shape = layouts.matrix_operand(descriptor, rows, transposed, itemsize)
        check_bounds(start, shape.size, self.batch.launch.shared_bytes)
        warps = (self.thread // WARP,)
        cta.enter(AccessRecord(TCGEN05_MMA, start, shape, warps, None, (self.done,), self.line, collective=True))
        values = UNPACK[self.product.kind](self.batch.shared.chunks[cta.index].take(chunks).view(U32))
        return values.T if transposed else values

    def tensor_operand(self, cta: Cta, kind: AccessKind, lanes: int, column: int, count: int) -> Vector:
        """Returns a view of some columns, shaped (column, lane)."""
        cta.tensor_memory.enter(TensorAccess(kind, self.thread, lanes, span(column, count), self.done, self.line))
        return cta.tensor_memory.cells[column : column + count]


def _multiply(issue: _Mma, ctas: list[Cta], d: int, a: int, b: int, *, a_in_shared: bool, accumulates: bool) -> None:
    """Each block has its own rows of A and D, and an equal part of the columns of B."""
    product, blocks = issue.product, len(ctas)
    rows, (lane, column) = product.rows // blocks, split_address(d)
    if lane not in ((0, 16) if product.rows == 64 else (0,)):
        raise Hazard("misaligned", f"an accumulator with M = {product.rows} cannot start at lane {lane}")
    if not a_in_shared and split_address(a)[0] != lane:
        raise Hazard("misaligned", f"A starts at lane {split_address(a)[0]} of tensor memory, and D at lane {lane}")
    if not a_in_shared and product.a_transposed:
        raise Hazard("descriptor", "an A in tensor memory cannot be transposed")
    parts = [issue.shared_operand(cta, b, product.columns // blocks, product.b_transposed) for cta in ctas]
    right = np.concatenate(parts) if blocks > 1 else parts[0]
    right = -right if product.negated else right
    used, placements = layouts.accumulator_lanes(rows, blocks, lane)
    width = product.columns // len(placements)
    for cta in ctas:
        if a_in_shared:
            left = issue.shared_operand(cta, a, rows, product.a_transposed)
        else:
            words = issue.tensor_operand(cta, OPERAND, used, split_address(a)[1], _A_COLUMNS)
            left = UNPACK[product.kind](words.T.copy())
        cells = issue.tensor_operand(cta, ACCUMULATE, used, column, width).view(F32)
        for part, lanes in enumerate(placements):
            sums = right[part * width : (part + 1) * width] @ (left if a_in_shared else left[lanes]).T
            if accumulates:
                sums += cells[:, lanes]
            bits = sums.view(U64)
            bits &= FLOAT32_BITS  # tensor cores truncate their sums
            cells[:, lanes] = sums


def _issuer(batch: Batch, lane: int) -> tuple[Cta, int]:
    cta = batch.coordinator.ctas[lane // batch.per_block]
    return cta, cta.first_warp * WARP + lane - cta.first_lane


@instruction("tcgen05", when=("mma",))
def _mma(opcode: Opcode) -> InstructionForm:
    opcode.require("mma")
    paired, family = takes_pairs(opcode), opcode.one_of(_TYPES)

    def bind(operands: Operands) -> Step:
        masked = len(operands.tokens) > 4 and operands.tokens[4].startswith("{")
        operands.expect(5 + masked)
        a_in_shared, line = not operands.tokens[1].startswith("["), operands.line
        sources = [
            operands.address(0),
            (operands.source(1, U64), 0) if a_in_shared else operands.address(1),
            (operands.source(2, U64), 0),
            (operands.source(3, U32), 0),
            (operands.source(-1, PRED), 0),
        ]
        masks = operands.sources(4, U32, LANES * (1 + paired) // 32) if masked else []

        def step(batch: Batch) -> None:
            for lane in batch.active.index.tolist():
                cta, thread = _issuer(batch, lane)
                d, a, b, descriptor, accumulates = (batch.unsigned(lane, *source) for source in sources)
                if any(batch.unsigned(lane, mask) for mask in masks):
                    raise unsupported("a tcgen05.mma that disables lanes of its output")
                ctas = cta.pair() if paired else [cta]
                if cta is not ctas[0]:
                    raise Hazard(
                        "cluster", "the odd block of a pair issues a tcgen05.mma, which is left to the even one"
                    )
                order = cta.cluster.tensor_order
                if not batch.launch.tcgen05_fences:
                    order.fence_after(thread // WARP)
                product = read_product(descriptor, family, len(ctas))
                issue = _Mma(batch, product, thread, order.start(TCGEN05_MMA, thread), line)
                _multiply(issue, ctas, d, a, b, a_in_shared=a_in_shared, accumulates=bool(accumulates))

        return step

    return InstructionForm(bind, has_result=False, coordinated=True)


@instruction("tcgen05", when=("commit",))
def _commit(opcode: Opcode) -> InstructionForm:
    opcode.require("commit", "mbarrier::arrive::one", "b64")
    takes_pairs(opcode)
    generic, multicast = not opcode.flag("shared::cluster"), opcode.flag("multicast::cluster")

    def bind(operands: Operands) -> Step:
        operands.expect(1 + multicast)
        target, mask, line = operands.address(0), operands.source(1, U16) if multicast else 0, operands.line

        def step(batch: Batch) -> None:
            for lane in batch.active.index.tolist():
                (cta, thread), address = _issuer(batch, lane), batch.unsigned(lane, *target)
                address = shared_address(address, "an mbarrier") if generic else address
                owner, offset = cta.locate(address, MBARRIER_BYTES, MBARRIER_BYTES, remote=True)
                warps, (event, published) = (thread // WARP,), cta.cluster.tensor_order.commit(thread)
                for receiver in cta.receivers(batch.unsigned(lane, mask)) if multicast else [owner]:
                    receiver.signal_from(cta, warps, line)
                    receiver.tensor_memory.expect_commit(event, line)
                    receiver.mbarrier(offset).arrive(warps, 1, relaxed=True, completes=published)

        return step

    return InstructionForm(bind, has_result=False, coordinated=True)
