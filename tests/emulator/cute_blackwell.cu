// tcgen05 products laid out wholly by CuTe, for the widths that Gluon cannot emit. C = A B^T, and all are row-major.
#include <cute/tensor.hpp>
#include <cute/arch/tmem_allocator_sm100.hpp>
#include <cutlass/arch/barrier.h>
using namespace cute;

extern __shared__ __align__(1024) half_t memory[];

template <int ROWS, int COLUMNS, class T> __device__ auto matrix(T* data) {
  return make_tensor(make_gmem_ptr(data), Shape<Int<ROWS>, Int<COLUMNS>>{}, LayoutRight{});
}

template <int N, UMMA::Major MAJOR, class AtomB> __device__ void compute(half_t* a, half_t* b, float* c) {
  auto mma = make_tiled_mma(SM100_MMA_F16BF16_SS<half_t, half_t, float, 128, N, UMMA::Major::K, MAJOR>{});
  auto block = mma.get_slice(0);
  auto stage = [](auto from, auto atom, half_t* at) {
    auto to = make_tensor(make_smem_ptr(at), UMMA::tile_to_mma_shape(atom, shape(from)));
    for (int i = threadIdx.x; i < size(from); i += blockDim.x) to(i) = from(i);
    return to;
  };
  auto left = stage(block.partition_A(matrix<128, 64>(a)), UMMA::Layout_K_SW128_Atom<half_t>{}, memory);
  auto right = stage(block.partition_B(matrix<N, 64>(b)), AtomB{}, memory + 128 * 64);
  uint64_t& done = *(uint64_t*)(memory + (128 + N) * 64);
  uint32_t& address = *(uint32_t*)(&done + 1);
  TMEM::Allocator1Sm allocator;
  if (threadIdx.x < 32) allocator.allocate(256, &address);
  if (threadIdx.x == 0) initialize_barrier(done, 1);
  cutlass::arch::fence_view_async_shared();
  __syncthreads();

  auto result = block.partition_C(matrix<128, N>(c));
  auto sums = block.make_fragment_C(result);
  sums.data() = address;
  if (threadIdx.x < 32) {
    mma.accumulate_ = UMMA::ScaleOut::Zero;
    for (int k = 0; k < 4; ++k, mma.accumulate_ = UMMA::ScaleOut::One)
      gemm(mma, block.make_fragment_A(left)(_, _, k), block.make_fragment_B(right)(_, _, k), sums);
    cutlass::arch::umma_arrive(&done);
  }
  wait_barrier(done, 0);

  auto loader = make_tmem_copy(SM100_TMEM_LOAD_32dp32b16x{}, sums);
  auto mine = loader.get_slice(threadIdx.x);
  auto values = make_tensor<float>(shape(mine.partition_D(result)));
  copy(loader, mine.partition_S(sums), values);
  cutlass::arch::fence_view_async_tmem_load();
  copy(values, mine.partition_D(result));
  __syncthreads();
  if (threadIdx.x < 32) allocator.free(address, 256);
}

#define PRODUCT(NAME, N, MAJOR, ATOM)                                                      \
  extern "C" __global__ void NAME(half_t* a, half_t* b, float* c) {                        \
    compute<N, UMMA::Major::MAJOR, UMMA::Layout_##MAJOR##_##ATOM##_Atom<half_t>>(a, b, c); \
  }
PRODUCT(k_major_96, 96, K, SW128)
PRODUCT(n_major_80, 80, MN, SW32)
PRODUCT(n_major_96, 96, MN, SW64)
PRODUCT(n_major_192, 192, MN, SW128)
PRODUCT(plain_k_major_176, 176, K, INTER)
PRODUCT(plain_n_major_176, 176, MN, INTER)
