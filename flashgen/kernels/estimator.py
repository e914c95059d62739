"""This module models a kernel's time from the GPU's published limits. It ranks configs; it measures nothing.

A family says what one block does for one tile of keys. Each of an SM's units then needs some number of clocks, and
the model asks how well the warps that share the SM can keep those units busy at once.
"""

import functools
import math
from typing import NamedTuple

from flashgen.arithmetic import ceil_div
from flashgen.gpus import KIB, REGISTERS_PER_SM, Gpu
from flashgen.problem import Problem

# These are published, for each SM and clock.
SCHEDULERS = 4
SHARED_BYTES = 128
MAX_BLOCKS = 16

# These are assumed.
L2_BYTES = 32  # for each SM and clock, when every SM reads at once
BLACKWELL_L2_BYTES = 64  # on a B200, where other libraries' measured speeds need more than 32
LOAD_LATENCY = 600  # clocks from global memory
BARRIER_CLOCKS = 40
STEP_LATENCY = 300  # clocks in each tile of keys for which a warp only waits for its own results
# How much of a unit's time shows although another is busier. The first is set so that 16 rows a warp lose to 32
# by about what FlashAttention-2's authors measured on an A100: 18% at head dim 64, and 28% at 128.
OPERAND_SHARE = 0.25
BACKGROUND_SHARE = 0.15
BLOCK_CLOCKS = 1500  # to start a block, fill its pipeline and write its output
LAUNCH_MS = 0.003  # for each launch after the first
UNPROVEN = 1.06  # the handicap for each departure from what FlashAttention's authors measured to be best

# These come from other libraries' measured times. docs/kernels.md names the source.
CALL_MS = 0.0085  # about the least that any call takes
REACHED_SHARES = {80: 0.71, 89: 0.58, 90: 0.84}  # of the modelled speed, in prefill on an A100, an L40S and an H100
TCGEN05_SHARE = 0.92  # the same, for flash-attn-4 and cuDNN on a B200 and a B300


class Footprint(NamedTuple):
    """This is the tile that a block covers, and what it holds while it runs."""

    block_m: int
    block_n: int
    warps: int
    registers: int
    shared_bytes: int
    tensor_columns: int = 0  # of tensor memory


class Work(NamedTuple):
    """This is what one block does in one step, for one tile of keys, or in a backward pass for one of queries."""

    product_clocks: float  # of all the SM's tensor cores, or of its fp32 cores
    instructions: float  # summed over the warps
    shared_bytes: int
    loaded_bytes: int
    barriers: int
    lookahead: float  # how many tiles of work lie between starting a load and needing it
    stall_clocks: float = 0  # that one warp needs to issue its instructions, where most wait for the one before
    # These are for asynchronous GEMMs, which every scheduler's tensor core takes part in.
    streams: float | None = None  # how many things a block has under way that do not wait for each other
    exposed_start: float = 1.0  # the share of BLOCK_CLOCKS that the tile before does not hide
    handicap: float = 1.0  # for choices that the model cannot judge
    polynomial_share: float = 0  # of the exponentials, which then count among the instructions


class Grid(NamedTuple):
    """These are the blocks of one call, and what its other launches add."""

    blocks: int
    mean_steps: float
    most_steps: int
    scratch_traffic: int = 0  # bytes
    later_launches: int = 0
    later_clocks: float = 0


class Estimate(NamedTuple):
    ms: float
    bound: str  # the busiest unit
    blocks_per_sm: int
    waves: float


