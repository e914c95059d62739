"""Hopper's instructions as CUDA functions, for small test kernels."""

from tests.emulator.harness import compiled

PRELUDE = r"""
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define BARE(text) asm volatile(text ::: "memory")
#define FUNCTION __device__ __forceinline__
using u32 = unsigned;
using u64 = unsigned long long;
struct alignas(64) Map { char bytes[128]; };
extern __shared__ __align__(1024) int memory[];

FUNCTION void init(u32 bar, u32 count) { PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(bar), "r"(count)); }
FUNCTION void arrive(u32 bar) { PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(bar)); }
FUNCTION void arrive_at(u32 bar, u32 rank) {
  PTX("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1;"
      "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [a]; }", "r"(bar), "r"(rank));
}
FUNCTION void expect(u32 bar, u32 bytes) {
  PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(bar), "r"(bytes));
}
FUNCTION void wait(u32 bar, u32 parity) {
  PTX("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }",
      "r"(bar), "r"(parity));
}
FUNCTION void load(u32 to, const Map& map, u32 bar, int x = 0, int y = 0) {
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];",
      "r"(to), "l"(&map), "r"(bar), "r"(x), "r"(y));
}
FUNCTION void multicast(u32 to, const Map& map, u32 bar, short mask) {
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {0, 0}], [%2], %3, %4;", "r"(to), "l"(&map), "r"(bar), "h"(mask), "l"(0x1000000000000000ull));
}
FUNCTION void store(u32 from, const Map& map, int x = 0, int y = 0) {
  PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];",
      "r"(from), "l"(&map), "r"(x), "r"(y));
  BARE("cp.async.bulk.commit_group;");
}
FUNCTION void load_bytes(u32 to, const void* from, u32 bytes, u32 bar) {
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];",
      "r"(to), "l"(from), "r"(bytes), "r"(bar));
}
FUNCTION void add_bytes(float* to, u32 from, u32 bytes) {
  PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;", "l"(to), "r"(from), "r"(bytes));
  BARE("cp.async.bulk.commit_group;");
}
template <int N = 0> FUNCTION void stored() { PTX("cp.async.bulk.wait_group.read %0;", "n"(N)); }
FUNCTION void proxy() { BARE("fence.proxy.async.shared::cta;"); }
FUNCTION void meet(u32 id, u32 threads) { PTX("bar.sync %0, %1;", "r"(id), "r"(threads)); }
FUNCTION void pass(u32 id, u32 threads) { PTX("bar.arrive %0, %1;", "r"(id), "r"(threads)); }
FUNCTION void cluster_sync() { BARE("barrier.cluster.arrive; barrier.cluster.wait;"); }

FUNCTION u64 describe(u32 address, u32 leading, u32 stride, u64 mode) {
  return (address & 0x3ffff) / 16 | leading / 16 << 16 | u64(stride / 16) << 32 | mode << 62;
}
FUNCTION void fence() { BARE("wgmma.fence.sync.aligned;"); }
FUNCTION void multiply(float (&d)[4], u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {%5, %5, %5, %5}, %4, 0, 1, 1, 0;"
               "wgmma.commit_group.sync.aligned;"
               : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]) : "l"(b), "r"(0x3c003c00) : "memory");
}
FUNCTION void finish(float (&d)[4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :: "memory");
}
"""


def hopper(parameters, body, attributes=""):
    """A kernel in which `t` is the thread's index, and `s` and `tile` are shared memory and its address."""
    head = f'extern "C" __global__ void {attributes} kernel({parameters}) {{'
    names = "const int t = threadIdx.x; volatile int* s = memory; const u32 tile = __cvta_generic_to_shared(memory);"
    return compiled(f"{PRELUDE}\n{head}\n{names}\n{body}\n}}\n", "h100")
