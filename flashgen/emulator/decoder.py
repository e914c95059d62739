"""Decodes a parsed kernel into basic blocks of closures, so that running it involves no text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from flashgen.arithmetic import round_up
from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import PRED
from flashgen.emulator.flow import convergent_order
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.instructions import InstructionForm, lookup
from flashgen.emulator.instructions.barrier import is_named_barrier
from flashgen.emulator.lanes import to_bits
from flashgen.emulator.parser import NAME, PtxEntry, Statement, Variable
from flashgen.emulator.pipeline import Pipeline, RegisterEffect, is_wgmma, mark_chains
from flashgen.emulator.registers import Operands, RegisterFile
from flashgen.emulator.shared import SHARED_START

EXIT = -1
_BRANCHES = ("bra", "bra.uni")
_EXITS = ("ret", "ret.uni", "exit")
_JUMPS = _BRANCHES + _EXITS


@dataclass
class BasicBlock:
    """Holds straight-line code. Threads go next to `taken` if `condition` is true or absent, else to `following`."""

    statements: Sequence[Statement]
    steps: list[Step]
    outputs: list[int]  # the slots that it writes and that other blocks, or its own next iteration, may read
    collective: bool
    warpgroup: bool
    blocking: bool
    poll: Statement | None  # its polling instruction, if any; threads yield to all others before they enter
    condition: int | None
    taken: int
    following: int


class DecodedKernel(NamedTuple):
    """Holds a decoded kernel. `blocks` are in the order in which the scheduler prefers them."""

    entry: PtxEntry
    blocks: list[BasicBlock]
    file: RegisterFile
    static_shared_bytes: int
    local_bytes: int
    parameter_bytes: int
    coordinated: bool
    pipeline: Pipeline | None  # None without wgmma


class _Use(NamedTuple):
    statement: Statement
    form: InstructionForm | None  # None for a jump
    reads: list[str]
    writes: list[str]


def decode(entry: PtxEntry, source: Sequence[str]) -> DecodedKernel:
    symbols: dict[str, int] = {}
    parameter_bytes = _lay_out(entry.parameters, 0, symbols)
    local_bytes = round_up(_lay_out(entry.local, 0, symbols), 32)
    shared_end = _lay_out(sorted(entry.shared, key=lambda variable: not variable.size), SHARED_START, symbols)
    file = RegisterFile(entry.registers, symbols, {variable.name for variable in entry.shared})

    statements = [*entry.statements, Statement("ret", [], "", ())]
    uses = [_use(statement, entry, source) for statement in statements]
    ends = {position + 1 for position, use in enumerate(uses) if use.form is None or use.form.blocking}
    bounds = sorted({0, *ends, *entry.labels.values()})
    pieces = [uses[start:end] for start, end in pairwise(bounds)]
    piece_at = {start: number for number, start in enumerate(bounds)}
    labels = {label: piece_at[position] for label, position in entry.labels.items()}
    exits = [_exits(piece[-1].statement, number + 1, labels) for number, piece in enumerate(pieces)]

    order = convergent_order([[target for target in targets if target != EXIT] for targets in exits])
    rank = {EXIT: EXIT} | {number: position for position, number in enumerate(order)}
    kept = _carried_registers(pieces)
    for name in kept:
        file.keep(name)
    pipeline = _pipeline([pieces[number] for number in order], source) if any(map(is_wgmma, statements)) else None
    blocks = []
    for number in order:
        piece, (taken, following) = pieces[number], exits[number]
        last = piece[-1]
        guard = last.statement.guard.removeprefix("!") if last.form is None else ""
        block = BasicBlock(
            statements=[use.statement for use in piece],
            steps=_bind(piece, kept, file, source),
            outputs=list({file.slots[name] for use in piece for name in use.writes if name in kept}),
            collective=any(use.form.collective for use in piece if use.form),
            warpgroup=any(use.form.warpgroup for use in piece if use.form),
            blocking=last.form is not None and last.form.blocking,
            poll=_yields_at(piece, pieces[taken] if taken == following != EXIT else ()),
            condition=file.register(guard, PRED) if guard else None,
            taken=rank[taken],
            following=rank[following],
        )
        blocks.append(block)
    coordinated = any(use.form.coordinated or is_named_barrier(use.statement) for use in uses if use.form)
    return DecodedKernel(
        entry, blocks, file, shared_end - SHARED_START, local_bytes, parameter_bytes, coordinated, pipeline
    )


def _yields_at(piece: Sequence[_Use], successor: Sequence[_Use]) -> Statement | None:
    """Returns the statement at which a spin loop yields: its poll, or else its sleep.

    A loop yields only once per iteration, so that all the threads that it releases continue together.
    """
    polls = [use.statement for use in piece if use.form and use.form.polls]
    if not any(use.form and use.form.polls for use in successor):
        polls += [use.statement for use in piece if use.form and use.form.sleeps]
    return polls[0] if polls else None


def _pipeline(pieces: Iterable[Sequence[_Use]], source: Sequence[str]) -> Pipeline:
    blocks = [[RegisterEffect(use.statement, use.reads, use.writes) for use in piece] for piece in pieces]
    for effects in blocks:
        mark_chains(effects)
    return Pipeline(blocks, source)


def _lay_out(variables: Iterable[Variable], address: int, symbols: dict[str, int]) -> int:
    for name, size, alignment in variables:
        symbols[name] = round_up(address, alignment)
        address = symbols[name] + size
    return address


def _use(statement: Statement, entry: PtxEntry, source: Sequence[str]) -> _Use:
    try:
        form = None if statement.opcode in _JUMPS else lookup(statement.opcode)
    except Hazard as hazard:
        raise hazard.at(statement.opcode, statement.lines, source) from None
    registers, operands = entry.registers, statement.operands
    results = form.has_result + form.second_result if form else 0
    writes = [name for name in NAME.findall(",".join(operands[:results])) if name in registers]
    reads = [name for name in NAME.findall(",".join([statement.guard, *operands[results:]])) if name in registers]
    # Under a guard, some lanes keep the old value.
    return _Use(statement, form, reads + writes if statement.guard or (form and form.accumulates) else reads, writes)


def _exits(last: Statement, following: int, labels: dict[str, int]) -> tuple[int, int]:
    """Returns the successors for a true and for a false predicate on the last statement."""
    if last.opcode not in _JUMPS:
        return following, following
    target = EXIT if last.opcode in _EXITS else labels.get("".join(last.operands))
    if target is None:
        raise unsupported(f"a branch to `{''.join(last.operands)}`, which is no label")
    if not last.guard:
        return target, target
    return (following, target) if last.guard.startswith("!") else (target, following)


def _carried_registers(pieces: Iterable[Sequence[_Use]]) -> set[str]:
    """Returns the registers that some basic block reads before writing, or branches on. The rest are local to one."""
    carried: set[str] = set()
    for piece in pieces:
        written: set[str] = set()
        for use in piece:
            carried.update([name for name in use.reads if name not in written or use.form is None])
            written.update(use.writes)
    return carried


def _bind(piece: Sequence[_Use], kept: set[str], file: RegisterFile, source: Sequence[str]) -> list[Step]:
    last_use = {name: use for use in piece for name in use.reads + use.writes if name not in kept}
    steps = []
    for use in piece:
        statement, form, reads, writes = use
        if form is None:
            continue
        for name in writes:
            if name not in file.slots:
                file.allocate(name)
        try:
            step = form.bind(Operands(statement, file))
            if statement.guard:
                predicate = file.register(statement.guard.removeprefix("!"), PRED)
                step = _guarded(step, predicate, statement.guard[0] == "!", [file.slots[name] for name in writes])
        except Hazard as hazard:
            raise hazard.at(statement.opcode, statement.lines, source) from None
        steps.append(step)
        for name in reads + writes:
            if last_use.get(name) is use:
                del last_use[name]
                file.release(name)
    return steps


def _guarded(step: Step, predicate: int, negated: bool, results: list[int]) -> Step:
    def guarded(batch: Batch) -> None:
        registers, outer = batch.registers, batch.active
        holds = to_bits(registers[predicate])
        bits = outer.bits & (~holds if negated else holds)
        if bits == outer.bits:
            step(batch)
        elif bits:
            before = [registers[slot] for slot in results]
            batch.active = inner = batch.lanes(bits)
            step(batch)
            batch.active = outer
            for slot, old in zip(results, before, strict=True):
                registers[slot] = inner.merge(registers[slot], old)

    return guarded
