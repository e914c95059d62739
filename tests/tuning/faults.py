"""Faults to plant in real kernels, and a way to find the processes that they ran in."""

import contextlib
import dataclasses
import re
import time
from pathlib import Path

from flashgen.compiler import compile_source

FAULTS = {
    "wrong": "if (blockIdx.x == 0) return;",
    "crash": "*(volatile int*)16 = 0;",
    # With a volatile load, the emulator would see the spin and report a deadlock.
    "hang": 'for (int x = 0; x != 12345;) asm volatile("ld.global.cv.s32 %0, [%1];" : "=r"(x) : "l"(p.q));',
}


def compile_with_fault(fault, source, target):
    """A binary that passes for the source's own, as it would if the template or the compiler had the bug."""
    broken, count = re.subn(r"attention_forward\([^{]*\{", lambda entry: entry[0] + FAULTS[fault], source)
    assert count == 1
    return dataclasses.replace(compile_source(broken, target), source=source)


def live_processes():
    """The parent of each process that has not ended."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z":
                parents[int(path.parent.name)] = int(parent)
    return parents


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return result
