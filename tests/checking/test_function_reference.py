"""The reference for functions, block lists and dropout, and the values that the check invents for a graph."""

import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch

from flashgen.checking import correctness, function_seconds
from flashgen.checking.backward.inputs import expected_gradients, given_for
from flashgen.checking.cases import cases
from flashgen.checking.compact import BenchmarkInputs
from flashgen.checking.inputs import Case, FeatureInputs
from flashgen.checking.reference import Arithmetic, expected, logits_of
from flashgen.checking.sparsity import EMPTY, FULL, PARTIAL, listed_class
from flashgen.errors import DeviceError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.spec.dropout import keep_mask, keep_scale
from flashgen.spec.expr import float64
from flashgen.spec.tracer import trace
from tests.checking import eager
from tests.spec import user_functions

TILE = 32
FP16 = Arithmetic.of("fp16")
MASKS, SCORE_MODS = user_functions.masks(), user_functions.score_mods()


def variant_of(**fields):
    pins = {"family": "mma", "block_m": TILE, "block_n": TILE, "warps": 2, "stages": 2}
    pins |= {} if fields.get("backward") else {"splits": 1, "pack_gqa": False}
    return variants(Problem(heads=2, seqlen_q=256, head_dim=16, **fields), GPUS["a100"], pins)[0]


def short_inputs(**fields):
    return [case.inputs() for case in cases(variant_of(**fields), "short")]


def visible(inputs):
    return logits_of(inputs.problem, inputs.head(0, 0), "fp16").values[:, :-1] > -np.inf


