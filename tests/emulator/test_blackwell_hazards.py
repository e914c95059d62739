"""Each rule of tensor memory is broken in turn, in a kernel that keeps them all."""

import numpy as np
import pytest

from flashgen.compiler import compile_source
from flashgen.emulator import Hazard, Program
from flashgen.gpus import GPUS
from tests.emulator.harness import HEADER, launch
from tests.emulator.hopper import PRELUDE

# Warps 0 to 3 write A to tensor memory and B to shared memory, warp 4 multiplies them, and the others read D.
# Row m of A holds m + 1 and column n of B holds n + 1, where both count across the blocks.
KERNEL = r"""
#define TCGEN05(text, ...) PTX("tcgen05." text ";", __VA_ARGS__)
FUNCTION void before() { BARE("tcgen05.fence::before_thread_sync;"); }
FUNCTION void after() { BARE("tcgen05.fence::after_thread_sync;"); }
FUNCTION void wait_ld() { BARE("tcgen05.wait::ld.sync.aligned;"); }
FUNCTION void wait_st() { BARE("tcgen05.wait::st.sync.aligned;"); }
FUNCTION void alloc(u32 to, u32 n) { TCGEN05("alloc.GROUP.sync.aligned.shared::cta.b32 [%0], %1", "r"(to), "r"(n)); }
FUNCTION void relinquish() { BARE("tcgen05.relinquish_alloc_permit.GROUP.sync.aligned;"); }
FUNCTION void dealloc(u32 at, u32 n) { TCGEN05("dealloc.GROUP.sync.aligned.b32 %0, %1", "r"(at), "r"(n)); }
FUNCTION void put(u32 at, u32 x) {
  TCGEN05("st.sync.aligned.32x32b.x8.b32 [%0], {%1, %1, %1, %1, %1, %1, %1, %1}", "r"(at), "r"(x));
}
FUNCTION float get(u32 at) {
  float x;
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=f"(x) : "r"(at) : "memory");
  return x;
}
FUNCTION void product(u32 d, u32 a, u64 b, u32 shape) {
  TCGEN05("mma.GROUP.kind::f16 [%0], [%1], %2, %3, 0", "r"(d), "r"(a), "l"(b), "r"(shape));
}
FUNCTION void commit(u32 bar, short mask = (1 << BLOCKS) - 1) {
  TCGEN05("commit.GROUP.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1", "r"(bar), "h"(mask));
}
FUNCTION u32 twice(float x) { return (__float_as_uint(x) >> 16) * 0x10001; }

extern "C" __global__ void __cluster_dims__(BLOCKS) kernel(float* out) {
  const u32 t = threadIdx.x, warp = t / 32, rank = blockIdx.x % BLOCKS, row = rank * 128 + t;
  const u32 tile = __cvta_generic_to_shared(memory), ready = tile + 512, done = tile + 520, slot = tile + 528;
  if (t == 0) { init(ready, 128 * BLOCKS); init(done, 1); }
  cluster_sync();  // started
  if (warp == 4) { alloc(slot, 64); relinquish(); }
  cluster_sync();  // allocated
  const u32 base = memory[132], mine = base + (warp * 32 << 16);
  const u64 b = describe(tile, 128, 256, 0) | 1ull << 46;
  const u32 shape = 0x490 | 2 * BLOCKS << 17 | 8 * BLOCKS << 24;
  if (warp < 4) {
    memory[t] = twice(16 * rank + t / 64 * 8 + t / 4 % 8 + 1); proxy();
    put(mine + 32, twice(row + 1)); wait_st(); before(); arrive_at(ready, 0);
    wait(done, 0); after();
    for (int n = 0; n < 16 * BLOCKS; ++n) out[row * 16 * BLOCKS + n] = get(mine + n);
    wait_ld(); before();
  } else if (t == 128 && rank == 0) {
    wait(ready, 0); after(); product(base, base + 32, b, shape); commit(done);
  }
  cluster_sync();  // finished
  if (warp == 4) dealloc(base, 64);
}
"""


def run(blocks, old="", new="", seed=None):
    assert not old or KERNEL.count(old) == 1
    source = PRELUDE + KERNEL.replace(old, new).replace("GROUP", f"cta_group::{blocks}").replace("BLOCKS", str(blocks))
    program = Program(compile_source(source, GPUS["b200"].specific_target).ptx, source)
    out = np.zeros((128 * blocks, 16 * blocks), np.float32)
    launch(program, out, blocks=blocks, threads=160, shared_bytes=1024, gpu="b200", seed=seed)
    return out


