"""Each of Hopper's hazards in a small kernel, beside a twin that is right. `FLAW` is 1 in one and 0 in the other."""

import numpy as np
import pytest

from flashgen.emulator import Hazard
from tests.emulator.harness import Tiled, launch
from tests.emulator.hopper import PRELUDE, hopper

# Two clusters of two blocks, each of two warpgroups. `in` is a box of 1,024 bytes, every fp16 of which is 1.
# The barriers `a` and `b` count one arrival. A twin that is right leaves 1 in `out` of each thread 0.
SETUP = """const u32 a = tile + 2048, b = a + 8, c = a + 16, rank = blockIdx.x % 2; const bool first = t == 0;
float d[4]; const u64 operand = describe(tile, 16, 1024, 1); out += blockIdx.x;
if (first) { init(a, 1); init(b, 1); *out = 1; } cluster_sync();"""
LOAD = "if (t == 128) { expect(a, 1024); load(tile, in, a); }"
READ = "if (first) *out = s[5] == 0x3c003c00;"
PRODUCT = "fence(); multiply(d, operand); finish(d); if (first) *out = d[0] == 16;"
FILL = "s[t] = 0x3c003c00;"
RELOAD = "if (t == 128) { wait(b, 0); expect(a, 1024); load(tile, in, a); wait(a, 1); }"
# A copy of `out`, which holds 1, and an arrival on `a` when it ends.
COPY = 'PTX("cp.async.ca.shared.global [%0], [%1], 4;", "r"(tile), "l"(out));'
TRACK = 'PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(a));'

