"""Tracks which registers a `wgmma` may still be using, and which were touched since the last `wgmma.fence`.

It tracks names, not values. Each basic block maps one state to another, and a loop soon repeats its states, so the
check costs one lookup for each block that runs. A `mov` does not count as an access, because ptxas coalesces the copies
that compilers leave around a `wgmma`. Its target inherits the state of its source.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.parser import NAME, Statement
from flashgen.emulator.registers import integer

_OLDEST = 64  # ages stop here, so that a loop that never waits still has few states


class RegisterEffect(NamedTuple):
    statement: Statement
    reads: list[str]
    writes: list[str]


class _InFlight(NamedTuple):
    """Describes a register in use by a wgmma. `age` counts the commits since then. `shape` is empty for part of A."""

    age: int
    shape: str
    line: int
    copied: bool = False


class State(NamedTuple):
    fenced: bool = False
    flights: frozenset[tuple[str, _InFlight]] = frozenset()
    written: frozenset[str] = frozenset()
    read: frozenset[str] = frozenset()


def is_wgmma(statement: Statement) -> bool:
    return statement.opcode.startswith("wgmma.mma_async") and len(statement.operands) > 1


def mark_chains(effects: Sequence[RegisterEffect]) -> None:
    """Marks each wgmma of a basic block whose accumulator goes straight into another."""
    for position, (statement, _, writes) in enumerate(effects):
        if is_wgmma(statement):
            names = set(writes)
            user = next((e for e in effects[position + 1 :] if not names.isdisjoint(e.reads + e.writes)), None)
            statement.chained = user is not None and is_wgmma(user.statement) and user.writes == writes


class Pipeline:
    def __init__(self, blocks: Sequence[Sequence[RegisterEffect]], source: Sequence[str]) -> None:
        self._blocks = blocks
        self._source = source
        self._operands = _operand_sources([effect for block in blocks for effect in block])
        self._transitions: dict[tuple[int, State], State] = {}
        self._states: dict[State, State] = {}  # interned, so that comparing them is quick

    def advance(self, states: dict[State, int], block: int, lanes: int) -> dict[State, int]:
        """Returns the lanes in each state after `lanes` have run a basic block."""
        after: dict[State, int] = {}
        for state, bits in states.items():
            if bits & ~lanes:
                after[state] = after.get(state, 0) | bits & ~lanes
            if bits & lanes:
                following = self._transitions.get((block, state)) or self._walk(block, state)
                after[following] = after.get(following, 0) | bits & lanes
        return after

    def _walk(self, block: int, state: State) -> State:
        walk = _Walk(state)
        for effect in self._blocks[block]:
            try:
                walk.apply(effect)
            except Hazard as hazard:
                raise hazard.at(effect.statement.opcode, effect.statement.lines, self._source) from None
        operands = self._operands
        after = State(walk.fenced, frozenset(walk.flights.items()), operands & walk.written, operands & walk.read)
        after = self._transitions[block, state] = self._states.setdefault(after, after)
        return after


def _operand_sources(effects: Iterable[RegisterEffect]) -> frozenset[str]:
    """Returns the registers that any wgmma takes, and all that are copied into them."""
    pending: list[str] = []
    copied_from: dict[str, list[str]] = {}
    for statement, reads, writes in effects:
        if is_wgmma(statement):
            pending += writes + _fragment(statement)
        elif statement.opcode.startswith("mov."):
            for name in writes:
                copied_from.setdefault(name, []).extend(reads)
    found = set()
    while pending:
        found.add(name := pending.pop())
        pending += copied_from.pop(name, ())
    return frozenset(found)


def _fragment(statement: Statement) -> list[str]:
    return NAME.findall(statement.operands[1]) if statement.operands[1].startswith("{") else []


class _Walk:
    def __init__(self, state: State) -> None:
        self.fenced = state.fenced
        self.flights = dict(state.flights)
        self.written = set(state.written)
        self.read = set(state.read)

    def apply(self, effect: RegisterEffect) -> None:
        statement, reads, writes = effect
        name, action, *_ = *statement.opcode.split("."), ""
        if name == "mov":
            self._copy(reads, writes)
        elif name != "wgmma":
            self._touch(reads, writes)
        elif statement.guard:
            raise unsupported("a wgmma instruction under a predicate")
        elif action == "mma_async":
            self._multiply(statement, writes)
        elif action == "fence":
            self.fenced, self.written, self.read = True, set(), set()
        elif action == "commit_group":
            self.flights = {key: old._replace(age=min(old.age + 1, _OLDEST)) for key, old in self.flights.items()}
        else:
            pending = integer(statement.operands[0])
            self.flights = {key: flight for key, flight in self.flights.items() if flight.age <= pending}

    def _copy(self, reads: list[str], writes: list[str]) -> None:
        flight = next((self.flights[name] for name in reads if name in self.flights and self.flights[name].shape), None)
        fresh = not self.written.isdisjoint(reads)
        for name in writes:
            self.flights.pop(name, None)
            if flight:
                self.flights[name] = flight._replace(copied=True)
            self.read.discard(name)
            (self.written.add if fresh else self.written.discard)(name)

    def _touch(self, reads: list[str], writes: list[str]) -> None:
        for name in reads:
            if name in self.flights:
                raise _in_flight("reads", self.flights[name])
        for name in writes:
            if (flight := self.flights.pop(name, None)) and not flight.copied:
                raise _in_flight("overwrites", flight)
        self.read.update(reads)
        self.written.update(writes)

    def _multiply(self, statement: Statement, sums: list[str]) -> None:
        shape = next(part for part in statement.opcode.split(".") if part.startswith("m64"))
        fragment, line = _fragment(statement), statement.line
        for names, allowed in ((sums, shape), (fragment, "")):
            for name in names:
                if name in self.flights and self.flights[name].shape != allowed:
                    raise _in_flight("takes", self.flights[name])
        if not self.fenced:
            raise Hazard("fence", "no wgmma.fence comes before a warpgroup's first wgmma")
        if not (self.written.isdisjoint(sums + fragment) and self.read.isdisjoint(sums)):
            part = "its accumulator" if self.written.isdisjoint(fragment) else "its A registers"
            detail = f"other instructions touch {part} after the last wgmma.fence"
            raise Hazard("fence", f"{detail}: add one, or keep the compiler from moving them past it")
        self.flights.update(dict.fromkeys(sums, _InFlight(0, shape, line)))
        self.flights.update(dict.fromkeys(fragment, _InFlight(0, "", line)))


def _in_flight(does: str, flight: _InFlight) -> Hazard:
    part = "the accumulator" if flight.shape else "an A register"
    detail = f"an instruction {does} {part} of the wgmma of line {flight.line}"
    return Hazard("in-flight", f"{detail} before a wgmma.wait_group covers it")
