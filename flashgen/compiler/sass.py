"""This module disassembles a cubin, and finds what an ordinary pass through its main loop executes."""

import itertools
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
    r"^(?P<label>\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<rest>[^;]*);"
    r"(?: */\* 0x\w+ \*/\s+/\* (?P<upper_word>0x\w+) \*/)?",
    re.M,
)
_STALL_SHIFT, _STALL_MASK = 41, 0xF  # in an instruction's upper 64 bits, from Volta on
_MMA = r"\w*MMA"
_LOADING = ("LDG", "UTMALDG", "IMAD.WIDE")  # a load from global memory, or the forming of its address
_FEWEST_EXPONENTIALS = 8  # in a softmax loop. The loop that writes O reads tensor memory too, and may take a few


class Instruction(NamedTuple):
    opcode: str  # with its modifiers: "MUFU.EX2"
    successors: tuple[int, ...]
    stall: int  # the clocks before the warp may issue its next one; 0 in a listing without encodings


def _nvdisasm() -> str:
    nvidia = find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        for tool in Path(folder).glob("*/bin/nvdisasm*"):
            return str(tool)
    if found := shutil.which("nvdisasm"):
        return found
    raise CompileError("reading machine code needs nvdisasm: pip install nvidia-cuda-nvdisasm")


def disassemble(cubin: bytes, *, encodings: bool = False) -> str:
    options = ["--print-code", *["--print-instruction-encoding"] * encodings]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        done = subprocess.run([_nvdisasm(), *options, path], capture_output=True, text=True, check=False)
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
        stall = int(line["upper_word"] or "0", 16) >> _STALL_SHIFT & _STALL_MASK
        graph.append(Instruction(line["opcode"], (*following, labels[target[0]]) if target else following, stall))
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


def _loops(graph: list[Instruction], mnemonics: str) -> list[list[int]]:
    seen: set[int] = set()
    cycles = []
    for index, instruction in enumerate(graph):
        named = re.fullmatch(mnemonics, instruction.opcode.partition(".")[0])
        if named and index not in seen and (cycle := _shortest_cycle(graph, index)):
            seen.update(cycle)
            cycles.append(cycle)
    return cycles


def _shortest_loop(graph: list[Instruction], mnemonics: str) -> list[int]:
    return min(_loops(graph, mnemonics), key=len, default=[])


def _busiest_path(graph: list[Instruction], first: int, last: int, work: str, loads: tuple[str, ...]) -> list[int]:
    """Returns the forward path between two instructions that has the most opcodes with `work` in them, then the most
    `loads`, and then the fewest instructions."""
    ways = {last: ((0, 0, 0), last)}  # from each place that leads there: its merit, and where it goes next
    for at in range(last - 1, first - 1, -1):
        if onward := [(ways[to][0], to) for to in graph[at].successors if to in ways]:
            (working, loading, length), to = max(onward)
            opcode = graph[at].opcode
            ways[at] = (working + (work in opcode), loading + opcode.startswith(loads), length - 1), to
    way = [first]
    while way[-1] != last:
        way.append(ways[way[-1]][1])
    return way


def _further_trips(graph: list[Instruction], way: list[int], mask_bytes: int) -> list[int]:
    """Returns what the inner loops that read a boolean mask execute after their first trip."""
    spans = [(to, at) for at in way[:-1] for to in graph[at].successors if way[0] <= to <= at]
    bodies = [[at for at in way if first <= at <= last] for first, last in spans]
    loads = [sum(graph[at].opcode.startswith("LDG.E.U8") for at in body) for body in bodies]
    unrolled = [body for body, count in zip(bodies, loads, strict=True) if count > 1]  # one that clears padding is not
    trips = mask_bytes // (len(unrolled) * max(loads)) if unrolled else 1
    return [at for body in unrolled for at in body] * (trips - 1)


def loop_through(listing: str, mnemonics: str) -> list[str]:
    """Returns the opcodes of the shortest cycle through an instruction that this pattern names, if there is one.

    It may lie in any entry of the listing.
    """
    graph = _flow_graph(listing)
    return [graph[index].opcode for index in _shortest_loop(graph, mnemonics)]


def main_path(listing: str, mask_bytes: int = 0, loading: bool = True) -> list[Instruction]:
    """Returns one step of the shortest tensor-core loop, which is the unmasked one where there are two.

    It takes the branches that load, as a gathered row or a dense mask does in every step, and skips the rare ones:
    rescaling, and the exact form for huge scores. An inner loop counts once, unless it reads the `mask_bytes` that a
    thread needs in a step. Without `loading` it skips the branches that load too.
    """
    graph = _flow_graph(listing)
    return _step(graph, _shortest_loop(graph, _MMA), "MMA", mask_bytes, _LOADING if loading else ())


def softmax_path(listing: str, mask_bytes: int = 0, loading: bool = True) -> list[Instruction]:
    """Returns one step of the shortest loop that reads tensor memory and takes exponentials, as `main_path` does."""
    graph, loads = _flow_graph(listing), _LOADING if loading else ()
    steps = (_step(graph, cycle, "MUFU.EX2", mask_bytes, loads) for cycle in _loops(graph, "LDTM"))
    found = (step for step in steps if sum("MUFU.EX2" in one.opcode for one in step) >= _FEWEST_EXPONENTIALS)
    return min(found, key=len, default=[])


def producer_loop(listing: str) -> list[str]:
    """Returns the opcodes of one step of the shortest loop that copies to shared memory, by TMA or by cp.async."""
    graph = _flow_graph(listing)
    return [instruction.opcode for instruction in _step(graph, _shortest_loop(graph, "UTMALDG|LDGSTS"), "MMA")]


def _step(
    graph: list[Instruction], cycle: list[int], work: str, mask_bytes: int = 0, loads: tuple[str, ...] = _LOADING
) -> list[Instruction]:
    jumps = [(at, to) for at, to in itertools.pairwise(cycle + cycle[:1]) if to <= at]
    path: list[int] = []
    for (_, first), (last, _) in itertools.pairwise(jumps + jumps[:1]):
        way = _busiest_path(graph, first, last, work, loads)
        path += way + _further_trips(graph, way, mask_bytes)
    return [graph[index] for index in path]


def main_loop(listing: str) -> list[str]:
    """Returns the opcodes of `main_path`."""
    return [instruction.opcode for instruction in main_path(listing)]


def copied_bytes(opcodes: Iterable[str]) -> int:
    """Returns the bytes that a thread copies by cp.async in these instructions."""
    return sum(16 if ".128" in name else 8 if ".64" in name else 4 for name in opcodes if name.startswith("LDGSTS"))


def tensor_memory_words(opcodes: Iterable[str]) -> int:
    """Returns the 32-bit words that a thread reads from tensor memory in these instructions."""
    words = 0
    for name in opcodes:
        if name.startswith("LDTM"):
            repeats = re.search(r"\.x(\d+)", name)
            words += (int(repeats[1]) if repeats else 1) * (4 if "256bit" in name else 2 if "128bit" in name else 1)
    return words


def multiply_adds(opcodes: Iterable[str]) -> int:
    """Returns a thread's share of the 16-bit tensor-core work in these instructions."""
    listed = " ".join(opcodes)
    of_warps = sum(16 * 8 * int(depth) for depth in re.findall(r"\bHMMA\.168(16|8)\b", listed))
    of_warpgroups = sum(64 * int(columns) * 16 for columns in re.findall(r"\bHGMMA\.64x(\d+)x16\b", listed))
    return of_warps // 32 + of_warpgroups // 128