# The kind of hazard, some words of its report, and the kernel.
CASES = {
    "a read with no wait": ("in-flight", "TMA load", f"{LOAD} if (!FLAW) wait(a, 0); {READ} wait(a, 0);"),
    "a barrier in place of the wait": (
        "in-flight",
        "TMA load",
        f"{LOAD} if (!FLAW && t == 128) wait(a, 0); __syncthreads(); {READ} wait(a, 0);",
    ),
    "the wrong parity before a load": (
        "in-flight",
        "TMA load",
        f"wait(a, 1); __syncthreads(); {LOAD} if (!FLAW) wait(a, 0); {PRODUCT} wait(a, 0);",
    ),
    "the wrong parity after a load": ("deadlock", "phase 1 (parity 1)", f"{LOAD} __syncthreads(); wait(a, FLAW);"),
    "one warp of a product does not wait": (
        "in-flight",
        "wgmma of warp 3",
        f"{LOAD} if (!FLAW || t / 32 != 3) wait(a, 0); {PRODUCT}",
    ),
    "a stage freed before the product ends": (
        "in-flight",
        "the wgmma of line",
        f"{LOAD} if (t < 128) {{ wait(a, 0); fence(); multiply(d, operand); meet(1, 128);"
        f"if (first && FLAW) arrive(b); finish(d); if (first && !FLAW) arrive(b); }} {RELOAD}",
    ),
    "one thread speaks for its own warpgroup's product alone": (
        "in-flight",
        "the wgmma of line",
        f"{LOAD} wait(a, 0); __syncthreads(); if (t < 128 || FLAW) {{ {PRODUCT} }} if (first) arrive(b);"
        "if (t == 1) { wait(b, 0); expect(a, 1024); load(tile, in, a); wait(a, 1); }",
    ),
    "a stage freed before a read": (
        "race",
        "thread 0 of rank 0 read",
        f"{LOAD} if (first) {{ wait(a, 0); if (FLAW) arrive(b); {READ} if (!FLAW) arrive(b); }} {RELOAD}",
    ),
    "too many bytes": (
        "deadlock",
        "lacks 0 of 1 arrival and 16 bytes",
        "if (first) { expect(a, 1024 + 16 * FLAW); load(tile, in, a); } wait(a, 0);",
    ),
    "too few bytes": (
        "mbarrier",
        "16 bytes more",
        "if (first) { expect(a, 1024 - 16 * FLAW); load(tile, in, a); } wait(a, 0);",
    ),
    "a box left out of the count": (
        "mbarrier",
        "too few bytes",
        "if (first) { expect(a, 2048 >> FLAW); load(tile, in, a); load(tile + 1024, in, a); } wait(a, 0);",
    ),
    "a phase that nobody waits for": (
        "mbarrier",
        "no wait for the phase before",
        "if (first) { arrive(a); if (!FLAW) wait(a, 0); arrive(a); }",
    ),
    "a waiter that can be lapped": (
        "mbarrier",
        "lag two phases",
        "if (first) arrive(a); wait(a, 0); if (!FLAW) __syncthreads(); if (first) arrive(a);",
    ),
    "a waiter that skips a phase": (
        "mbarrier",
        "two phases early",
        "if (first) { arrive(a); wait(a, 0); arrive(a); } __syncwarp(); if (!FLAW) __syncthreads();"
        "if (t == 128) wait(a, 1);",
    ),
    "too many arrivals": ("mbarrier", "2 arrivals", "if (t <= FLAW) arrive(a);"),
    "no initialisation": ("mbarrier", "no mbarrier", "if (first) { if (!FLAW) init(c, 1); arrive(c); }"),
    "use after inval": (
        "mbarrier",
        "no mbarrier",
        'if (first) { if (FLAW) PTX("mbarrier.inval.shared.b64 [%0];", "r"(a)); arrive(a); }',
    ),
    "no barrier after initialisation": (
        "mbarrier",
        "after its initialisation",
        "if (first) init(c, 1); if (!FLAW) __syncthreads(); wait(c, 1);",
    ),
    "a relaxed barrier after initialisation": (
        "mbarrier",
        "fence.mbarrier_init",
        'if (first) { init(c, 1); if (!FLAW) BARE("fence.mbarrier_init.release.cluster;"); }'
        'BARE("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"); wait(c, 1);',
    ),
    "a write over an mbarrier": ("mbarrier", "covers the mbarrier", "if (first) s[511 + FLAW] = 0;"),
    "a note written after its signal": (
        "race",
        "no barrier between",
        "if (t == 128) { if (FLAW) arrive(a); s[0] = 1; if (!FLAW) arrive(a); } wait(a, 0); if (first) *out = s[0];",
    ),
    "a relaxed signal": (
        "race",
        "no barrier between",
        'if (t == 128) { s[0] = 1; if (FLAW) PTX("mbarrier.arrive.relaxed.cta.shared.b64 _, [%0];", "r"(a));'
        "else arrive(a); } wait(a, 0); if (first) *out = s[0];",
    ),
    "lanes of one warp": ("race", "__syncwarp()", "s[t] = 1; if (!FLAW) __syncwarp(); if (first) *out = s[1];"),
    "a cp.async with no wait": (
        "in-flight",
        "cp.async of line",
        'if (first) { PTX("cp.async.ca.shared.global [%0], [%1], 4;", "r"(tile), "l"(out));'
        'if (!FLAW) BARE("cp.async.wait_all;"); *out = s[0]; BARE("cp.async.wait_all;"); }',
    ),
    "a product with no proxy fence": ("fence", "proxy", f"{FILL} if (!FLAW) proxy(); __syncthreads(); {PRODUCT}"),
    "a proxy fence that only one writer runs": (
        "fence",
        "proxy",
        f"{FILL} if (!FLAW || first) proxy(); __syncthreads(); {PRODUCT}",
    ),
    "a proxy fence with no barrier": ("race", "wgmma", f"{FILL} proxy(); if (!FLAW) __syncthreads(); {PRODUCT}"),
    "a store with no proxy fence": (
        "fence",
        "TMA store",
        f"{FILL} if (!FLAW) proxy(); __syncthreads(); if (first) {{ store(tile, in); stored(); }}",
    ),
    "a write under a store": (
        "in-flight",
        "TMA store",
        f"if (first) {{ store(tile + 1024, in); store(tile, in); if (FLAW) stored<1>(); else stored(); }}"
        f"__syncthreads(); {FILL} stored();",
    ),
    "another thread's wait for a store": (
        "in-flight",
        "TMA store",
        f"if (first) store(tile, in); if (t == FLAW) stored(); __syncthreads(); {FILL} stored();",
    ),
    "exit under a store": ("in-flight", "exits", "if (first) { store(tile, in); if (!FLAW) stored(); }"),
    "exit under a load": ("in-flight", "exits", f"{LOAD} if (!FLAW) wait(a, 0);"),
    "exit before a peer arrives": (
        "cluster",
        "can exit",
        "if (first) arrive_at(a, rank ^ 1); if (!FLAW) cluster_sync();",
    ),
    "exit before a multicast": (
        "cluster",
        "can exit",
        "if (rank && FLAW) return; if (first) expect(a, 1024); cluster_sync();"
        f"if (first && !rank) multicast(tile, in, a, 3); wait(a, 0); {READ}",
    ),
    "a multicast over what a peer reads": (
        "race",
        "of rank 1 read",
        "if (first) expect(a, 1024); if (t == 1) out[0] |= s[0] & 1; if (!FLAW) cluster_sync(); else __syncthreads();"
        f"if (first && !rank) multicast(tile, in, a, 3); wait(a, 0); {READ}",
    ),
    "a rank outside the cluster": ("cluster", "rank 2", "if (first) arrive_at(a, rank + FLAW); wait(a, 0);"),
    "a mask outside the cluster": (
        "cluster",
        "mask",
        "if (first) { expect(a, 1024); multicast(tile, in, a, 1 << rank + 2 * FLAW); } wait(a, 0);",
    ),
    "a box off its swizzle": (
        "misaligned",
        "multiple of 1024",
        "if (first) { expect(a, 1024); load(tile + 128 * FLAW, in, a); } wait(a, 0);",
    ),
    "a box off its chunk": (
        "misaligned",
        "into a row",
        "if (first) { expect(a, 1024); load(tile, in, a, 8 - FLAW); } wait(a, 0);",
    ),
    "a box past shared memory": (
        "out-of-bounds",
        "1024 bytes",
        "if (first) { expect(a, 1024); load(tile + 2048 * FLAW, in, a); } wait(a, 0);",
    ),
    "a store before the tensor": ("out-of-bounds", "below 0", "if (first) { store(tile, in, 0, -FLAW); stored(); }"),
    "a descriptor off its swizzle": (
        "misaligned",
        "descriptor",
        "fence(); multiply(d, operand + 8 * FLAW); finish(d);",
    ),
    "a descriptor past shared memory": (
        "out-of-bounds",
        "shared memory",
        "fence(); multiply(d, operand + 128 * FLAW); finish(d);",
    ),
    "descriptors that differ": (
        "divergence",
        "different descriptors",
        "fence(); multiply(d, operand + t / 32 % 2 * FLAW); finish(d);",
    ),
    "part of a warpgroup at a product": (
        "divergence",
        "warpgroup",
        "if (t < 128 + 32 * FLAW) { fence(); multiply(d, operand); finish(d); }",
    ),
    "part of a warpgroup at setmaxnreg": (
        "divergence",
        "warpgroup",
        'if (t < 128 - 32 * FLAW) BARE("setmaxnreg.dec.sync.aligned.u32 24;");',
    ),
    "more registers than the pool has": (
        "setmaxnreg",
        "112 more registers",
        'if (t < 128) BARE("setmaxnreg.dec.sync.aligned.u32 24;");'
        'else if (FLAW) BARE("setmaxnreg.inc.sync.aligned.u32 240;");'
        'else BARE("setmaxnreg.inc.sync.aligned.u32 232;");',
    ),
    "a decrease that rises": (
        "setmaxnreg",
        "cannot fall",
        'BARE("setmaxnreg.dec.sync.aligned.u32 64;"); __syncthreads();'
        'if (FLAW) BARE("setmaxnreg.dec.sync.aligned.u32 72;");',
    ),
    "barrier 16": ("barrier", "no barrier 16", "meet(15 + FLAW, 256);"),
    "a count of part of a warp": ("barrier", "whole warps", "meet(1, 256 - FLAW);"),
    "counts that differ": ("barrier", "different thread counts", "if (t < 64) meet(1, 64 + t * FLAW / 32 * 32);"),
    "two warpgroups on one barrier": ("barrier", "not ordered", "meet(FLAW ? 1 : 1 + t / 128, 128);"),
    "arriving twice": (
        "barrier",
        "barrier 1",
        "if (t < 128) { pass(1, 256); if (FLAW) pass(1, 256); } else meet(1, 256);",
    ),
    "a warpgroup that counts twice, beside one too many": (
        "barrier",
        "not ordered",
        "if (t < 128) { pass(1, 256); meet(1, 256); } else if (FLAW) meet(1, 256);",
    ),
    "a warpgroup that counts twice orders no other": (
        "race",
        "no barrier between",
        "if (t >= 128) s[t] = 1; if (!FLAW) __syncthreads();"
        "if (t < 128) { pass(1, 256); meet(1, 256); } if (first) *out = s[128];",
    ),
    "a first turn that nobody gives": (
        "deadlock",
        "which lacks 128 threads",
        "const int own = 1 + t / 128; if (own == 1 && !FLAW) pass(1, 256);"
        "for (int turn = 0; turn < 3; ++turn) { meet(own, 256); if (first || t == 128) s[0] = turn;"
        "if (own == 1 || turn < 2) pass(3 - own, 256); }",
    ),
    "a plain arrival after a cp.async": (
        "in-flight",
        "cp.async",
        'BARE("griddepcontrol.wait; griddepcontrol.launch_dependents;");'
        f"if (t == 128) {{ {COPY} if (FLAW) arrive(a); else {TRACK} }}"
        "if (first) { wait(a, 0); *out = s[0]; } __syncthreads();",
    ),
    "a cp.async after its arrival": (
        "in-flight",
        "cp.async",
        f"if (t == 128) {{ if (FLAW) {TRACK} {COPY} if (!FLAW) {TRACK} }}"
        "if (first) { wait(a, 0); *out = s[0]; } __syncthreads();",
    ),
    "an ordinary write before a cp.async's arrival": (
        "race",
        "no barrier between",
        f"if (t == 128) {{ s[8] = 1; {COPY} {TRACK} }} if (first) {{ wait(a, 0); *out = s[FLAW * 8]; }}",
    ),
    "a cp.async that the async proxy reads": (
        "fence",
        "no fence.proxy.async",
        f"if (t == 128) {{ {COPY} {TRACK} }}"
        "if (first) { wait(a, 0); if (!FLAW) proxy(); load(tile, in, b); expect(b, 1024); wait(b, 0); }",
    ),
    "an arrival without noinc, which does not count": (
        "deadlock",
        "lacks 1 of 1 arrival",
        f"if (t == 128) {{ {COPY} {TRACK.replace('.noinc', '')} if (!FLAW) arrive(a); }}"
        "if (first) { wait(a, 0); *out = s[0]; } __syncthreads();",
    ),
    "a tracked cp.async that nobody waits for": (
        "in-flight",
        "no wait on its mbarrier",
        f'if (t == 128) {{ {COPY} {TRACK} if (!FLAW) BARE("cp.async.wait_all;"); }}',
    ),
    "nobody arrives": (
        "deadlock",
        "barrier 1, which lacks 128 threads",
        "if (t < 128) meet(1, 256); else if (!FLAW) pass(1, 256);",
    ),
    "an arrival is no wait": (
        "race",
        "no barrier between",
        "if (t >= 128) { s[t] = 1; meet(1, 256); } else if (FLAW) pass(1, 256); else meet(1, 256);"
        "if (first) *out = s[128];",
    ),
    "arriving twice in a cluster": (
        "barrier",
        "twice",
        'if (FLAW) BARE("barrier.cluster.arrive;"); cluster_sync();',
    ),
    "a lone thread that never gets its signal": (
        "deadlock",
        "thread 0 of block 0",
        "if (t == 128 && !FLAW) arrive(a); if (first) wait(a, 0); cluster_sync();",
    ),
}


def run(body, flaw):
    parameters = "const __grid_constant__ Map in, int* out, int FLAW"
    program = hopper(parameters, f"{SETUP}\n{body}", "__launch_bounds__(256, 2) __cluster_dims__(2)")
    source, out = Tiled(np.ones((8, 64), np.float16), (8, 64), 128), np.zeros(4, np.int32)
    launch(program, source, out, flaw, blocks=4, threads=256, shared_bytes=2072, gpu="h100")
    return out


@pytest.mark.parametrize("name", CASES)
def test_the_flaw_is_reported_and_its_twin_passes(name):
    kind, words, body = CASES[name]
    np.testing.assert_array_equal(run(body, 0), 1)
    with pytest.raises(Hazard) as caught:
        run(body, 1)
    assert caught.value.kind == kind, caught.value
    assert words in caught.value.detail
    assert caught.value.line


def test_a_report_traces_both_accesses_through_their_wrappers():
    lines = [number for number, text in enumerate(PRELUDE.split("\n"), 1) if "void load(" in text]
    with pytest.raises(Hazard, match=rf"TMA load of line \d+ > {lines[0] + 1},.* at line \d+ `if \(t == 128"):
        run(CASES["a read with no wait"][2], 1)
