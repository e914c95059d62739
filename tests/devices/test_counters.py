"""Counters that a kernel leaves zero, and dependent launches."""

import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from flashgen.cache import Cache
from flashgen.checking import correctness
from flashgen.checking.compact import BenchmarkInputs
from flashgen.checking.layout import Guarded
from flashgen.checking.workload import DeviceArrays
from flashgen.devices import counters, open_device
from flashgen.errors import KernelError
from flashgen.launch import Launch, Scalar, Schedule
from flashgen.problem import Problem
from tests.standin import on_standin
from tests.standin.arrays import capturing, new_stream
from tests.standin.machine import HANDLES, contexts

# Each block takes a ticket. The one with the last ticket reports where the counter is, and leaves `left` in it.
_SOURCE = """
struct Params { unsigned* tickets; unsigned* unused; unsigned long long* out; int left; };
extern "C" __global__ void count(const Params p) {
    if (atomicAdd(p.tickets, 1) != gridDim.x - 1) return;
    p.out[0] = (unsigned long long)p.tickets;
    p.out[1] = (unsigned long long)p.unused;
    *p.tickets = p.left;
}
"""


def counting(left=0, nbytes=4):
    buffers, sizes = ("tickets", "unused", "out"), {"tickets": nbytes, "unused": 0}
    return Launch("count", 3, 1, 0, buffers, (Scalar("left", "i", left),), counters=sizes)


def binary_for(device):
    return Cache().build(_SOURCE, device.gpu.target, "count")


def queue(device, stream, launch=None):
    """Returns a function that gives the address of the counter that the launch used."""
    out = contexts()[0].allocate(16) if device.has_clock else device.allocate(16)
    device.bind(binary_for(device), launch or counting())(stream, 0, 0, out)

    def used():
        if device.has_clock:
            contexts()[0].finish()
        values = np.empty(2, np.uint64)
        device.download(out, values)
        assert values[1] == 0  # it is poisoned unless some block drew the last ticket
        return int(values[0])

    return used


def test_the_emulated_device_supplies_counters_and_rejects_a_kernel_that_leaves_them_set():
    device = open_device("emu:a100")
    with pytest.raises(KernelError, match="did not reset its tickets to zero"):
        queue(device, 0, counting(left=1))
    assert queue(device, 0)()


@on_standin(fail={"cuMemsetD32Async": "UNKNOWN", "cuMemAllocAsync": "UNKNOWN"})
def test_launches_share_counters_only_if_they_cannot_overlap():
    device, stream, other = open_device("cuda:0"), new_stream(), new_stream()
    owners = []
    for _ in range(2):  # the first capture also allocates the pool
        with capturing(stream) as replay:
            owners.append([queue(device, stream.handle), queue(device, stream.handle)])
        replay(), replay()
    owners += [queue(device, 0), queue(device, 1)], [queue(device, other.handle)]
    owners.append([queue(device, stream.handle), queue(device, stream.handle)])
    HANDLES[stream.handle] = new_stream()  # the driver may reuse a handle while the old stream's work is pending
    owners.append([queue(device, stream.handle)])
    for _ in range(2):
        thread = threading.Thread(target=lambda: owners.append([queue(device, 2), queue(device, 2)]))
        thread.start()
        thread.join()

    addresses = [{used() for used in launches} for launches in owners]
    assert [*map(len, addresses)] == [1] * 8
    assert len(set.union(*addresses)) == 8


@on_standin()
def test_counters_that_do_not_fit_the_pool_are_allocated_and_cleared():
    counters.POOL_BYTES = 1024
    device, stream = open_device("cuda:0"), new_stream()
    small, grown = queue(device, 0), queue(device, 0, counting(nbytes=300))
    assert grown() == small() + 256 == queue(device, 0)()

    allocations = len(contexts()[0].allocations)
    with capturing(stream) as replay:
        captured = queue(device, stream.handle, counting(nbytes=300))
    replay(), replay()
    eager = queue(device, stream.handle, counting(nbytes=300))
    assert not any(0 <= used() - small() < 1024 for used in (captured, eager))
    assert len(contexts()[0].allocations) == allocations + 3  # two outputs, and the graph's own memory


@on_standin()
def test_the_check_and_the_timer_reject_such_a_kernel_and_it_spoils_no_other():
    device = open_device("cuda:0")
    binary, problem = binary_for(device), Problem(heads=1, seqlen_q=1, head_dim=16)

    def candidate(left):
        return SimpleNamespace(spec=problem.spec, schedule=lambda *_: Schedule((counting(left),), {}))

    def check(left):
        layout = SimpleNamespace(call=None, buffers={"out": Guarded.blank(2, np.uint64)}, outputs=["out"])
        correctness._run(device, candidate(left), binary, SimpleNamespace(problem=problem), layout)

    with DeviceArrays(device, BenchmarkInputs(problem, (16, 16))) as workload:
        for run in check, lambda left: workload.run_fresh(workload.bind(candidate(left), binary)):
            with pytest.raises(KernelError, match="did not reset its tickets to zero"):
                run(left=5)
            run(left=0)
    assert queue(device, 0)()


def launch_a_dependent_that_does_not_wait(device):
    out = device.allocate(16)
    launches = counting(), dataclasses.replace(counting(), dependent=True)
    for launcher in [device.bind(binary_for(device), launch) for launch in launches]:
        launcher(0, 0, 0, out)
    device.synchronize()


@on_standin(gpu="h100")
def test_a_dependent_launch_overlaps_the_one_before_it_on_hopper():
    for name in "emu:h100", "cuda:0":
        with pytest.raises(KernelError, match=r"dependency|ILLEGAL_ADDRESS"):
            launch_a_dependent_that_does_not_wait(open_device(name))
    assert contexts()[0].dependents == ["count"]


@on_standin(gpu="a100")
def test_it_is_an_ordinary_launch_before_hopper():
    for name in "emu:a100", "cuda:0":
        launch_a_dependent_that_does_not_wait(open_device(name))
    assert (contexts()[0].launched, contexts()[0].dependents) == (["count"] * 2, [])
