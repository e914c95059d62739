"""Small Triton and Gluon kernels for sm_90a. Their PTX comes from a compiler that is known to be right on hardware."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def described_dot(a, b, c, depth, M: tl.constexpr, K: tl.constexpr, B_TRANSPOSED: tl.constexpr, N: tl.constexpr):
    row = tl.program_id(0) * M
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        right = b.load([0, start]).T if B_TRANSPOSED else b.load([start, 0])
        total = tl.dot(a.load([row, start]), right, total)
    c.store([row, 0], total.to(c.dtype))


@triton.jit
def transposed_dot(a, b, c, N: tl.constexpr):
    i = tl.arange(0, N)
    offsets = i[:, None] * N + i[None, :]
    c.store([0, 0], tl.dot(tl.load(a + offsets).T, tl.load(b + offsets)).to(c.dtype).T)


@triton.jit
def described_attention(q, k, v, out, length, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    first, head = tl.program_id(0) * M, tl.program_id(1)
    queries = q.load([0, head, first, 0]).reshape(M, D)
    highest, mass = tl.full((M,), float("-inf"), tl.float32), tl.zeros((M,), tl.float32)
    total = tl.zeros((M, D), tl.float32)
    for start in range(0, first + M, N):
        scores = tl.dot(queries, k.load([0, head, start, 0]).reshape(N, D).T)
        visible = (start + tl.arange(0, N))[None, :] <= (first + tl.arange(0, M))[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v.load([0, head, start, 0]).reshape(N, D), total * decay[:, None])
        highest = raised
    out.store([0, head, first, 0], (total / mass[:, None]).to(out.dtype).reshape(1, 1, M, D))


@gluon.jit
def _produce(a, b, left, right, full, empty, steps):
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(empty.index(stage), (step // 2 & 1) ^ 1)
        mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_load(a, [0, step * 64], full.index(stage), left.index(stage))
        tma.async_load(b, [step * 64, 0], full.index(stage), right.index(stage))


@gluon.jit
def _consume(c, left, right, full, empty, steps):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, 64, 16])
    total = gl.zeros([left.shape[1], 64], gl.float32, layout)
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(full.index(stage), step // 2 & 1)
        total = hopper.warpgroup_mma(left.index(stage), right.index(stage), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, deps=[total])
        mbarrier.arrive(empty.index(stage))
    rows = gl.arange(0, left.shape[1], gl.SliceLayout(1, layout))
    gl.store(c + rows[:, None] * 64 + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :], total)


@gluon.jit
def specialised_dot(a, b, c, steps):
    left = gl.allocate_shared_memory(a.dtype, [2, a.block_shape[0], 64], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [2, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    gl.warp_specialize(
        [(_consume, (c, left, right, full, empty, steps)), (_produce, (a, b, left, right, full, empty, steps))],
        [4],
        [24],
    )


@gluon.jit
def multicast_sum(a, out, steps):
    """Both blocks of a cluster receive each tile, and each sums its own half of the rows."""
    tile = gl.allocate_shared_memory(a.dtype, [64, 64], a.layout)
    full, empty = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=1)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], cga_layout=[[1, 0]])
    total = gl.zeros([64, 64], gl.float32, layout)
    for step in range(steps):
        mbarrier.expect(full, a.nbytes_per_cta)
        tma.async_load(a, [step * 64, 0], full, tile, multicast=True)
        mbarrier.wait(full, step & 1)
        total += tile.load(layout)
        mbarrier.arrive(empty, from_cta=0)
        mbarrier.wait(empty, step & 1)
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    gl.store(out + rows[:, None] * 64 + columns[None, :], total)


def gluon_descriptor(rows, **layout):
    return f"tensordesc<fp16[{rows},64],{gl.NVMMASharedLayout(128, 16, **layout)!r}>"


def compile_gluon(kernel, types, constants=None, aligned=(), capability=90, **options):
    """`aligned` lists the pointers that are multiples of 16 bytes."""
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants or ())], strict=True))
    source = GluonASTSource(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned})
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)
