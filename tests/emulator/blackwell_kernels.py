"""Small Gluon kernels for Blackwell. Their PTX comes from a compiler that is known to be right on hardware."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, mbarrier, tma


@gluon.jit
def _offsets(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    down, across = gl.arange(0, rows, gl.SliceLayout(1, layout)), gl.arange(0, columns, gl.SliceLayout(0, layout))
    return down[:, None] * columns + across[None, :]


@gluon.jit
def _to_shared(matrix, rows: gl.constexpr, columns: gl.constexpr, swizzle: gl.constexpr, transposed: gl.constexpr):
    values = gl.load(matrix + _offsets(rows, columns, gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])))
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle, values.dtype.primitive_bitwidth, transposed=transposed)
    return gl.allocate_shared_memory(values.dtype, [rows, columns], layout, values)


@gluon.jit
def _to_tensor_memory(matrix, rows: gl.constexpr, columns: gl.constexpr, shape: gl.constexpr):
    layout: gl.constexpr = TensorMemoryLayout([rows, columns], col_stride=1)
    tile = blackwell.allocate_tensor_memory(matrix.dtype.element_ty, [rows, columns], layout)
    tile.store(gl.load(matrix + _offsets(rows, columns, tile.get_reg_layout(instr_variant=shape))))
    return tile


@gluon.jit
def product(
    a,
    b,
    c,
    M: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    A: gl.constexpr,
    B: gl.constexpr,
    SWIZZLE: gl.constexpr,
    STORE: gl.constexpr,
    LOAD: gl.constexpr,
):
    """C += A B. `A` and `B` name the contiguous axis, or "tmem". `STORE` and `LOAD` are the shapes that move C."""
    left = _to_tensor_memory(a, M, K, "32x32b") if A == "tmem" else _to_shared(a, M, K, SWIZZLE, A == "M")
    right = _to_shared(b, K, N, SWIZZLE, B == "K")
    total = _to_tensor_memory(c, M, N, STORE)
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, count=1)
    blackwell.fence_async_shared()
    blackwell.tcgen05_mma(left, right, total)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0)
    layout: gl.constexpr = total.get_reg_layout(instr_variant=LOAD)
    gl.store(c + _offsets(M, N, layout), total.load(layout))


@gluon.jit
def row_maxima(a, out, maxima):
    tile = _to_tensor_memory(a, 128, 64, "32x32b")
    values, highest = tile.load_max()
    gl.store(out + _offsets(128, 64, values.type.layout), values)
    gl.store(maxima + gl.arange(0, 128, highest.type.layout), highest)


@gluon.jit
def packed_arithmetic(a, b, c, out):
    offsets = gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
    x, y, z = gl.load(a + offsets), gl.load(b + offsets), gl.load(c + offsets)
    gl.store(out + offsets, blackwell.fma2(blackwell.add2(x, y), blackwell.sub2(x, z), blackwell.mul2(y, z)))


@gluon.jit
def pair_product(a, b, c, steps, A_IN_TMEM: gl.constexpr):
    """Each block of a pair loads its rows of A and its columns of B, and the even one multiplies for both."""
    M: gl.constexpr = a.block_shape[0]
    K: gl.constexpr = a.block_shape[1]
    N: gl.constexpr = b.block_shape[1]
    left = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    right = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    sums: gl.constexpr = TensorMemoryLayout([M // 2, N], col_stride=1, cga_layout=[[1, 0]], two_ctas=True)
    total = blackwell.allocate_tensor_memory(gl.float32, [M, N], sums)
    full, done = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(done, count=1)
    for step in range(steps):
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [0, step * K], full, left)
        tma.async_load(b, [step * K, 0], full, right)
        mbarrier.wait(full, step & 1)
        if A_IN_TMEM:
            rows: gl.constexpr = TensorMemoryLayout([M // 2, K], col_stride=1, cga_layout=[[1, 0]], two_ctas=True)
            copy = blackwell.allocate_tensor_memory(a.dtype, [M, K], rows)
            blackwell.cluster.barrier()
            copy.store(left.load(copy.get_reg_layout()))
            blackwell.cluster.barrier()
            blackwell.tcgen05_mma(copy, right, total, use_acc=step > 0, mbarriers=[done])
        else:
            blackwell.tcgen05_mma(left, right, total, use_acc=step > 0, mbarriers=[done])
        mbarrier.wait(done, step & 1)
    gl.store(c + _offsets(M, N, total.get_reg_layout()), total.load())
