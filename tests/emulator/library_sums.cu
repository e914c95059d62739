// Blocks add their rows in turn. The copies are libcu++'s and the turns are CUTLASS's.
#include <cuda/barrier>
#include <cuda/ptx>
#include <cutlass/barrier.h>
namespace ptx = cuda::ptx;

extern "C" __global__ void kernel(const float* rows, float* sums, int* counters) {
  __shared__ alignas(16) float row[128];
  __shared__ cuda::barrier<cuda::thread_scope_block> landed;
  __shared__ int ticket;
  const int t = threadIdx.x;
  uint64_t* barrier = cuda::device::barrier_native_handle(landed);
  if (t == 0) {
    ticket = atomicAdd(counters + 1, 1);
    ptx::mbarrier_init(barrier, 1);
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier, sizeof row);
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, row, rows + 128 * ticket, sizeof row, barrier);
  }
  __syncthreads();
  while (!ptx::mbarrier_try_wait_parity(barrier, 0)) __nanosleep(20);
  row[t] *= 2;
  ptx::fence_proxy_async(ptx::space_shared);

  cutlass::Barrier::wait_lt(counters, t, 0, ticket);
  if (t == 0) {
    ptx::fence_proxy_async(ptx::space_global);
    ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, sums, row, sizeof row);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
    ptx::fence_proxy_async(ptx::space_global);
  }
  cutlass::Barrier::arrive_inc(counters, t, 0);
}
