"""A problem's validation, work and bucket."""

import dataclasses
import itertools

import numpy as np
import pytest

from flashgen import FlashgenError, Problem

SIZES = {"heads": 8, "seqlen_q": 100, "head_dim": 64}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch": -1}, "batch is -1"),
        ({"heads": 0}, "heads is 0"),
        ({"kv_heads": 3}, "3 KV heads do not divide 8"),
        ({"head_dim": 0}, "from 1 to 576"),
        ({"head_dim": 577}, "from 1 to 576"),
        ({"head_dim": 576}, r"value_dim \(by default the head dim\) is 576.*from 1 to 512"),
        ({"window": 5}, r"give \(left, right\)"),
        ({"window": (-2, 0)}, "a side of the window is -2"),
        ({"softcap": -1}, "softcap is -1"),
        ({"mask": "float"}, "None, 'bool' or 'bias'"),
        ({"mask": "bool", "varlen": True}, "does not combine"),
        ({"varlen": True, "kvcache": True}, "two kinds of call"),
        ({"page_size": 16}, "use it with kvcache or varlen"),
        ({"seqlen_q": 1.5}, "whole number"),
        ({"seqlen_k": True}, "whole number"),
        ({"seqlen_k": 2**31}, "seqlen_k is 2147483648"),
        ({"batch": 2**20, "seqlen_q": 2**20}, "no GPU can hold"),
        ({"dtype": "float64"}, "not supported: use fp16"),
        ({"causal": "yes"}, "top_left"),
    ],
)
def test_a_bad_field_is_named(change, message):
    with pytest.raises(ValueError, match=message) as caught:
        Problem(**SIZES | change)
    assert isinstance(caught.value, FlashgenError)


def test_spellings_and_defaults_give_one_frozen_value():
    problem = Problem(**SIZES, dtype=np.float16, causal="bottom_right")
    assert {problem} == {Problem(**SIZES, batch=np.int64(1), kv_heads=8, seqlen_k=100, dtype="HALF", causal=True)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.batch = 2


@pytest.mark.parametrize("causal", [False, True, "top_left"])
def test_flops_count_the_visible_scores(causal):
    for rows, keys in itertools.product(range(7), repeat=2):
        visible = np.tri(rows, keys, {False: keys, True: keys - rows, "top_left": 0}[causal]).sum()
        problem = Problem(batch=2, heads=3, kv_heads=1, seqlen_q=rows, seqlen_k=keys, head_dim=5, causal=causal)
        assert problem.flops == 4 * 2 * 3 * 5 * visible
        assert problem.empty == (rows * keys == 0)


def test_a_bucket_rounds_each_size_up_to_a_power_of_two():
    problem = Problem(batch=3, heads=8, kv_heads=2, seqlen_q=1024, seqlen_k=1025, head_dim=64, causal="top_left")
    assert problem.bucket == (32, 1024, 2048, 1)
    assert (problem.rounded_up().bucket, problem.rounded_up().spec) == (problem.bucket, problem.spec)
    assert problem.spec == dataclasses.replace(problem, causal=True).spec
    assert problem.spec != dataclasses.replace(problem, kv_heads=8).spec
