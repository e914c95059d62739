"""Rejects the launches that the driver would reject."""

import re
from collections.abc import Sequence
from math import prod

from flashgen.arithmetic import round_up
from flashgen.emulator.batch import Dim3
from flashgen.emulator.decoder import DecodedKernel
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.parser import PtxEntry
from flashgen.gpus import MAX_REGISTERS, REGISTERS_PER_SM, Gpu
from flashgen.scalars import counted

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_CLUSTER = 8  # a larger cluster needs an opt-in
_CLUSTERS_SINCE = 90
_REGISTER_UNIT = 8
# These patterns map an opcode, followed by its number of operands, to the targets that have it.
_TARGETS = {
    r"^tcgen05\.|\.cta_group::": r"sm_(10\d|110)[af]",
    r"^tcgen05\.ld\.red\.": r"sm_(10[1-9]|110)[af]",
    r"\.f32x2\b|^(min|max)\..*/4": r"sm_1\d\d[af]?",
}


def check_target(target: str, gpu: Gpu) -> None:
    """Plain PTX runs on later GPUs, an `f` target within its family, and an `a` target on one GPU."""
    capability = int(target.removeprefix("sm_").rstrip("af"))
    runs = capability <= gpu.capability
    if target.endswith("f"):
        runs &= capability // 10 == gpu.capability // 10
    if target.endswith("a"):
        runs = capability == gpu.capability
    if not runs:
        raise Hazard("launch", f"code for {target} cannot run on {gpu.name}, which is sm_{gpu.capability}")


def check_instructions(entry: PtxEntry, target: str, source: Sequence[str]) -> None:
    """Rejects the Blackwell instructions that the target lacks, and a kernel whose `cta_group`s differ."""
    groups = set()
    for statement in {(s.opcode, len(s.operands)): s for s in entry.statements}.values():
        opcode = statement.opcode
        form = f"{opcode}/{len(statement.operands)}"
        for instructions, targets in _TARGETS.items():
            if re.search(instructions, form) and not re.fullmatch(targets, target):
                raise Hazard("launch", f"{target} lacks this instruction").at(opcode, statement.lines, source)
        groups.update(re.findall(r"^tcgen05.*(cta_group::\d)", opcode))
        if len(groups) > 1:
            hazard = Hazard("tensor-memory", f"{entry.name} mixes cta_group::1 and cta_group::2")
            raise hazard.at(opcode, statement.lines, source)


def check_launch(
    kernel: DecodedKernel, grid: Dim3, block: Dim3, shared_bytes: int, arguments: Sequence[bytes], gpu: Gpu
) -> None:
    entry = kernel.entry
    for name, shape, limits in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
        if not all(1 <= size <= limit for size, limit in zip(shape, limits, strict=True)):
            raise Hazard("launch", f"the {name} {shape} must lie between (1, 1, 1) and {limits}")
    max_threads = min(entry.max_threads or _MAX_THREADS, _MAX_THREADS)
    if prod(block) > max_threads:
        raise Hazard("launch", f"the block has {prod(block)} threads and {entry.name} allows {max_threads}")
    if entry.required_block not in (None, tuple(block)):
        raise Hazard("launch", f"the block is {block} and {entry.name} requires {entry.required_block}")
    available = gpu.sm.shared_per_block - kernel.static_shared_bytes
    if not 0 <= shared_bytes <= available:
        raise Hazard("launch", f"{shared_bytes} bytes of dynamic shared memory, where {gpu.name} has {available}")
    given, wanted = [len(argument) for argument in arguments], [parameter.size for parameter in entry.parameters]
    if given != wanted:
        raise Hazard("launch", f"the arguments have {given} bytes and {entry.name} takes {wanted}")


def cluster_shape(entry: PtxEntry, grid: Dim3, asked: Dim3 | None, gpu: Gpu) -> Dim3:
    """Returns the cluster shape that the kernel requires, or else the launch's."""
    shape = entry.required_cluster or asked
    if shape is None:
        if entry.needs_cluster:
            raise Hazard("launch", f"{entry.name} must be launched with a cluster size")
        return (1, 1, 1)
    if asked and tuple(asked) != tuple(shape):
        raise Hazard("launch", f"the cluster is {asked} and {entry.name} requires {shape}")
    limit = _MAX_CLUSTER if gpu.capability >= _CLUSTERS_SINCE else 1
    if min(shape) < 1 or prod(shape) > limit:
        raise Hazard("launch", f"the cluster is {shape}, where {gpu.name} allows 1 to {counted(limit, 'block')}")
    if any(size % side for size, side in zip(grid, shape, strict=True)):
        raise Hazard("launch", f"the cluster {shape} does not divide the grid {grid}")
    return shape


def registers_at_entry(entry: PtxEntry, reported: int | None) -> int | None:
    """Returns each thread's registers at entry: ptxas's count, or else the limit that the kernel's directives set."""
    count = reported or entry.max_registers
    threads = entry.max_threads or prod(entry.required_block or (0,))
    if not count and threads and entry.min_blocks:
        count = min(REGISTERS_PER_SM // (threads * entry.min_blocks) // _REGISTER_UNIT * _REGISTER_UNIT, MAX_REGISTERS)
    return round_up(count, _REGISTER_UNIT) if count else None