def is_right(out):
    return np.array_equal(out, 16 * np.outer(np.arange(len(out)) + 1, np.arange(out.shape[1]) + 1))


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_kernel_that_keeps_the_rules(blocks, seed):
    assert is_right(run(blocks, seed=seed))


ISSUE = "product(base, base + 32, b, shape);"
FAULTS = {
    "a size that is no power of two": ("alloc(slot, 64)", "alloc(slot, 96)", "tensor-memory: .* no power of two"),
    "a rising size": ("alloc(slot, 64)", "alloc(slot + 4, 32); alloc(slot, 64)", "tensor-memory: .* may not rise"),
    "no permit": ("alloc(slot, 64)", "relinquish(); alloc(slot, 64)", "tensor-memory: .* after tcgen05.relinquish"),
    "no room": ("alloc(slot, 64)", "alloc(slot + 4, 512); alloc(slot, 64)", "deadlock: .* 64 free columns"),
    "an early read of the address": ("cluster_sync();  // allocated", "", "race: .* shared memory"),
    "an assumed address": ("base = memory[132]", "base = 0", "out-of-bounds: column 32 .* not allocated"),
    "no dealloc": ("dealloc(base, 64)", "{}", "tensor-memory: a block exits with"),
    "a dealloc of part": ("dealloc(base, 64)", "dealloc(base, 32)", "tensor-memory: .* no allocation"),
    "an early dealloc": ("cluster_sync();  // finished", "", "in-flight: .* frees|out-of-bounds: .* not allocated"),
    "the lanes of another warp": ("(warp * 32 << 16)", "0", "out-of-bounds: warp 1 .* only lanes 32 to 63"),
    "an address for each thread": ("get(mine + n)", "get(mine + t % 2)", "divergence: .* different operands"),
    "part of a warp": ("wait_ld(); before", "if (t % 2) wait_ld(); before", "divergence: only part of a warp"),
    "no wait::st": ("wait_st(); before", "before", "in-flight: .* no tcgen05.wait::st"),
    "no wait::ld": ("wait_ld(); before", "before", "in-flight: .* frees .* no tcgen05.wait::ld"),
    "a store over its own load": ("wait_ld(); before", "put(mine, 0); before", "in-flight: .* no tcgen05.wait::ld"),
    "a load of its own store": ("wait_st(); before", "get(mine + 32); before", "in-flight: .* no tcgen05.wait::st"),
    "no fence before": ("before(); arrive_at", "arrive_at", "fence: .*::before_thread_sync"),
    "a fence before the wait": ("wait_st(); before();", "before(); wait_st();", "fence: .*::before_thread_sync"),
    "no fence after, to multiply": ("wait(ready, 0); after();", "wait(ready, 0);", "fence: .*::after_thread_sync"),
    "no fence after, to load": ("wait(done, 0); after();", "after(); wait(done, 0);", "fence: .*::after_thread_sync"),
    "no proxy fence": ("1); proxy();", "1);", "fence: .* no fence.proxy.async"),
    "no commit": ("commit(done);", "", "deadlock: .* lacks 1 of 1 arrival"),
    "an arrival for a commit": ("commit(done);", "arrive(done);", "in-flight: .* no wait for a later tcgen05.commit"),
    "an early commit": (f"{ISSUE} commit(done);", f"commit(done); {ISSUE}", "in-flight: .* tcgen05.mma"),
    "another thread's commit": (
        "commit(done);\n  }",
        "}\n if (warp == 4) { __syncwarp(); if (t == 129) commit(done); }",
        "in-flight: .* tcgen05.mma",
    ),
    "A overwritten early": ("wait(done, 0);", "put(mine + 32, 0); wait(done, 0);", "in-flight: .* tensor memory"),
    "B overwritten early": ("wait(done, 0);", "memory[t] = 0; wait(done, 0);", "(in-flight|race): .* shared memory"),
    "a commit that nothing awaits": ("commit(done);", "commit(done); commit(ready);", "in-flight: .* may yet signal"),
    "a descriptor for wgmma": (" | 1ull << 46", "", "descriptor: .* must have bit 46 set"),
    "a swizzle for tf32": ("1ull << 46", "1ull << 46 | 1ull << 61", "descriptor: .* has swizzle 1"),
    "a reserved bit": ("0x490", "0x4d0", "descriptor: .* sets the bits 0x40"),
    "an M of 32": ("8 * BLOCKS << 24", "2 << 24", "descriptor: .* M = 32"),
    "an N of 0": ("2 * BLOCKS << 17", "0", "descriptor: .* N = 0"),
    "a transposed A in tensor memory": ("0x490", "0x8490", "descriptor: .* cannot be transposed"),
    "an accumulator at lane 16": ("product(base,", "product(base + (16 << 16),", "misaligned: .* lane 16"),
    "sums in fp16": ("0x490", "0", "unsupported: .* the types"),
}
PAIR_FAULTS = {
    "a peer that may not have started": (
        "cluster_sync();  // started",
        "__syncthreads();",
        "cluster: the peer block may not have started",
    ),
    "one block allocates": ("if (warp == 4) { alloc", "if (warp + 8 * rank == 4) { alloc", "deadlock: .* its pair"),
    "different sizes": ("alloc(slot, 64)", "alloc(slot, 64 << rank)", "tensor-memory: one block of a pair"),
    "a commit to one block": ("commit(done);", "commit(done, 1);", "deadlock: .* of block 1"),
    "a mask outside the cluster": ("commit(done);", "commit(done, 7);", "cluster: the multicast mask"),
    "no wait for the peer": (
        "init(ready, 128 * BLOCKS)",
        "init(ready, 128)",
        "(race|in-flight): .* rank 1|mbarrier: ",
    ),
    "a dealloc under the peer's product": (
        "cluster_sync();  // finished",
        "if (rank == 0) __syncthreads();",
        "in-flight: a tcgen05.dealloc of warp 4 of rank 1 frees",
    ),
    "a dealloc under the peer's loads": (
        "cluster_sync();  // finished",
        "__syncthreads();",
        "in-flight: .* of rank 1 frees .* tcgen05.ld .* of rank 0",
    ),
    "an N of 24": ("2 * BLOCKS << 17", "3 << 17", "descriptor: .* a multiple of 16"),
    "a cluster of one": ("__cluster_dims__(BLOCKS)", "", "cluster: cta_group::2 needs pairs"),
}


