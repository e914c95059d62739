"""Blocks that wait for each other through global memory, and the seed that varies their order."""

import numpy as np
import pytest

from flashgen.emulator import Hazard, program
from tests.emulator.harness import launch
from tests.emulator.hopper import hopper

BLOCKS, STEPS, THREADS = 5, 3, 64
ADDENDS = np.random.default_rng(0).normal(size=(BLOCKS, STEPS, THREADS)).astype(np.float32)
IN_ORDER = ADDENDS.cumsum(axis=0)[-1]

# Blocks add in the order of their tickets. Each part can be replaced.
RELAY = """__shared__ int ticket;
if (t == 0) ticket = atomicAdd(turns + {steps}, 1);
__syncthreads();
const int mine = {mine};
for (int step = 0, seen; step < {steps}; ++step) {{
  int* turn = turns + step;
  auto poll = [&] {{ asm volatile("{read} %0, [%1];" : "=r"(seen) : "l"(turn) : "memory"); return seen; }};
  float* to = sums + {threads} * step;
  const float addend = x[{threads} * ({steps} * mine + step) + t];
  if ({pollers}) do {{ {pause} seen = poll(); }} while (seen < mine);
  {before} __syncthreads();
  {add}
  {after}
  if (t == 0) PTX("{write} [%0], %1;", "l"(turn), "r"(mine + {stride}));
}}"""
PARTS = {
    "mine": "ticket",
    "pollers": "t == 0",
    "pause": "__nanosleep(20);",
    "read": "ld.acquire.gpu.global.s32",
    "before": "",
    "add": "atomicAdd(to + t, addend);",
    "after": "__syncthreads();",
    "write": "red.release.gpu.global.max.s32",
    "stride": 1,
}
BULK = """s[t] = __float_as_int(addend); proxy(); __syncthreads();
if (t == 0) {{ add_bytes(to, tile, 256); BARE("cp.async.bulk.wait_group{} 0;"); }}"""
FENCED = {
    "read": "ld.volatile.global.s32",
    "before": 'BARE("fence.acq_rel.gpu;");',
    "after": "__threadfence(); __syncthreads();",
    "write": "st.volatile.global.s32",
}
RIGHT = {
    "one lane polls": {},
    "all lanes poll": {"pollers": "true", "write": "st.release.gpu.global.s32"},
    "against the order of starting, with no sleep": {"mine": f"{BLOCKS - 1} - ticket", "pause": ""},
    "by fences": FENCED,
    "bulk adds": {"add": BULK.format("")},
}
UNORDERED = {
    "no wait": {"pollers": "false"},
    "no barrier before the release": {"after": ""},
    "a release after only the read of a bulk add": {"add": BULK.format(".read")},
}


def relay(parts, seed=None):
    body = RELAY.format(steps=STEPS, threads=THREADS, **PARTS | parts)
    sums, turns = np.zeros((STEPS, THREADS), np.float32), np.zeros(STEPS + 1, np.int32)
    shape = {"blocks": BLOCKS, "threads": THREADS, "shared_bytes": 2048, "gpu": "h100"}
    launch(hopper("float* sums, int* turns, const float* x", body), sums, turns, ADDENDS, seed=seed, **shape)
    return sums


@pytest.mark.parametrize("name", RIGHT)
def test_ordered_adds_repeat_under_every_seed(name):
    for seed in (None, 0, 1, 2):
        np.testing.assert_array_equal(relay(RIGHT[name], seed), IN_ORDER)


@pytest.mark.parametrize("name", UNORDERED)
def test_a_seed_shows_unordered_adds_and_repeats_itself(name):
    results = [relay(UNORDERED[name], seed) for seed in (0, 1, 2, 3)]
    assert len({sums.tobytes() for sums in results}) > 1
    np.testing.assert_allclose(results, [IN_ORDER] * 4, atol=BLOCKS * 2.0**-24 * np.abs(ADDENDS).sum(axis=0).max())
    np.testing.assert_array_equal(relay(UNORDERED[name], 0), results[0])


def test_tickets_work_in_any_order_of_starting_and_block_numbers_do_not(monkeypatch):
    monkeypatch.setattr(program, "_BATCH_LANES", 2 * THREADS)
    np.testing.assert_array_equal(relay({}, seed=0), IN_ORDER)
    np.testing.assert_array_equal(relay({"mine": "blockIdx.x"}), IN_ORDER)
    with pytest.raises(Hazard, match="deadlock"):
        relay({"mine": "blockIdx.x"}, seed=0)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(
    "parts", [{}, {"pollers": "true", "pause": ""}, {"read": "ld.global.cg.s32"}, {"add": BULK.format("")}], ids=str
)
def test_a_spin_that_nothing_ends_is_a_deadlock_at_its_line(parts, seed):
    with pytest.raises(Hazard, match=r"deadlock: thread \d+ of block \d spins .* at line \d+ `if .* while \(seen <"):
        relay(parts | {"stride": 0}, seed)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"write": "red.relaxed.gpu.global.max.s32"}, "no release"),
        ({"write": "st.release.cta.global.s32", "add": BULK.format("")}, "no release"),
        ({"read": "ld.relaxed.gpu.global.s32"}, "no acquire"),
        (FENCED | {"before": ""}, "no acquire"),
        (FENCED | {"after": "__syncthreads();"}, "no release"),
    ],
)
def test_a_flag_that_orders_nothing_is_a_race(parts, words):
    with pytest.raises(Hazard, match=rf"race: a float add follows those of block 0 .* {words}"):
        relay(parts)
