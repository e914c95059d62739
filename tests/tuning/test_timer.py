"""The final comparison, on made-up stopwatches, and the buffers that candidates are timed on."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from flashgen.checking.compact import BenchmarkInputs
from flashgen.checking.workload import DeviceArrays, check_at_size
from flashgen.compiler import compile_source
from flashgen.devices import Timing
from flashgen.devices.emulated import EmulatedDevice
from flashgen.errors import DeviceMemoryError, KernelError
from flashgen.kernels import stored_variant
from flashgen.problem import Problem
from flashgen.tuning import timer
from tests.cache.records import GPU, config

PROBLEM = Problem(batch=2, heads=2, kv_heads=1, seqlen_q=20, seqlen_k=35, head_dim=12, causal=True)
VARIANT = stored_variant(PROBLEM, GPU, config())
WIDTHS = VARIANT.width, VARIANT.value_width


class ScriptedDevice(EmulatedDevice):
    """Kernels really run, and each span takes `ms`."""

    def __init__(self, ms=1.0, **figures):
        super().__init__("scripted", dataclasses.replace(GPU, **{"l2_bytes": 2**14, **figures}))
        self.ms, self.spans, self.calls = ms, 0, []

    def stopwatch(self, launcher, calls):
        self.calls = calls
        return self._span

    def _span(self):
        self.spans += 1
        return Timing(self.ms)


@pytest.fixture
def binary(monkeypatch):
    monkeypatch.setattr(timer, "WARM_UP_SECONDS", 0)
    return compile_source(VARIANT.source, GPU.target)


def test_a_drifting_clock_does_not_decide_the_comparison():
    ticks = itertools.count()
    comparison = timer.interleave([lambda ms=ms: Timing(ms * (1 + 0.002 * next(ticks))) for ms in (1.0, 1.03, 0.97)])
    assert comparison.times_ms[2] * (1 + comparison.noise) < comparison.times_ms[0] < comparison.times_ms[1]
    assert comparison.rounds == timer.MIN_ROUNDS


def test_the_noise_covers_the_gap_between_equals():
    ties = 0
    for seed in range(20):
        chance = random.Random(seed)
        comparison = timer.interleave([lambda chance=chance: Timing(chance.gauss(1, 0.03))] * 2)
        assert timer.MIN_ROUNDS <= comparison.rounds <= timer.MAX_ROUNDS and comparison.noise < 0.05
        ties += comparison.times_ms[1] * (1 + comparison.noise) >= comparison.times_ms[0]
    assert ties >= 18


def test_throttled_rounds_are_repeated_unless_all_are():
    timings = itertools.chain([Timing(9.0, 500, True)] * 60, itertools.repeat(Timing(1.0, 1400)))
    assert timer.interleave([lambda: next(timings)]) == timer.Comparison([1.0], 0, timer.MIN_ROUNDS, 1400)
    assert timer.interleave([lambda: Timing(9.0, 500, True)]) == timer.Comparison([9.0], 0, timer.MAX_ROUNDS, 500)


def test_a_trial_rotates_past_l2_and_drops_a_hopeless_candidate_early(binary):
    device = ScriptedDevice(ms=2.0)
    assert timer.time_trial(device, VARIANT, binary, PROBLEM, 1.0) == 2.0
    assert device.spans == 3
    assert len({call[0] for call in device.calls}) * BenchmarkInputs(PROBLEM, WIDTHS).nbytes > 2 * 2**14
    timer.time_trial(device, VARIANT, binary, PROBLEM, 1.9)
    assert device.spans >= 13


def test_a_time_beyond_the_gpus_peak_is_rejected(binary):
    with pytest.raises(KernelError, match="beyond the GPU's peak"):
        timer.time_finalists(ScriptedDevice(ms=1e-12), [(VARIANT, binary)], PROBLEM)


def test_every_copy_of_the_workload_holds_the_inputs_and_no_old_result(binary):
    problem = dataclasses.replace(PROBLEM, batch=1, seqlen_q=2, seqlen_k=4200)  # longer than the pool of rows
    with DeviceArrays(ScriptedDevice(), BenchmarkInputs(problem, WIDTHS), copies=3) as workload:
        workload.calls.reverse()
        workload.run_fresh(workload.bind(VARIANT, binary))
        assert 0 < workload.check_samples(VARIANT) <= 1
        workload.run_fresh(lambda *arguments: None)
        with pytest.raises(KernelError, match="wrong result"):
            workload.check_samples(VARIANT)


def test_bits_that_change_between_repeats_are_rejected(binary, monkeypatch):
    device, launches = ScriptedDevice(), itertools.count()
    assert check_at_size(device, VARIANT, binary, PROBLEM, 1) <= 1
    bind = device.bind

    def bind_racy(*given):
        def launcher(stream, *addresses):
            bind(*given)(stream, *addresses)
            if next(launches) == 2:
                device.fill(addresses[3] + 64, np.float16(1), 1)

        return launcher

    monkeypatch.setattr(device, "bind", bind_racy)
    with pytest.raises(KernelError, match="different bits"):
        check_at_size(device, VARIANT, binary, PROBLEM, 2)
    assert device.memory.used == 0


def test_a_workload_that_does_not_fit_frees_what_it_took():
    device = ScriptedDevice(memory_bytes=6000)
    with pytest.raises(DeviceMemoryError):
        DeviceArrays(device, BenchmarkInputs(PROBLEM, WIDTHS))
    assert device.memory.used == 0
