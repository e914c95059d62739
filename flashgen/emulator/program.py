"""Decodes a PTX module once, and runs it any number of times."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from flashgen.arithmetic import ceil_div
from flashgen.emulator.batch import Batch, Dim3, LaunchContext, Stats
from flashgen.emulator.decoder import DecodedKernel, decode
from flashgen.emulator.dependent_launch import Prerequisite
from flashgen.emulator.dtypes import U8, poison
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.limits import check_instructions, check_launch, check_target, cluster_shape, registers_at_entry
from flashgen.emulator.memory import Memory
from flashgen.emulator.parser import parse
from flashgen.emulator.scheduler import run_batch
from flashgen.gpus import MIB, Gpu

# Longer vectors spread the cost of each NumPy call, until the live registers outgrow the CPU's cache.
_BATCH_LANES = 4096
_BATCH_SHARED_BYTES = 4 * MIB  # the race detector may need 40 times as much


class Program:
    """Holds a loaded PTX module, which threads may share. `source` is its CUDA text, for hazards to quote."""

    def __init__(self, ptx: str, source: str | None = None) -> None:
        self._source = source.split("\n") if source else []
        self._target, entries = parse(ptx)
        for entry in entries:
            check_instructions(entry, self._target, self._source)
        self._kernels = {entry.name: decode(entry, self._source) for entry in entries}

    def parameter_sizes(self, entry: str) -> list[int]:
        return [parameter.size for parameter in self._kernel(entry).entry.parameters]

    def run(
        self,
        entry: str,
        *,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int = 0,
        arguments: Sequence[bytes],
        memory: Memory,
        gpu: Gpu,
        blocks: Iterable[int] | None = None,
        cluster: Dim3 | None = None,
        registers: int | None = None,
        seed: int | None = None,
        overlaps: Stats | None = None,
        tcgen05_fences: bool = True,
    ) -> Stats:
        """Launches a kernel, and returns its statistics.

        `blocks` selects part of the grid by linear index, x fastest, along with the rest of their clusters. `cluster`
        is for a kernel that does not fix its own. `registers` is ptxas's count, for `setmaxnreg`. Each `seed` starts
        the blocks in another order, and interleaves their warps in another way. For a programmatic dependent launch,
        `overlaps` is what the launch before it returned. `tcgen05_fences=False` is for other compilers' code, which
        leaves out the fences that the manual asks for.
        """
        kernel = self._kernel(entry)
        check_target(self._target, gpu)
        check_launch(kernel, grid, block, shared_bytes, arguments, gpu)
        cluster = cluster_shape(kernel.entry, grid, cluster, gpu)
        chosen: Sequence[int] = range(prod(grid)) if blocks is None else sorted(set(blocks))
        if chosen and not 0 <= chosen[0] <= chosen[-1] < prod(grid):
            raise Hazard("launch", f"blocks {chosen[0]} to {chosen[-1]} are chosen from a grid of {prod(grid)}")

        parameters = poison(kernel.parameter_bytes)
        for parameter, argument in zip(kernel.entry.parameters, arguments, strict=True):
            start = kernel.file.symbols[parameter.name]
            parameters[start : start + parameter.size] = np.frombuffer(argument, U8)
        shared_bytes += kernel.static_shared_bytes
        registers = registers_at_entry(kernel.entry, registers)
        launch = LaunchContext(
            gpu.capability,
            grid,
            block,
            cluster,
            registers,
            kernel.coordinated,
            shared_bytes,
            kernel.local_bytes,
            parameters,
            memory,
            Stats(),
            None if seed is None else np.random.default_rng(seed),
            Prerequisite(overlaps.touched) if overlaps else None,
            tcgen05_fences,
        )
        size = launch.per_cluster
        if size > 1:
            chosen = _whole_clusters(chosen, grid, cluster)
        if launch.random:
            chosen = launch.random.permutation(np.reshape(chosen, (-1, size))).reshape(-1).tolist()

        per_batch = min(_BATCH_LANES // launch.lanes_per_block, _BATCH_SHARED_BYTES // max(shared_bytes, 1))
        clusters = len(chosen) // size
        batches = ceil_div(clusters, max(per_batch // size, 1))
        with np.errstate(all="ignore"):  # overflow and NaN are ordinary results on a GPU
            for number in range(batches):
                part = chosen[clusters * number // batches * size : clusters * (number + 1) // batches * size]
                run_batch(kernel, Batch(launch, part), self._source)
        if overlaps:
            launch.stats.touched.inherit(overlaps.touched)
        return launch.stats

    def _kernel(self, entry: str) -> DecodedKernel:
        if entry not in self._kernels:
            raise Hazard("launch", f"the module has no kernel {entry}, only {', '.join(self._kernels) or 'none'}")
        return self._kernels[entry]


def _whole_clusters(blocks: Iterable[int], grid: Dim3, cluster: Dim3) -> list[int]:
    """Returns the blocks of every cluster that contains one of these, each cluster in order of rank."""
    axes = list(zip((1, grid[0], grid[0] * grid[1]), grid, cluster, strict=True))
    firsts = {block - sum(block // step % size % side * step for step, size, side in axes) for block in blocks}
    offsets = [x + grid[0] * (y + grid[1] * z) for z, y, x in np.ndindex(*cluster[::-1])]
    return [first + offset for first in sorted(firsts) for offset in offsets]
