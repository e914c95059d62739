"""A dependent launch must wait before it touches what the launch before it used."""

import numpy as np
import pytest

from flashgen.emulator import Hazard, Memory
from flashgen.gpus import GPUS
from tests.emulator.hopper import hopper

WAIT, TRIGGER = 'BARE("griddepcontrol.wait;");', 'BARE("griddepcontrol.launch_dependents;");'
# The first launch reads x[0:64] and writes x[64:128]. Nothing touches x[128:].
FIRST = f"{TRIGGER} x[64 + t] = x[t];"
BARRIER = "if (t == 0) init(tile, 1); __syncthreads();"
CASES = {
    "a read": f"if (!FLAW) {WAIT} x[128 + t] = x[64 + t];",
    "a read of what was only read": "x[128 + t] = x[FLAW + t];",
    "a write over what was read": f"if (!FLAW) {WAIT} x[t] = 0;",
    "a write over what was written": "x[128 - FLAW + t] = 0;",
    "an atomic": f"if (!FLAW) {WAIT} atomicAdd(x, 1);",
    "a non-coherent load, even after the wait": f"{WAIT} x[128 + t] = __ldg(x + FLAW + t);",
    "another warp's wait": f"if (t == 0) {WAIT} if (!FLAW) __syncthreads(); x[t] = 0;",
    "another lane's wait": f"if (t % 32 == 0) {WAIT} if (!FLAW) __syncwarp(); x[t] = 0;",
    "a wait that an mbarrier passes on": (
        f"{BARRIER} if (t == 0) {{ if (!FLAW) {WAIT} arrive(tile); {WAIT} }} if (t == 32) {{ wait(tile, 0); *x = 0; }}"
    ),
    "a cp.async": (
        f'if (!FLAW) {WAIT} PTX("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;",'
        '"r"(tile + 4 * t), "l"(x + 64));'
    ),
    "a bulk load": (
        f"{BARRIER} if (t == 0) {{ if (!FLAW) {WAIT} expect(tile, 16); load_bytes(tile + 16, x + 64, 16, tile);"
        "wait(tile, 0); }"
    ),
    "a bulk store": f"if (t == 0) {{ if (!FLAW) {WAIT} add_bytes((float*)x, tile, 16); stored(); }}",
}


def chain(*bodies, flaw=0, dependent=True):
    memory, stats = Memory(1 << 20), None
    address = memory.allocate(1024)
    memory.write(address, np.arange(256, dtype=np.int32))
    for body in bodies:
        stats = hopper("int* x, int FLAW", body).run(
            "kernel",
            grid=(2, 1, 1),
            block=(64, 1, 1),
            shared_bytes=256,
            arguments=[address.to_bytes(8, "little"), flaw.to_bytes(4, "little")],
            memory=memory,
            gpu=GPUS["h100"],
            overlaps=stats if dependent else None,
        )


@pytest.mark.parametrize("name", CASES)
def test_a_missing_wait_is_reported_only_in_a_dependent_launch(name):
    chain(FIRST, CASES[name])
    chain(FIRST, CASES[name], flaw=1, dependent=False)
    with pytest.raises(Hazard, match=r"dependency: .*griddepcontrol\.wait"):
        chain(FIRST, CASES[name], flaw=1)


@pytest.mark.parametrize("second", [f"if (FLAW) {TRIGGER} {WAIT} {TRIGGER}", f"if (!FLAW) {WAIT}"])
def test_a_third_launch_overlaps_the_first_unless_the_second_waits_before_it_triggers(second):
    chain(FIRST, second, "x[t] = 0;")
    with pytest.raises(Hazard, match="dependency"):
        chain(FIRST, second, "x[t] = 0;", flaw=1)