def blocks_per_sm(gpu: Gpu, footprint: Footprint) -> int:
    """Returns the occupancy. Registers go to a warp in 256s, from its scheduler's quarter of the file."""
    warp_registers = ceil_div(footprint.registers, 8) * 256
    warps = min(REGISTERS_PER_SM // SCHEDULERS // warp_registers * SCHEDULERS, gpu.sm.threads // 32)
    reserved = KIB if gpu.capability >= 80 else 0
    by_shared = gpu.sm.shared_per_sm // (footprint.shared_bytes + reserved)
    by_columns = gpu.sm.tensor_columns // footprint.tensor_columns if footprint.tensor_columns else MAX_BLOCKS
    return max(1, min(warps // footprint.warps, by_shared, by_columns, MAX_BLOCKS))


def tcgen05_clocks(n: int, k_bytes: int, a_in_shared: bool) -> float:
    """Returns an SM's clocks for a product of up to 128 rows and `n` columns, with `k_bytes` in each row of A."""
    clocks = max(n / 2, 32 + n / 4, 39) if a_in_shared else max(n, 24) / 2  # for each 32 bytes, measured on a B200
    return ceil_div(k_bytes, 32) * clocks


@functools.lru_cache(maxsize=256)
def _steps(own: int, other: int, reach: tuple[int, int], tile: tuple[int, int], pack: int = 1) -> tuple[float, int]:
    """Returns the mean and the most tiles of the `other` axis that a tile of its `own` visits. Row i sees those from
    i + reach[0] to i + reach[1]."""
    height, width = tile
    last = ceil_div(own * pack, height) - 1

    def visited(index: int) -> int:
        first_row, end_row = index * height // pack, min(ceil_div((index + 1) * height, pack), own)
        begin, end = max(first_row + reach[0], 0), min(end_row + reach[1], other)
        return max(ceil_div(end, width) - begin // width, 0)

    samples = max(min(last + 1, 16), 1)
    counts = [visited(round(i * last / max(samples - 1, 1))) for i in range(samples)]
    return sum(counts) / samples, max(counts)


def forward_grid(problem: Problem, block_m: int, block_n: int, cluster: int, pack: int, splits: int) -> Grid:
    """Returns the grid with `pack` heads in a tile's rows, and its keys shared by `splits` blocks."""
    clusters = ceil_div(problem.seqlen_q * pack, cluster * block_m)
    blocks = problem.batch * problem.heads // pack * clusters * cluster * splits
    (left, right), diagonal = problem.reach, problem.diagonal
    reach = diagonal - left, diagonal + right
    mean, most = _steps(problem.seqlen_q, problem.seqlen_k, reach, (block_m, block_n), pack)
    if splits == 1:
        return Grid(blocks, mean, most)
    most, partials = ceil_div(most, splits), 8 * splits * problem.batch * problem.heads * problem.seqlen_q
    # A second kernel reads a row's splits 32 at a time.
    return Grid(blocks, most, most, partials * problem.value_dim, 1, (1 + splits / 32) * LOAD_LATENCY)


def backward_grid(problem: Problem, block_m: int, block_n: int, splits: int) -> Grid:
    """Returns the grid in which `splits` blocks share the steps of a tile of keys, over every head of its group."""
    pairs, group = problem.batch * problem.kv_heads, problem.heads // problem.kv_heads
    (left, right), diagonal = problem.reach, problem.diagonal
    mean, most = _steps(problem.seqlen_k, problem.seqlen_q, (-diagonal - right, left - diagonal), (block_n, block_m))
    sums = 12 * pairs * group * problem.seqlen_q * problem.head_dim  # cleared, added to and read
    if splits > 1:
        sums += 8 * splits * pairs * problem.seqlen_k * (problem.head_dim + problem.value_dim)
    most_steps = ceil_div(most * group, splits)
    blocks = pairs * splits * ceil_div(problem.seqlen_k, block_n)
    return Grid(blocks, most_steps * mean / max(most, 1), most_steps, sums, 2 + (splits > 1))


def _reached_share(gpu: Gpu, footprint: Footprint) -> float:
    """A GPU with no measurement takes the A100's. A GeForce card's half-rate MMAs hide what the model omits."""
    if footprint.tensor_columns:
        return TCGEN05_SHARE
    return 1 if gpu.mma_flops < gpu.sm.mma_flops else REACHED_SHARES.get(gpu.capability, REACHED_SHARES[80])


def _longer(first: float, second: float) -> float:
    """Returns the larger of two times that overlap, and a little more when they are close."""
    return math.sqrt(math.hypot(first**2, second**2))


def _l2_clocks(gpu: Gpu, work: Work) -> float:
    return work.loaded_bytes / (BLACKWELL_L2_BYTES if gpu.sm.tensor_columns else L2_BYTES)


def _tcgen05_step_clocks(gpu: Gpu, footprint: Footprint, work: Work, resident: int, share: float) -> tuple[float, str]:
    """The products run by themselves, out of tensor memory. They overlap the softmax of another stream, if any."""
    scores = footprint.block_m * footprint.block_n
    exponentials, issue = scores * (1 - work.polynomial_share) / gpu.sm.exponentials, work.instructions / SCHEDULERS
    shared, l2 = work.shared_bytes / SHARED_BYTES, _l2_clocks(gpu, work)
    products = work.product_clocks
    units = {"products": products, "exponentials": exponentials, "issue": issue, "shared memory": shared, "L2": l2}

    gemms = resident * _longer(products, max(shared, l2))
    softmax = resident * _longer(exponentials, issue) + STEP_LATENCY
    clocks = math.hypot(gemms, softmax) if resident * (work.streams or 1) > 1 else gemms + softmax
    clocks += max(0, LOAD_LATENCY - work.lookahead * clocks)
    bound = max(units, key=units.__getitem__)
    clocks = _longer(clocks / share, work.stall_clocks) * work.handicap
    return clocks, "issue" if work.stall_clocks > resident * units[bound] else bound


def _step_clocks(gpu: Gpu, footprint: Footprint, work: Work, resident: int, share: float) -> tuple[float, str]:
    """Returns the clocks in which each of an SM's `resident` blocks takes one step, and the busiest unit."""
    if footprint.tensor_columns:
        return _tcgen05_step_clocks(gpu, footprint, work, resident, share)
    warps = resident * footprint.warps
    # Each scheduler has its own cores, so the fullest one counts.
    spread = SCHEDULERS * ceil_div(warps, SCHEDULERS) / warps
    products, issue = work.product_clocks * spread, work.instructions / SCHEDULERS * spread
    exponentials = footprint.block_m * footprint.block_n / gpu.sm.exponentials * spread
    shared, l2 = work.shared_bytes / SHARED_BYTES, _l2_clocks(gpu, work)
    units = {"products": products, "exponentials": exponentials, "issue": issue, "shared memory": shared, "L2": l2}
    bound = max(units, key=units.__getitem__)

    # A warp alternates between the GEMMs, which all warps queue for, and softmax and waiting, which overlap freely.
    operands = OPERAND_SHARE * min(products, exponentials if work.streams else shared)
    queued = units[bound] + operands + BACKGROUND_SHARE * (issue + l2)
    waits = STEP_LATENCY + work.barriers * BARRIER_CLOCKS + max(0, LOAD_LATENCY - work.lookahead * queued * resident)
    ratio = (exponentials + waits * min(footprint.warps / SCHEDULERS, 1)) / queued
    # Barriers keep the warps of one block in the same phase, so they fill each other's gaps less well than others do.
    streams = work.streams or min(footprint.warps / SCHEDULERS, (footprint.warps / SCHEDULERS) ** 0.5)
    independent = max(1.0, resident * streams)
    idle = ratio / independent * (ratio / (1 + ratio)) ** (independent - 1)
    clocks = _longer(resident * queued * (1 + idle) * work.handicap / share, work.stall_clocks)
    return clocks, "issue" if work.stall_clocks > resident * units[bound] else bound


def estimate(problem: Problem, gpu: Gpu, footprint: Footprint, work: Work, grid: Grid) -> Estimate:
    """Returns the modelled time of one call."""
    blocks, mean, longest = grid.blocks, grid.mean_steps, grid.most_steps
    capacity, share = blocks_per_sm(gpu, footprint), _reached_share(gpu, footprint)
    start = work.exposed_start * BLOCK_CLOCKS / share

    def wave(resident: int, tiles: float) -> float:
        return tiles * _step_clocks(gpu, footprint, work, resident, share)[0] + start if resident else 0

    per_sm = max(ceil_div(blocks, gpu.sms), 1)
    resident = min(per_sm, capacity)
    if mean < longest:  # long blocks go first, so the short ones level the last wave
        clocks = max(blocks / gpu.sms / resident * wave(resident, mean), wave(1, longest))
    else:
        clocks = per_sm // resident * wave(resident, mean) + wave(per_sm % resident, mean)
    compute_ms = clocks / (gpu.clock_ghz * 1e6)

    dram_ms = (problem.traffic + grid.scratch_traffic) / (gpu.dram_gb_per_s * 1e6)
    bound = "DRAM" if dram_ms > compute_ms else _step_clocks(gpu, footprint, work, resident, share)[1]
    ms = CALL_MS + _longer(compute_ms, dram_ms)
    ms += grid.later_launches * LAUNCH_MS + grid.later_clocks / (gpu.clock_ghz * 1e6)
    if problem.backward:  # the kernels before and after the main one only move data, and nothing hides them
        ms += grid.scratch_traffic / (gpu.dram_gb_per_s * 1e6)
    return Estimate(ms, bound, capacity, blocks / (capacity * gpu.sms))
