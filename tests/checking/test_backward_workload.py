"""Backward problems at their full size: sampled rows, repeats, timing and the search."""

import dataclasses
import itertools

import numpy as np
import pytest

import flashgen
from flashgen.checking import workload as workloads
from flashgen.checking.backward import samples
from flashgen.checking.compact import BenchmarkInputs
from flashgen.checking.forward_cases import problem_of
from flashgen.checking.inputs import Inputs
from flashgen.checking.reference import rounded
from flashgen.checking.workload import DeviceArrays, check_at_size, oversubscribed_problem
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.errors import DeviceError, KernelError
from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.tuning import timer
from tests.checking import autograd
from tests.checking.backward_kernels import CLASSES, PINS, device_of, kernel
from tests.kernels.targets import build
from tests.standin import on_standin
from tests.tuning import jobs

SIZES = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 19, "seqlen_k": 35}


def sized(variant):
    window = {"window": (20, 3), "softcap": 2.0} if variant.spec.window else {}
    return problem_of(variant.spec, **SIZES, **window)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param(*pair, marks=() if pair[0] == "simt" else pytest.mark.slow)
        for pair in itertools.product(PINS, CLASSES)
    ],
)
def test_a_correct_kernel_passes_the_sampled_check(family, name, monkeypatch):
    monkeypatch.setattr(samples, "CHUNK_TOKENS", 8)
    variant = kernel(family, name)
    device = device_of(variant)
    assert 0.1 < check_at_size(device, variant, build(variant), sized(variant), 0) <= 1
    assert device.memory.used == 0


@pytest.mark.parametrize("name", ["scores", "bias"])
def test_any_librarys_gradients_are_judged_against_the_truth(name):
    variant = kernel("simt", name)
    device, compact = device_of(variant), BenchmarkInputs(sized(variant))
    with DeviceArrays(device, compact) as workload:
        q, k, v, dout = (
            list(workload.read(name, 0, np.prod(shape := compact.arrays[name].shape)).reshape(shape))
            for name in ("q", "k", "v", "dout")
        )
        inputs = Inputs(compact.problem, compact.scale, q, k, v, compact.small)
        exact = autograd.gradients(inputs, dout, [0] * len(dout))
        for output, (factor, passes) in itertools.product(compact.outputs, [(1, True), (1.5, False), (0, False)]):
            values = rounded(factor * np.array(exact[output]), "fp32" if output == "dsinks" else "bf16")
            device.upload(workload.address(output), values.view(np.uint8))
            assert (workload.gradient_error({output: workload.address(output)}) <= 1) == passes, (output, factor)


def test_every_copy_holds_the_forward_results_and_no_old_gradient():
    variant = kernel("simt", "causal")
    with DeviceArrays(device_of(variant), BenchmarkInputs(sized(variant)), copies=3) as workload:
        workload.calls.reverse()
        workload.run_fresh(workload.bind(variant, build(variant)))
        assert 0 < workload.check_samples(variant) <= 1
        workload.run_fresh(lambda *arguments: None)
        with pytest.raises(KernelError, match="wrong result"):
            workload.check_samples(variant)


def test_a_wrong_forward_pass_is_not_taken_for_the_truth(monkeypatch):
    def miscompiled(source, target):
        return compile_source(source.replace("logf(row_sum[i])", "log2f(row_sum[i])"), target)

    monkeypatch.setattr(workloads, "_compiled", miscompiled)
    variant = kernel("simt", "causal")
    with pytest.raises(DeviceError, match="forward kernel"):
        DeviceArrays(device_of(variant), BenchmarkInputs(problem_of(variant.spec, seqlen_q=3)))


@pytest.mark.parametrize(
    ("gradient", "deterministic", "passes"), [("dq", False, True), ("dq", True, False), ("dv", False, False)]
)
def test_only_dq_may_change_its_bits_and_only_if_it_is_not_deterministic(gradient, deterministic, passes, monkeypatch):
    variant, launches, bind = kernel("simt", "causal"), itertools.count(), DeviceArrays.bind
    device = device_of(variant)

    def bind_racy(workload, bound, binary, ordered=False):
        def launcher(*arguments):
            bind(workload, bound, binary, ordered)(*arguments)
            if bound is variant and ordered == deterministic:  # in a row that is not sampled
                device.fill(workload.address(gradient) + 2 * variant.width, np.float16(next(launches)), 1)

        return launcher

    monkeypatch.setattr(DeviceArrays, "bind", bind_racy)
    arguments = device, variant, build(variant), problem_of(variant.spec, seqlen_q=16), 1
    if passes:
        assert check_at_size(*arguments) <= 1
    else:
        with pytest.raises(KernelError, match="different bits"):
            check_at_size(*arguments)


def test_the_crowd_overfills_the_gpu_with_blocks_that_share_their_queries():
    variant = kernel("mma", "causal")
    problem = oversubscribed_problem(variant)
    main = variant.schedule(problem, BenchmarkInputs(problem).call).launches[1]
    assert main.blocks > variant.gpu.sms * variant.blocks_per_sm and problem.seqlen_k > 2 * variant.block_n
    small = dataclasses.replace(variant := kernel("simt", "causal"), gpu=dataclasses.replace(variant.gpu, sms=1))
    assert (
        check_at_size(
            device_of(small), small, build(variant), dataclasses.replace(oversubscribed_problem(small), batch=1), 0
        )
        <= 1
    )


TUNED = Problem(heads=1, seqlen_q=16, head_dim=16, dtype="fp32", backward=True)


def test_the_search_gates_a_backward_winner_on_the_emulator(tmp_path):
    found = flashgen.tune(TUNED, device="emu:t4", trials=1, cache=tmp_path).to_json()
    assert (found["origin"], found["check"]["level"], found["problem"]["backward"]) == ("estimated", "full", True)
    assert 0 < found["check"]["error_ratio"] <= 1


@on_standin(gpu="t4", l2_bytes=4096)
def test_a_backward_trial_is_checked_and_timed_on_a_gpu():
    timer.WARM_UP_SECONDS, device = 0, open_device("cuda:0")
    variant = variants(TUNED, device.gpu, {"block_m": 16, "block_n": 16, "warps": 2})[0]
    assert timer.time_trial(device, variant, build(variant), TUNED, 0) > 0


@pytest.mark.slow
@on_standin(gpu="t4", l2_bytes=4096)
def test_the_search_measures_a_backward_winner_on_a_gpu(tmp_path):
    jobs.install()
    found = flashgen.tune(TUNED, device="cuda:0", trials=2, cache=tmp_path).to_json()
    assert (found["origin"], found["check"]["on"], found["check"]["level"]) == ("measured", "hardware", "full")
