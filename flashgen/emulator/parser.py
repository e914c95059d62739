"""Parses PTX text into kernels, with their declarations and their instructions. Operands stay as text."""

import re
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from flashgen.emulator.dtypes import TYPES, Type
from flashgen.emulator.hazard import unsupported

NAME = re.compile(r"[%$\w#]+")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([$\w]+)\s*(?:\(([^)]*)\))?([^{]*)\{")
_STATEMENT = re.compile(r"\s*(?:\.loc\s([^\n]*)|([{}])|([$\w]+)\s*:|(?:@(!?[%$\w]+)\s+)?([^\s;{]+)([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,]+")
_POSITION = re.compile(r"(\d+)\s+(\d+)\s+(\d+)")
_VARIABLE = re.compile(r"\.([bsuf]\d+)\b.*?([$\w]+)\s*((?:\[\d*\])*)\s*$", re.DOTALL)
_MODULE_SHARED = re.compile(r"^(?:\.(?:extern|visible|weak)\s+)?\.shared\s[^;]*", re.MULTILINE)


class Variable(NamedTuple):
    """Describes a parameter, or an array in shared or local memory. Dynamic shared memory has size 0."""

    name: str
    size: int
    alignment: int


class SourceLine(int):
    """Holds a line number of the kernel, and prints its inlined lines too, since one call may hold a whole loop."""

    chain: tuple[int, ...] = ()

    def __str__(self) -> str:
        return " > ".join(map(str, self.chain)) or "0"


@dataclass(slots=True)
class Statement:
    """Holds one instruction. `lines` has its line in the kernel's source, then its line in each inlined function.

    A `chained` wgmma passes its accumulator straight to the next one, and nothing else reads it.
    """

    opcode: str
    operands: list[str]
    guard: str
    lines: tuple[int, ...]
    chained: bool = False

    @property
    def line(self) -> SourceLine:
        line = SourceLine(self.lines[0] if self.lines else 0)
        line.chain = self.lines
        return line


@dataclass
class PtxEntry:
    name: str
    parameters: list[Variable]
    max_threads: int | None = None
    required_block: tuple[int, ...] | None = None
    required_cluster: tuple[int, int, int] | None = None
    needs_cluster: bool = False
    min_blocks: int | None = None
    max_registers: int | None = None
    shared: list[Variable] = field(default_factory=list)
    local: list[Variable] = field(default_factory=list)
    registers: dict[str, Type] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)


def parse(ptx: str) -> tuple[str, list[PtxEntry]]:
    """Returns the module's target, such as "sm_90a", and its kernels."""
    text = _COMMENT.sub("", ptx)
    target = re.search(r"\.target\s+(sm_\d+[af]?)", text)
    if not target or not re.search(r"\.address_size\s+64", text):
        raise unsupported("a module without `.target sm_NN` and `.address_size 64`")
    module_shared = [_variable(declaration) for declaration in _MODULE_SHARED.findall(text)]
    entries = []
    for header in _ENTRY.finditer(text):
        name, parameters, directives = header.groups("")
        entry = PtxEntry(name, [_variable(parameter) for parameter in parameters.split(",") if parameter.strip()])
        _read_directives(entry, directives)
        body = text[header.end() : _BodyReader(entry).read(text, header.end())]
        entry.shared += [variable for variable in module_shared if variable.name in body]
        entries.append(entry)
    return target[1], entries


def _variable(declaration: str) -> Variable:
    match = _VARIABLE.search(declaration)
    if not match or match[1] not in TYPES or re.search(r"\.v\d", declaration):
        raise unsupported(f"the declaration `{declaration.strip()}`")
    element = TYPES[match[1]].itemsize
    count = prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", match[3]))
    # After `.ptr`, an alignment describes what the parameter points at.
    alignment = re.search(r"\.align\s+(\d+)", declaration.partition(".ptr")[0])
    return Variable(match[2], element * count, int(alignment[1]) if alignment else element)


def _read_directives(entry: PtxEntry, directives: str) -> None:
    for name, arguments in re.findall(r"\.(\w+)([^.]*)", directives):
        sizes = [int(size) for size in re.findall(r"\d+", arguments)]
        if name == "maxntid":
            entry.max_threads = prod(sizes)
        elif name == "reqntid":
            entry.required_block = (*sizes, 1, 1)[:3]
        elif name == "reqnctapercluster":
            x, y, z, *_ = *sizes, 1, 1
            entry.required_cluster = (x, y, z)
        elif name == "explicitcluster":
            entry.needs_cluster = True
        elif name == "minnctapersm":
            entry.min_blocks = sizes[0]
        elif name == "maxnreg":
            entry.max_registers = sizes[0]
        elif name != "pragma":
            raise unsupported(f"the directive .{name}")


class _BraceScope(NamedTuple):
    """Represents a pair of braces. The names that it declares get `suffix`, because inline assembly reuses names."""

    first_statement: int
    suffix: str
    names: set[str]


class _BodyReader:
    def __init__(self, entry: PtxEntry) -> None:
        self.entry = entry
        self.scopes = [_BraceScope(0, "", set())]
        self.lines: tuple[int, ...] = ()
        self.file = ""
        self.call_chains: dict[tuple[str, ...], tuple[int, ...]] = {}

    def read(self, text: str, position: int) -> int:
        """Reads up to the brace that ends the kernel, and returns its position."""
        statements = self.entry.statements
        while self.scopes:
            match = _STATEMENT.match(text, position)
            if not match:
                raise unsupported(f"the text of {self.entry.name}, which ends before its closing brace")
            position = match.end()
            location, brace, label, guard, opcode, rest = match.groups("")
            if location:
                self._locate(location)
            elif brace == "{":
                self.scopes.append(_BraceScope(len(statements), f"#{position}", set()))
            elif brace:
                self._close(self.scopes.pop())
            elif label:
                self.entry.labels[self._declare(label)] = len(statements)
            elif opcode[0] == ".":
                self._directive(f"{opcode} {rest}")
            else:
                statements.append(Statement(opcode, _OPERAND.findall("".join(rest.split())), guard, self.lines))
        return position

    def _locate(self, location: str) -> None:
        here, *caller = _POSITION.findall(location)
        self.file = self.file or here[0]
        chain = self.call_chains.get(caller[0], self._line(caller[0])) if caller else ()
        self.call_chains[here] = chain = chain + self._line(here)
        self.lines = chain or self.lines

    def _line(self, position: tuple[str, ...]) -> tuple[int, ...]:
        """Returns the line as a tuple, which is empty for the compiler's own headers and for line 0 (no line)."""
        return (int(position[1]),) if position[0] == self.file and position[1] != "0" else ()

    def _declare(self, name: str) -> str:
        self.scopes[-1].names.add(name)
        return name + self.scopes[-1].suffix

    def _close(self, scope: _BraceScope) -> None:
        def rename(match: re.Match[str]) -> str:
            return match[0] + scope.suffix if match[0] in scope.names else match[0]

        if scope.suffix and scope.names:
            for statement in self.entry.statements[scope.first_statement :]:
                statement.guard = NAME.sub(rename, statement.guard)
                statement.operands = [NAME.sub(rename, operand) for operand in statement.operands]

    def _directive(self, text: str) -> None:
        registers = re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", text)
        if registers and registers[1] in TYPES:
            for stem, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", registers[2]):
                names = [f"{stem}{number}" for number in range(int(count))] if count else [stem]
                self.entry.registers.update(dict.fromkeys(map(self._declare, names), TYPES[registers[1]]))
        elif text.startswith(".shared"):
            self.entry.shared.append(_variable(text))
        elif text.startswith(".local"):
            self.entry.local.append(_variable(text))
        elif not text.startswith(".pragma"):
            raise unsupported(f"the directive `{' '.join(text.split())}`")
