"""Cache hints and prefetches change no value, and their other operands keep their meaning."""

import numpy as np
import pytest

from flashgen.emulator import Hazard
from tests.emulator.harness import Tiled, launch
from tests.emulator.hopper import hopper

POLICY = 'u64 policy; asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));'


def test_hinted_accesses_move_the_same_values():
    body = r"""
    PTX("prefetch.global.L2 [%0];", "l"(x));
    PTX("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;", "r"(tile), "l"(x), "l"(policy));
    PTX("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, 8, %2;", "r"(tile + 16), "l"(x + 4), "l"(policy));
    BARE("cp.async.wait_all;");
    for (int i = 0; i < 8; ++i) PTX("st.global.L2::cache_hint.b32 [%0], %1, %2;", "l"(y + i), "r"(s[i]), "l"(policy));
    int v;
    asm("ld.global.nc.L2::cache_hint.b32 %0, [%1], %2;" : "=r"(v) : "l"(x + 7), "l"(policy));
    PTX("red.global.add.L2::cache_hint.s32 [%0], %1, %2;", "l"(y), "r"(v), "l"(policy));
    """
    x, y = np.arange(1, 9, dtype=np.int32), np.zeros(8, np.int32)
    launch(hopper("const int* x, int* y", POLICY + body), x, y, threads=1, shared_bytes=32, gpu="h100")
    assert y.tolist() == [9, 2, 3, 4, 5, 6, 0, 0]


def test_a_bulk_prefetch_is_checked_like_a_load_and_reads_nothing():
    body = r"""
    PTX("cp.async.bulk.prefetch.tensor.2d.L2.global.tile.L2::cache_hint [%0, {%1, 4}], %2;",
        "l"(&map), "r"(column), "l"(policy));
    PTX("cp.async.bulk.prefetch.L2.global [%0], %1;", "l"(x), "r"(bytes));
    """
    program = hopper("const __grid_constant__ Map map, const int* x, int column, int bytes", POLICY + body)

    def run(column, nbytes):
        arrays = Tiled(np.ones((8, 64), np.float16), (8, 64)), np.ones(8, np.int32)
        return launch(program, *arrays, column, nbytes, threads=1, shared_bytes=64, gpu="h100")

    assert run(8, 32).global_bytes_read == 0
    with pytest.raises(Hazard, match="misaligned"):
        run(1, 32)
    with pytest.raises(Hazard, match="out-of-bounds"):
        run(8, 48)
