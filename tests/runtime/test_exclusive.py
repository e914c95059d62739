"""Exclusive-process mode, in which the checking process can only run while the caller has no context."""

import os
import warnings

import numpy as np
import pytest

import flashgen
from flashgen import cli
from flashgen.cache import Cache
from flashgen.checking import stored_verdict
from flashgen.devices import open_device
from flashgen.doctor import probes
from flashgen.runtime import selection
from tests.standin import on_standin
from tests.standin.machine import contexts

ONES = np.ones((1, 2, 1, 16), np.float32)
SIZES = {"heads": 1, "seqlen_q": 2, "head_dim": 16, "dtype": "fp32"}


def passed_its_check(problem):
    device, cache = open_device("cuda:0"), Cache()
    return stored_verdict(cache, device, selection.choose(problem, device, cache).binary).passed


@on_standin(exclusive=True, verify=True)
def test_the_first_call_is_checked_and_a_later_kernel_is_told_what_to_do(tmp_path):
    os.environ["FLASHGEN_CACHE"] = str(tmp_path)
    warnings.simplefilter("error", flashgen.FlashgenWarning)
    np.testing.assert_allclose(flashgen.attention(ONES, ONES, ONES), 1)
    assert passed_its_check(flashgen.Problem(**SIZES))
    with pytest.warns(flashgen.FlashgenWarning, match=r"without its first check.*exclusively.*flashgen\.warmup"):
        np.testing.assert_allclose(flashgen.attention(ONES, ONES, ONES, causal=True), 1)


@on_standin(exclusive=True, verify=True)
def test_a_warmup_checks_every_class_before_it_loads_one(tmp_path):
    os.environ["FLASHGEN_CACHE"] = str(tmp_path)
    warnings.simplefilter("error", flashgen.FlashgenWarning)
    problems = [flashgen.Problem(**SIZES, causal=causal) for causal in (False, True)]
    flashgen.warmup(problems)
    assert all(map(passed_its_check, problems))


@on_standin(exclusive=True, gpus=1)
def test_the_doctor_leaves_the_gpu_to_its_worker():
    probes.PROBLEMS.clear()  # the driver calls are enough, and the kernels are slow to emulate
    assert cli.run(["doctor"]) == 0
    assert not contexts()[0].retained


@pytest.mark.slow
@on_standin(exclusive=True, gpus=1, sms=2, l2_bytes=4096)
def test_a_search_leaves_the_gpu_to_its_worker(tmp_path):
    sizes = ["--heads", "1", "--seqlen", "32", "--head-dim", "16", "--dtype", "fp32"]
    assert cli.run(["tune", *sizes, "--trials", "2", "--cache", str(tmp_path)]) == 0
    assert not contexts()[0].retained
    assert flashgen.load(flashgen.Problem(**SIZES | {"seqlen_q": 32}), cache=tmp_path).origin == "measured"
