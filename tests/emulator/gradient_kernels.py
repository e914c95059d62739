"""Small Triton and Gluon kernels with the forms that a backward pass adds: transposed A, float atomics and spins."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper


@triton.jit
def dot_of_transposes(a, b, c, N: tl.constexpr):
    i = tl.arange(0, N)
    offsets = i[:, None] * N + i[None, :]
    tl.store(c + offsets, tl.dot(tl.load(a + offsets).T, tl.load(b + offsets).T))


@gluon.jit
def swizzled_dot(a, b, c, SWIZZLE: gl.constexpr, A_TRANSPOSED: gl.constexpr):
    """Triton would give a 64-wide tile the widest swizzle. Ordinary stores fill both tiles."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    offsets = rows[:, None] * 64 + columns[None, :]
    left = gl.allocate_shared_memory(gl.float16, [64, 64], gl.NVMMASharedLayout(SWIZZLE, 16), gl.load(a + offsets))
    right = gl.allocate_shared_memory(gl.float16, [64, 64], gl.NVMMASharedLayout(SWIZZLE, 16), gl.load(b + offsets))
    hopper.fence_async_shared()
    if A_TRANSPOSED:
        left = left.permute((1, 0))
    gl.store(c + offsets, hopper.warpgroup_mma(left, right, gl.zeros([64, 64], gl.float32, layout)))


@triton.jit
def atomic_sum(x, sums, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.atomic_add(sums + i, tl.load(x + tl.program_id(0) * N + i), sem="relaxed")


@triton.jit
def locked_sum(x, sums, lock, N: tl.constexpr):
    i = tl.arange(0, N)
    while tl.atomic_cas(lock, 0, 1, sem="acquire") == 1:
        pass
    tl.store(sums + i, tl.load(sums + i) + tl.load(x + tl.program_id(0) * N + i))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem="release")


@triton.jit
def ordered_sum(x, sums, counters, N: tl.constexpr):
    i, ticket = tl.arange(0, N), tl.atomic_add(counters + 1, 1, sem="relaxed")
    while tl.atomic_add(counters, 0, sem="acquire") < ticket:
        pass
    tl.atomic_add(sums + i, tl.load(x + ticket * N + i), sem="relaxed")
    tl.debug_barrier()
    tl.atomic_max(counters, ticket + 1, sem="release")
