"""Atomics on shared memory do not race with each other, and do race with any other access."""

import numpy as np
import pytest

from flashgen.emulator import Hazard
from tests.emulator.harness import launch
from tests.emulator.hopper import hopper

COUNT = """
if (t < 4) s[t] = 0;
if (FLAW != 1) SYNC;
if (FLAW == 2 && t == 63) out[0] = s[0];
out[t] = atomicAdd(memory + t % 2, 1);
atomicAdd((u64*)memory + 1, 1ull << 31);
if (FLAW != 3) SYNC;
if (t < 4) out[64 + t] = s[t];
"""


def count(barrier, flaw, seed=None):
    out = np.zeros(68, np.int32)
    program = hopper("int* out, int FLAW", COUNT.replace("SYNC", barrier))
    launch(program, out, flaw, threads=64, shared_bytes=16, gpu="h100", seed=seed)
    return out


@pytest.mark.parametrize("barrier", ["__syncthreads()", "meet(1, 64)"])
def test_each_thread_gets_its_own_ticket_and_a_missing_barrier_is_a_race(barrier):
    plain, shuffled = count(barrier, 0), count(barrier, 0, seed=1)
    for out in plain, shuffled:
        assert sorted(out[0:64:2]) == sorted(out[1:64:2]) == list(range(32))
        assert out[64:].tolist() == [32, 32, 0, 32]
    assert (plain != shuffled).any()
    for flaw in 1, 2, 3:
        with pytest.raises(Hazard, match="race"):
            count(barrier, flaw)
