"""Exclusive-process mode, in which the checking process can only run while the caller has no context."""

import os
import warnings

import numpy as np
import pytest

import flashgen
from flashgen.cache import Cache
from flashgen.checking import stored_verdict
from flashgen.devices import open_device
from flashgen.runtime import selection
from tests.standin import on_standin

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
