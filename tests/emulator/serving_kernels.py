"""Small Triton and Gluon kernels with the forms that paged, widened and chained kernels add."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

EVICT_FIRST = gl.constexpr(ampere.CachePolicy(l2=ampere.FractionalEvictionPolicy("evict_first", 1.0)))


@gluon.jit
def gathered_dot(a, b, rows, c, COUNTS: gl.constexpr):
    """C = A B[rows]. TMA loads A with a cache policy, and cp.async gathers B for an mbarrier."""
    left = gl.allocate_shared_memory(a.dtype, [64, 64], a.layout)
    right = gl.allocate_shared_memory(a.dtype, [64, 64], a.layout)
    loaded, gathered = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, count=1)
    mbarrier.init(gathered, count=128 if COUNTS else 1)
    mbarrier.expect(loaded, a.block_type.nbytes)
    tma.async_load(a, [0, 0], loaded, left, cache_policy=EVICT_FIRST)

    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    starts = gl.multiple_of(gl.load(rows + gl.arange(0, 64, gl.SliceLayout(1, blocked))) * 64, 64)
    sources = b + starts[:, None] + gl.arange(0, 64, gl.SliceLayout(0, blocked))[None, :]
    ampere.async_copy.async_load(right, sources, cache_policy=EVICT_FIRST)
    ampere.async_copy.mbarrier_arrive(gathered, increment_count=not COUNTS)
    if not COUNTS:
        mbarrier.arrive(gathered)
    mbarrier.wait(loaded, 0)
    mbarrier.wait(gathered, 0)
    hopper.fence_async_shared()

    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    m, n = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    gl.store(
        c + m[:, None] * 64 + n[None, :], hopper.warpgroup_mma(left, right, gl.zeros([64, 64], gl.float32, layout))
    )


@triton.jit
def converted(x, y, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(y + i, tl.load(x + i).to(y.dtype.element_ty))


@triton.jit
def doubled_in_turn(x, N: tl.constexpr):
    i = tl.arange(0, N)
    gdc_wait()
    gdc_launch_dependents()
    tl.store(x + i, 2 * tl.load(x + i))
