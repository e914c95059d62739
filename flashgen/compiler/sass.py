"""Machine code: disassembling a cubin, and finding what an ordinary pass through its main loop executes."""

import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from flashgen.errors import CompileError

_LINE = re.compile(
    r"^(?P<label>\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<rest>[^;]*);", re.M
)


class Instruction(NamedTuple):
    opcode: str  # with its modifiers: "MUFU.EX2"
    successors: tuple[int, ...]


def _nvdisasm() -> str:
    nvidia = find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        for tool in Path(folder).glob("*/bin/nvdisasm*"):
            return str(tool)
    if found := shutil.which("nvdisasm"):
        return found
    raise CompileError("reading machine code needs nvdisasm: pip install nvidia-cuda-nvdisasm")


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        done = subprocess.run([_nvdisasm(), "--print-code", path], capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(f"nvdisasm failed ({done.stderr.strip()}): pip install --upgrade nvidia-cuda-nvdisasm")
    return done.stdout


def _flow_graph(listing: str) -> list[Instruction]:
    lines: list[re.Match[str]] = []
    labels = {}
    for line in _LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(lines)
        else:
            lines.append(line)
    graph = []
    for index, line in enumerate(lines):
        kind = line["opcode"].partition(".")[0]
        target = re.search(r"\.L\w+", line["rest"]) if kind in ("BRA", "CALL") else None
        conditional = line["guard"] or "," in line["rest"]
        ends = (target or kind == "EXIT") and not conditional
        following = () if ends or index + 1 == len(lines) else (index + 1,)
        graph.append(Instruction(line["opcode"], (*following, labels[target[0]]) if target else following))
    return graph


def _shortest_cycle(graph: list[Instruction], start: int) -> list[int]:
    frontier = deque((successor, start) for successor in graph[start].successors)
    came_from: dict[int, int] = {}
    while frontier and start not in came_from:
        at, previous = frontier.popleft()
        if at not in came_from:
            came_from[at] = previous
            frontier.extend((successor, at) for successor in graph[at].successors)
    if start not in came_from:
        return []
    cycle = [came_from[start]]
    while cycle[-1] != start:
        cycle.append(came_from[cycle[-1]])
    return cycle[::-1]


def loop_through(listing: str, mnemonics: str) -> list[str]:
    """The opcodes of the shortest cycle through an instruction that this pattern names; empty if there is none.

    It may lie in any entry of the listing.
    """
    graph = _flow_graph(listing)
    seen: set[int] = set()
    cycles = []
    for index, instruction in enumerate(graph):
        named = re.fullmatch(mnemonics, instruction.opcode.partition(".")[0])
        if named and index not in seen and (cycle := _shortest_cycle(graph, index)):
            seen.update(cycle)
            cycles.append(cycle)
    return [graph[index].opcode for index in min(cycles, key=len, default=[])]


def main_loop(listing: str) -> list[str]:
    """The unmasked tensor-core loop, without its rare branches: rescaling, and the exact form for huge scores."""
    return loop_through(listing, r"\w*MMA")


def multiply_adds(opcodes: Iterable[str]) -> int:
    """A thread's share of the 16-bit tensor-core work in these instructions."""
    listed = " ".join(opcodes)
    of_warps = sum(16 * 8 * int(depth) for depth in re.findall(r"\bHMMA\.168(16|8)\b", listed))
    of_warpgroups = sum(64 * int(columns) * 16 for columns in re.findall(r"\bHGMMA\.64x(\d+)x16\b", listed))
    return of_warps // 32 + of_warpgroups // 128
