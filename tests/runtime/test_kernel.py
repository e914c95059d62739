"""Loaded kernels, and the plans that calls leave behind."""

import dataclasses

import numpy as np
import pytest

from flashgen import load
from flashgen.cache import Cache
from flashgen.errors import ArgumentError
from flashgen.runtime import dispatch, selection
from flashgen.runtime.bind import DENSE
from tests.runtime.cases import EMULATED, PROBLEM, SHAPE, assert_same, emulated, inputs

pytestmark = pytest.mark.usefixtures("unverified")


@pytest.fixture
def choices(monkeypatch):
    """The problems that `attention` has chosen a kernel for, starting with no plans."""
    problems, choose = [], selection.choose

    def spy(problem, *arguments, **options):
        problems.append(problem)
        return choose(problem, *arguments, **options)

    monkeypatch.setattr(selection, "choose", spy)
    monkeypatch.setitem(dispatch.DISPATCHERS, "attention", dispatch.BestKernel(DENSE))
    return problems


def test_a_kernel_shows_what_it_runs():
    kernel = load(PROBLEM, device=EMULATED)
    assert "__global__" in kernel.source
    assert ".target sm_80" in kernel.ptx
    assert kernel.cubin.startswith(b"\x7fELF")
    assert (kernel.problem, kernel.origin, kernel.device) == (PROBLEM, "default", EMULATED)
    kernel.config.clear()
    assert kernel.config["family"] == "mma"
    assert_same(kernel(*inputs()), emulated(*inputs()))


def test_a_kernel_takes_other_sizes_and_both_alignments():
    kernel = load(dataclasses.replace(PROBLEM, causal="top_left", kv_heads=1, batch=0), device=EMULATED)
    q = np.zeros((3, 2, 4, 16), np.float16)
    v = np.broadcast_to(np.arange(5, dtype=np.float16)[:, None, None], (3, 5, 2, 16))
    assert kernel(q, v, v)[2, :, 3, 0].tolist() == [0, 0.5]
    assert kernel(q, v, v, causal=True)[2, :, 3, 0].tolist() == [1.5, 2]


def test_a_tf32_kernel_takes_fp32_arrays():
    kernel, arrays = load(dataclasses.replace(PROBLEM, dtype="tf32"), device=EMULATED), inputs(dtype=np.float32)
    assert_same(kernel(*arrays), emulated(*arrays, precision="tf32"))
    assert not np.array_equal(kernel(*arrays), emulated(*arrays))


def test_a_kernel_refuses_another_class():
    kernel, (q, k, v) = load(PROBLEM, device=EMULATED), inputs()
    calls = {
        "fp16-d16-causal-g1": lambda: kernel(q, k, v, causal=True),
        "fp16-d8-full-g1": lambda: kernel(q[..., :8], k[..., :8], v[..., :8]),
        "fp16-d16-full-g2": lambda: kernel(q, k[:, :, :1], v[:, :, :1]),
        "fp32-d16-full-g1": lambda: kernel(*inputs(dtype=np.float32)),
    }
    for kind, call in calls.items():
        with pytest.raises(ArgumentError, match=f"serves fp16-d16-full-g1 and the call is {kind}"):
            call()


def test_host_arrays_take_no_workspace():
    with pytest.raises(ArgumentError, match="these are on the host"):
        emulated(*inputs(), workspace=np.empty(4096, np.uint8))


def test_a_plan_lasts_until_a_new_winner_is_stored(choices):
    emulated(*inputs())
    emulated(*inputs(seed=1))
    assert len(choices) == 1
    Cache.generation += 1
    emulated(*inputs())
    assert len(choices) == 2


def test_only_the_oldest_plan_is_evicted(monkeypatch, choices):
    monkeypatch.setattr(dispatch, "MAX_PLANS", 2)
    for scale, planned in [(1, 1), (2, 2), (3, 3), (2, 3), (3, 3), (1, 4)]:
        emulated(*inputs(), scale=scale)
        assert len(choices) == planned


def test_a_warm_call_still_checks_addresses():
    q, k, v = inputs()
    emulated(q, k, v, out=np.empty(SHAPE, np.float16))
    buffers = np.zeros((2, 1024), np.float16)
    q = buffers[0, : q.size].reshape(SHAPE)
    emulated(q, k, v, out=buffers[1, : q.size].reshape(SHAPE))
    with pytest.raises(ArgumentError, match="out overlaps q"):
        emulated(q, k, v, out=q)
