"""flashgen's backward loops beside Triton's: `python -m benchmarks.triton_backward`. It needs no GPU.

It compiles the Triton kernels below over a grid, which takes about two minutes, and counts the machine instructions
that each main loop spends on a score. A count is no speed.

Everything favours Triton. There is no mask, the length is a multiple of the tiles, rows are contiguous so that their
stride is a constant, the LSE arrives in units of log2, and each of two loops has its own best config. Descriptors for
the LSE and delta, or a transposed dQ, only made the loop longer.
"""

import itertools
from typing import NamedTuple

import triton
import triton.language as tl

from flashgen.bench.machine_code import backward_counts
from flashgen.cache import Cache
from flashgen.cli.output import print_table
from flashgen.compiler import sass
from flashgen.gpus import GPUS
from tests.emulator.triton_kernels import compile_triton

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _offsets(ROWS: tl.constexpr, D: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def _tile(matrix, row, ROWS: tl.constexpr, D: tl.constexpr):
    """`matrix` is a descriptor or a pointer, to the rows of all heads."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([row, 0])
    else:
        return tl.load(matrix + row * D + _offsets(ROWS, D))


@triton.jit
def _numbers(vector, row, ROWS: tl.constexpr, INDEXED: tl.constexpr):
    """The two ways to add up an address get different registers, and which one spills depends on the tile."""
    return tl.load(vector + (row + tl.arange(0, ROWS)) if INDEXED else vector + row + tl.arange(0, ROWS))


@triton.jit
def key_loop(
    q, k, v, dout, dq, lse, delta, dk, dv, length, scale,
    M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, ADD_DQ: tl.constexpr, INDEXED: tl.constexpr,
):  # fmt: skip
    """A block owns N keys and walks the queries. Scores are transposed, so that P and dS stay in registers.

    With ADD_DQ it is the whole pass, and adds the unscaled dQ to fp32 sums.
    """
    head = tl.program_id(1) * length
    own = head + tl.program_id(0) * N
    keys, values = _tile(k, own, N, D), _tile(v, own, N, D)
    key_sums, value_sums = tl.zeros((N, D), tl.float32), tl.zeros((N, D), tl.float32)
    for row in range(head, head + length, M):
        row = tl.multiple_of(row, M)
        queries, upstream = _tile(q, row, M, D), _tile(dout, row, M, D)
        p = tl.exp2(tl.dot(keys, queries.T) * (scale * LOG2_E) - _numbers(lse, row, M, INDEXED)[None, :])
        ds = (p * (tl.dot(values, upstream.T) - _numbers(delta, row, M, INDEXED)[None, :])).to(keys.dtype)
        value_sums = tl.dot(p.to(keys.dtype), upstream, value_sums)
        key_sums = tl.dot(ds, queries, key_sums)
        if ADD_DQ:
            share = tl.dot(ds.T, keys)
            if isinstance(dq, tl.tensor_descriptor):
                dq.atomic_add([row, 0], share)
            else:
                tl.atomic_add(dq + row * D + _offsets(M, D), share, sem="relaxed")
    tl.store(dk + own * D + _offsets(N, D), (key_sums * scale).to(keys.dtype))
    tl.store(dv + own * D + _offsets(N, D), value_sums.to(keys.dtype))


@triton.jit
def query_loop(q, k, v, dout, dq, lse, delta, length, scale, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    """A block owns M queries and walks the keys, working out S and dP a second time."""
    head = tl.program_id(1) * length
    own = head + tl.program_id(0) * M
    queries, upstream = _tile(q, own, M, D), _tile(dout, own, M, D)
    row_lse, row_delta = _numbers(lse, own, M, False), _numbers(delta, own, M, False)
    sums = tl.zeros((M, D), tl.float32)
    for row in range(head, head + length, N):
        keys, values = _tile(k, row, N, D), _tile(v, row, N, D)
        p = tl.exp2(tl.dot(queries, keys.T) * (scale * LOG2_E) - row_lse[:, None])
        sums = tl.dot((p * (tl.dot(upstream, values.T) - row_delta[:, None])).to(keys.dtype), keys, sums)
    tl.store(dq + own * D + _offsets(M, D), (sums * scale).to(queries.dtype))


WHOLE, KEYS, QUERIES = "one loop", "dK and dV", "dQ"


class Config(NamedTuple):
    loop: str
    queries: int
    keys: int
    warps: int
    stages: int
    described: bool = False
    indexed: bool = False

    def __str__(self):
        loads = ("descriptors" if self.described else "pointers") + (", indexed" if self.indexed else "")
        return f"{self.loop}: {self.queries} x {self.keys}, warps {self.warps}, stages {self.stages}, {loads}"


class Count(NamedTuple):
    per_score: float
    products: float  # on the counted path
    fits: bool  # in registers and in shared memory
    config: Config


def _grid(loop, tiles, stages, described=(False,), indexed=(False,)):
    return [Config(loop, *tile, *rest) for tile, *rest in itertools.product(tiles, stages, described, indexed)]


BOTH = False, True
# Larger tiles spill, and smaller ones spread a loop's fixed costs over fewer scores.
GRID = {
    ("h100", 64): [
        *_grid(WHOLE, [(128, 128, 8), (128, 64, 4)], (1, 2), [True], BOTH),
        *_grid(WHOLE, [(128, 128, 8)], [3], BOTH),
        *_grid(KEYS, [(128, 128, 8)], (1, 2), BOTH),
        *_grid(QUERIES, [(128, 128, 8), (64, 128, 4)], [2], [True]),
    ],
    ("h100", 128): [
        *_grid(WHOLE, [(64, 128, 8), (64, 64, 4)], (1, 2), [True], BOTH),
        *_grid(WHOLE, [(64, 128, 8)], [3], BOTH),
        *_grid(KEYS, [(64, 128, 8)], (1, 2), BOTH),
        *_grid(QUERIES, [(128, 128, 8), (64, 128, 4)], [2], [True]),
    ],
    ("a100", 64): [
        *_grid(WHOLE, [(32, 128, 4), (64, 64, 4)], (1, 2), indexed=BOTH),
        *_grid(WHOLE, [(32, 128, 4), (128, 128, 8)], [3]),
        *_grid(KEYS, [(32, 256, 8), (64, 128, 8)], (1, 2)),
        *_grid(QUERIES, [(256, 64, 8), (128, 64, 4)], [2]),
    ],
    ("a100", 128): [
        *_grid(WHOLE, [(64, 128, 8), (64, 64, 4)], (1, 2), indexed=BOTH),
        *_grid(WHOLE, [(64, 128, 8), (32, 64, 4)], [3]),
        *_grid(KEYS, [(32, 128, 8), (32, 64, 4)], (1, 2)),
        *_grid(QUERIES, [(128, 64, 8), (256, 32, 8)], [2]),
    ],
}


def compiled(gpu, head_dim, config, dtype="bf16"):
    def matrix(rows, element=dtype):
        return f"tensordesc<{element}[{rows},{head_dim}]>" if config.described else f"*{element}"

    m, n, own = config.queries, config.keys, f"*{dtype}"
    types, constants = [matrix(m), matrix(n), matrix(n), matrix(m)], {"M": m, "N": n, "D": head_dim}
    if config.loop == QUERIES:
        kernel, types = query_loop, [*types, own, "*fp32", "*fp32"]
    else:
        kernel, types = key_loop, [*types, matrix(m, "fp32"), "*fp32", "*fp32", own, own]
        constants |= {"ADD_DQ": config.loop == WHOLE, "INDEXED": config.indexed}
    options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": True}
    divisors = [16] * (len(types) + 1)
    return compile_triton(kernel, [*types, "i32", "fp32"], constants, divisors, GPUS[gpu].capability, **options)


def count(gpu, head_dim, config):
    kernel = compiled(gpu, head_dim, config)
    listing = sass.disassemble(kernel.asm["cubin"])
    loop, scores = sass.main_loop(listing), config.queries * config.keys / (32 * config.warps)
    fits = "STL" not in listing and kernel.metadata.shared <= GPUS[gpu].sm.shared_per_block
    return Count(round(len(loop) / scores, 2), sass.multiply_adds(loop) / scores / head_dim, fits, config)


def best_forms(counts):
    """The fewest instructions per score without a spill, of one loop and of two."""

    def best(loop):
        return min(one.per_score for one in counts if one.fits and one.config.loop == loop)

    return best(WHOLE), round(best(KEYS) + best(QUERIES), 2)


def main():
    rows = []
    for (gpu, head_dim), ours in zip(GRID, backward_counts(Cache()), strict=True):
        counts = [count(gpu, head_dim, config) for config in GRID[gpu, head_dim]]
        print(f"{ours.target}, head dim {head_dim}")
        print_table(None, [(f"  {one.config}", f"{one.per_score:.2f}", "" if one.fits else "spills") for one in counts])
        theirs = (f"{figure:.2f}" for figure in best_forms(counts))
        rows.append([ours.target, head_dim, ours.config["family"], ours.figure, *theirs])
    print(f"\nInstructions per score, with Triton {triton.__version__} in its best configs without a spill.")
    print("After a + is what flashgen's producer warps add.")
    print_table(("target", "dim", "family", "flashgen", "Triton, one loop", "Triton, two loops"), rows)


if __name__ == "__main__":
    main()