def slow_but(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


@pytest.mark.parametrize(("score_mod", "mask_mod"), [*zip(SCORE_MODS, MASKS, strict=False)])
def test_the_reference_is_what_autograd_gives_for_the_python_functions(score_mod, mask_mod):
    """With ALiBi before the function, and a bias and dropout after it."""
    functions = {
        "score_mod": user_functions.score_mods(torch, length=16, learned=True)[score_mod],
        "mask_mod": user_functions.masks(torch, length=16)[mask_mod],
    }
    graph, tables = trace(functions["score_mod"], "score")
    sizes = {"batch": 2, "heads": 2, "kv_heads": 1, "seqlen_q": 13, "seqlen_k": 16, "head_dim": 5}
    others = {"alibi": True, "alibi_grad": True, "mask": "bias", "bias_grad": True, "dropout": 0.25, "backward": True}
    traced = Problem(**sizes, **others, **functions)
    case = Case(
        "normal", dataclasses.replace(traced, score_mod=None, mask_mod=None), 0.4, features=FeatureInputs(1, "hk")
    )
    inputs = case.inputs()
    inputs.arrays["mask"][...] = np.nan_to_num(inputs.arrays["mask"], neginf=-1)
    problem = dataclasses.replace(traced, score_mod=graph.with_gradients())
    inputs = dataclasses.replace(inputs, problem=problem, arrays=inputs.arrays | dict(traced.captured))
    given = given_for(dataclasses.replace(case, problem=problem), inputs)

    arrays = {"dq": inputs.q, "dk": inputs.k, "dv": inputs.v} | {
        f"d{x}": inputs.arrays[x] for x in ("alibi_slopes", "mask")
    }
    leaves = {name: torch.tensor(np.asarray(x, np.float64), requires_grad=True) for name, x in arrays.items()}
    q, k, v, slopes, bias = leaves.values()
    kept = keep_mask(inputs.arrays["seed"][0], 0.25, *user_functions.grid(2, 2, 13, 16)) * keep_scale(0.25)
    out = eager.attention(q, k, v, 0.4, **functions, slopes=slopes, bias=bias, factors=torch.tensor(kept))
    out.backward(torch.tensor(np.array([x.dout for x in given], np.float64)))
    leaves |= {f"d{array.name}": tables[array.name] for array in problem.score_mod.arrays if array.grad}

    np.testing.assert_allclose(expected(problem, inputs.head(1, 1), FP16).out, out[1, :, 1].detach(), atol=1e-6)
    names = set()
    for name, batch, head, (exact, tolerance) in expected_gradients(inputs, given, FP16):
        found = leaves[name].grad.numpy()
        found = found[batch, :, head] if name in ("dq", "dk", "dv") else found.reshape(exact.shape)
        np.testing.assert_allclose(exact, found, rtol=1e-5, atol=2e-5, err_msg=name)
        assert tolerance.max() < 0.1 * abs(exact).max() or name == "dalibi_slopes", name
        names.add(name)
    assert names == leaves.keys()


def test_block_lists_mean_what_they_say():
    """A full block wins, a count is clamped, and an index that names no block is ignored."""
    lists = {"kv_num_blocks": [[[2, 9]]], "kv_indices": [[[[2, 0, 1], [-1, 1, 7]]]]}
    lists |= {"full_kv_num_blocks": [[[1, -1]]], "full_kv_indices": [[[[2], [0]]]]}
    values = {name: np.array(x) for name, x in lists.items()} | {"block_size_q": 3, "block_size_kv": 5}
    classes = listed_class(values, 1, 1, np.array([[2], [3]]), np.array([4, 5, 10]))
    assert classes.tolist() == [[PARTIAL, EMPTY, FULL], [EMPTY, PARTIAL, EMPTY]]


@pytest.mark.parametrize("name", slow_but(["sliding_window", "prefix_lm", "document", "global_window"], "document"))
def test_invented_values_give_empty_partial_and_full_tiles(name):
    kinds = set()
    for shown in map(visible, short_inputs(mask_mod=MASKS[name])):
        whole = shown[: len(shown) // TILE * TILE, : shown.shape[1] // TILE * TILE]
        tiles = whole.reshape(len(whole) // TILE, TILE, whole.shape[1] // TILE, TILE)
        kinds |= set((1 * tiles.any(axis=(1, 3)) + tiles.all(axis=(1, 3))).flat)
    assert kinds == {EMPTY, PARTIAL, FULL}


OFFSET, TABLE = 1000, np.arange(7, dtype=np.float32)
HARD_DOMAINS = {
    "logarithm": lambda score, b, h, q, k: np.log(score),
    "exponential": lambda score, b, h, q, k: np.exp(score * 0.5),
    "root of a distance": lambda score, b, h, q, k: score + np.sqrt(1.0 * (q - k + OFFSET)),
    "quotient": lambda score, b, h, q, k: score / (TABLE[k] - 0.5),
}


@pytest.mark.parametrize("name", slow_but(HARD_DOMAINS, "logarithm", "root of a distance"))
def test_invented_values_keep_every_score_inside_the_domain(name):
    listed = short_inputs(score_mod=HARD_DOMAINS[name], backward=True)
    assert all(logits_of(x.problem, x.head(0, 0), "fp16").judged.all() for x in listed)
    assert sum(logits_of(x.problem, x.head(0, 0), "fp16").error.max() < 0.01 for x in listed) > len(listed) / 2


def test_only_the_rows_that_leave_the_domain_accept_anything():
    problem = Problem(heads=1, seqlen_q=6, seqlen_k=3, head_dim=4, score_mod=lambda s, b, h, q, k: s + 1 / (q - k))
    inputs = dataclasses.replace(Case("normal", problem, 1.0).inputs(), scalars=dict(problem.captured))
    exact = expected(problem, inputs.head(0, 0), FP16)
    assert exact.error_ratios(np.full((6, 4), np.nan), np.full(6, np.nan)).tolist() == [0] * 3 + [np.inf] * 3


def test_a_key_that_rounding_decides_may_be_seen_or_not():
    def mask_mod(b, h, q, k):
        return np.exp(1.0 * q) >= np.exp(1.0 * k)

    problem = Problem(heads=1, seqlen_q=6, head_dim=4, mask_mod=mask_mod)
    inputs = dataclasses.replace(Case("normal", problem, 0.1).inputs(), scalars=dict(problem.captured))
    exact, plain = expected(problem, inputs.head(0, 0), FP16), Problem(heads=1, seqlen_q=6, head_dim=4)
    for diagonal, passes in (0, True), (-1, True), (1, False):
        masked = inputs.head(0, 0)._replace(mask=np.tri(6, k=diagonal, dtype=bool))
        other = expected(plain, masked, FP16)
        assert (exact.error_ratios(other.out, other.lse).max() <= 1) == passes


@pytest.mark.parametrize(
    "fields", [{"mask_mod": lambda b, h, q, k: q + k < q}, {"score_mod": lambda s, b, h, q, k: np.sqrt(-np.exp(s))}]
)
def test_a_check_that_shows_nothing_gives_no_verdict(fields, monkeypatch):
    def no_keys(device, variant, binary, case, inputs):
        return [np.zeros(q.shape) for q in inputs.q], [np.full(q.shape[1::-1], -np.inf) for q in inputs.q]

    monkeypatch.setattr(correctness, "run_case", no_keys)
    with pytest.raises(DeviceError, match="cannot judge the kernel"):
        correctness.check_cases(None, variant_of(**fields), None, "short")


def test_the_cases_reach_past_a_compiled_divisor():
    assert any(visible(x).any() for x in short_inputs(mask_mod=lambda b, h, q, k: q // 32 // 64 > k // 2048))


def truncating(function):
    return lambda a, b: function(np.abs(a), np.abs(b)) * np.sign(a) * (np.sign(b) if function is np.floor_divide else 1)


MISREADINGS = {
    "a truncating //": (
        np,
        "floor_divide",
        truncating(np.floor_divide),
        lambda b, h, q, k: (k + OFFSET) // 6 == (q + OFFSET) // 6,
    ),
    "no wrap": (float64, "_wrap", lambda i, size: np.clip(i, 0, size - 1), lambda b, h, q, k: TABLE[k + OFFSET] > 3),
    "no clamp": (float64, "_wrap", np.mod, lambda b, h, q, k: TABLE[k] > TABLE[q]),
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_invented_values_show_a_misreading_that_the_traced_ones_would_not(name, monkeypatch):
    *patch, mask_mod = MISREADINGS[name]
    listed = short_inputs(mask_mod=mask_mod)
    right = list(map(visible, listed))
    monkeypatch.setattr(*patch)
    assert any((visible(inputs) != shown).any() for inputs, shown in zip(listed, right, strict=True))


def test_timing_uses_the_traced_values_and_counts_the_visible_scores():
    documents = np.arange(4096) // 512
    problem = Problem(heads=2, seqlen_q=4096, head_dim=16, mask_mod=lambda b, h, q, k: documents[q] == documents[k])
    compact = BenchmarkInputs(pickle.loads(pickle.dumps(problem)))
    assert (compact.small["mask_array0"] == documents).all() and compact.flops == problem.flops // 8

    listed = BenchmarkInputs(dataclasses.replace(problem, block_mask=True))
    assert (listed.small["full_kv_num_blocks"] == 4).all() and listed.flops == problem.flops // 8
    assert 0 < BenchmarkInputs(Problem(**problem.to_json())).flops < problem.flops


def test_a_long_reduction_gets_more_time_before_it_is_taken_to_hang():
    rows = np.ones((8, 256), np.float32)
    plain = Problem(heads=1, seqlen_q=8, head_dim=4)
    long = dataclasses.replace(plain, score_mod=lambda s, b, h, q, k: s + (rows[q] * rows[k]).sum(-1))
    assert function_seconds(plain.spec) == 0 and function_seconds(long.spec) > 60


def test_a_dense_mask_is_timed_and_counted_as_one():
    sizes = {"batch": 3, "heads": 2, "seqlen_q": 4096, "head_dim": 16, "dense_mask": True}
    keeps, bias = (BenchmarkInputs(Problem(**sizes, mask=kind)) for kind in ("bool", "bias"))
    assert keeps.arrays["mask"] == ((3, 1, 4096, 4096), bool) and bias.arrays["mask"] == (
        (1, 2, 4096, 4096),
        np.float16,
    )
    assert math.isclose(keeps.flops, keeps.problem.flops / 2, rel_tol=0.02) and bias.flops == bias.problem.flops