@pytest.mark.parametrize(("blocks", "name"), [(1, name) for name in FAULTS] + [(2, name) for name in PAIR_FAULTS])
def test_a_broken_rule_is_reported(blocks, name):
    old, new, message = (FAULTS | PAIR_FAULTS)[name]
    with pytest.raises(Hazard, match=message):
        run(blocks, old, new)


def test_a_proxy_fence_for_one_block_does_not_cover_its_peer():
    start, end = KERNEL.index("proxy();"), KERNEL.index(ISSUE)
    old = KERNEL[start:end]
    moved = old.removeprefix("proxy();")
    assert is_right(run(2, old, moved + 'BARE("fence.proxy.async;");'))
    with pytest.raises(Hazard, match=r"fence: .* of rank 1 wrote .* no fence\.proxy\.async"):
        run(2, old, moved + "proxy();")


def test_an_allocation_waits_for_columns_to_be_freed():
    first = "if (warp == 0) alloc(slot + 4, 512); __syncthreads(); if (warp == 0) dealloc(memory[133], 512);"
    assert is_right(run(1, "cluster_sync();  // started", first))


def test_the_products_of_one_thread_run_in_order():
    """The second product overwrites the A of the first, as Q K overwrites the P of the P V before it."""
    assert is_right(run(1, ISSUE, f"{ISSUE} product(base + 32, base + 56, b, shape);"))


def test_columns_start_as_nan():
    assert np.isnan(run(1, "get(mine + n)", "get(mine + 16 + n)")).all()


def test_a_negated_operand():
    assert is_right(-run(1, "0x490", "0x4490"))


def load(target, body):
    head = HEADER.replace("sm_80", target)
    return Program(f"{head}.visible .entry kernel() {{\n.reg .b32 r; .reg .b64 p;\n{body}\n}}")


@pytest.mark.parametrize(
    ("body", "accepted", "refused"),
    [
        ("tcgen05.wait::ld.sync.aligned;", "100a 100f 103a 110a", "90a 100 103 120a"),
        ("tcgen05.ld.red.sync.aligned.32x32b.x2.max.f32 {r, r}, r, [r];", "103a 103f 110a", "100a 100f 103 120a"),
        ("fma.rn.f32x2 p, p, p, p;", "100 103a 120", "80 90a"),
        ("max.f32 r, r, r, r;", "100 103a 120", "80 90a"),
    ],
)
def test_only_some_targets_have_an_instruction(body, accepted, refused):
    for target in accepted.split():
        load(f"sm_{target}", body)
    for target in refused.split():
        with pytest.raises(Hazard, match=f"launch: sm_{target} lacks this instruction"):
            load(f"sm_{target}", body)


def test_a_kernel_has_one_cta_group():
    body = "".join(f"tcgen05.relinquish_alloc_permit.cta_group::{size}.sync.aligned;" for size in (1, 2))
    with pytest.raises(Hazard, match="mixes cta_group::1 and cta_group::2"):
        load("sm_100a", body)
