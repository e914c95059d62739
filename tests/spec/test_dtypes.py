"""The types of Q, of K and V, and of the output are independent, and so is where V lies."""

from dataclasses import replace

import pytest

from flashgen import Problem
from flashgen.cli.options import ProblemOptions
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.spec.attention import AttentionSpec

PLAIN = Problem(heads=8, kv_heads=2, seqlen_q=1, seqlen_k=100, head_dim=64, value_dim=32, dtype="bf16", kvcache=True)
NEW = [{"kv_dtype": "fp8"}, {"out_dtype": "fp32"}, {"shared_kv": True}, {"batch_invariant": True}]


@pytest.mark.parametrize("fields", [*NEW, {name: value for fields in NEW for name, value in fields.items()}])
def test_each_field_makes_a_class_of_its_own_and_is_stored_only_when_set(fields):
    problem = replace(PLAIN, **fields)
    assert str(problem) != str(PLAIN) and str(problem.spec) != str(PLAIN.spec)
    assert AttentionSpec.parse(str(problem.spec)) == problem.spec
    assert replace(PLAIN, **problem.spec.problem_fields()) == problem
    assert problem.to_json() == PLAIN.to_json() | fields and not fields.keys() & PLAIN.to_json().keys()


def test_a_type_that_follows_from_that_of_q_is_none():
    assert replace(PLAIN, kv_dtype="bfloat16", out_dtype="bf16") == PLAIN
    assert replace(PLAIN, dtype="fp8", out_dtype="fp16") == replace(PLAIN, dtype="fp8")
    assert replace(PLAIN, dtype="tf32", out_dtype="fp32").out_dtype is None
    assert replace(PLAIN, dtype="fp16").spec.dtypes == ("fp16",) * 4


def test_the_bytes_follow_the_types():
    queries, keys = 8, 2 * 100
    assert replace(PLAIN, kv_dtype="fp8").nbytes == queries * 96 * 2 + keys * 96
    assert replace(PLAIN, out_dtype="fp32").nbytes == PLAIN.nbytes + queries * 32 * 2
    assert replace(PLAIN, shared_kv=True).nbytes == queries * 96 * 2 + keys * 64 * 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_dtype": "fp16"}, "kv_dtype is fp16 and dtype is bf16"),
        ({"dtype": "fp32", "kv_dtype": "fp8"}, "kv_dtype is fp8 and dtype is fp32"),
        ({"out_dtype": "fp16"}, "use bf16 or fp32"),
        ({"shared_kv": True, "value_dim": 128}, "128 columns do not fit 64"),
        ({"kvcache": False, "backward": True, "kv_dtype": "fp8"}, "fp8 has no backward pass"),
        ({"kvcache": False, "backward": True, "out_dtype": "fp32"}, "out_dtype describes a forward pass"),
    ],
)
def test_what_no_kernel_serves_is_refused(fields, message):
    with pytest.raises(ArgumentError, match=message):
        replace(PLAIN, **fields)


def test_the_flags_make_problems_and_filter_them():
    options = ProblemOptions(dtype="bf16", kv_dtype="bf16,fp8", shared_kv=True, kvcache=True)
    problems = options.problems(GPUS["h100"])
    assert [(problem.kv_dtype, problem.shared_kv) for problem in problems] == [(None, True), ("fp8", True)]
    assert [ProblemOptions(kv_dtype="bf16").admits(problem) for problem in problems] == [True, False]
