"""The short check against real kernels with a fault planted in a function, a tile's class, dropout or a gradient."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from flashgen.checking.backward.inputs import given_for
from flashgen.checking.correctness import run_backward_case, worst_gradient_error
from flashgen.checking.inputs import Case, FeatureInputs
from flashgen.checking.reference import Arithmetic
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.spec.tracer import trace
from tests.checking.backward_kernels import device_of
from tests.checking.faults import assert_passes, assert_rejected
from tests.kernels.targets import build

DOCUMENTS, TABLE, GAINS, SHIFT = np.arange(64) // 9, np.ones((2, 64), np.float32), np.ones(2, np.float32), 4


def document(b, h, q_idx, kv_idx):
    return (DOCUMENTS[q_idx] == DOCUMENTS[kv_idx]) & (q_idx >= kv_idx)


def shifted_windows(b, h, q_idx, kv_idx):
    """As it is traced, no operand is negative."""
    return (q_idx + SHIFT) // 6 == (kv_idx + SHIFT) // 6


def learned(score, b, h, q_idx, kv_idx):
    return score * GAINS[h] + TABLE[h, q_idx - kv_idx]


CLASSES = {
    "document": {"mask_mod": document},
    "window": {"mask_mod": lambda b, h, q_idx, kv_idx: q_idx - kv_idx < SHIFT},
    "shifted": {"mask_mod": shifted_windows, "score_mod": learned},
    "listed": {
        "block_mask": True,
        "mask_mod": lambda b, h, q_idx, kv_idx: q_idx - kv_idx < SHIFT,
        "mask": "bool",
        "dense_mask": True,
    },
    "groups": {"score_mod": lambda score, b, h, q_idx, kv_idx: score * GAINS[h // 8] + TABLE[b // 4, kv_idx]},
    "dropout": {"dropout": 0.1, "backward": True},
    "learned": {"score_mod": trace(learned, "score")[0].with_gradients(), "backward": True},
    "bias": {
        "mask": "bias",
        "dense_mask": True,
        "alibi": True,
        "backward": True,
        "bias_grad": True,
        "alibi_grad": True,
    },
}
BY_RANGES = "truth.all ? FULL : truth.any ? PARTIAL : EMPTY"
NO_FIRST_QUERY = "Range(at.first_q, at.last_q)", "Range(min(at.first_q + 1, at.last_q), at.last_q)"
NO_FIRST_KEY = "Range(at.first_kv, at.last_kv)", "Range(min(at.first_kv + 1, at.last_kv), at.last_kv)"
NO_LAST_KEY = "Range(at.first_kv, at.last_kv)", "Range(at.first_kv, max(at.first_kv, at.last_kv - 1))"

# The class, the text to replace, and what takes its place.
FAULTS = {
    "a table's tile classed without its first key": ("document", *NO_FIRST_KEY),
    "a truncating //": ("shifted", "quotient - ((quotient * b != a) & ((a ^ b) < 0))", "quotient"),
    "other dropout bits than the forward pass has": ("dropout", "round < 7", "round < 6"),
    "a captured gradient that loses a term": ("learned", "to == offset ? sum + term : term", "term"),
}
SLOW_FAULTS = {
    "a partial tile taken for full": ("document", BY_RANGES, "truth.any ? FULL : EMPTY"),
    "an empty tile that ranges leave open taken for full": ("document", "shown ? FULL : EMPTY", "FULL"),
    "a table's tile classed without its first query": ("document", *NO_FIRST_QUERY),
    "a table's tile classed without its last key": ("document", *NO_LAST_KEY),
    "a partial tile taken for empty": ("document", BY_RANGES, "truth.all ? FULL : EMPTY"),
    "a tile classed without its last query": (
        "document",
        "Range(at.first_q, at.last_q)",
        "Range(at.first_q, max(at.first_q, at.last_q - 1))",
    ),
    "a tile classed without its first key": ("window", *NO_FIRST_KEY),
    "a tile classed without its last key": ("window", *NO_LAST_KEY),
    "the first group of heads": ("groups", "Position kv_idx) {\n", "Position kv_idx) {\n  h %= 8;\n"),
    "the first group of sequences": ("groups", "Position kv_idx) {\n", "Position kv_idx) {\n  b %= 4;\n"),
    "a read past an array": ("document", "min((u32)i, (u32)size - 1)", "min((u32)i, (u32)size)"),
    "an index that does not wrap": ("shifted", "min(near, near + size)", "max(i, 0)"),
    "the first head's table": ("shifted", "* p.score_array1_stride0", "* 0"),
    "a tile classed by its first listed block": ("listed", "found = join(found, class_of(0, query, n))", ""),
    "a tile classed without its last key's bit": ("listed", "at.last_key + 1 - 32 * w", "at.last_key - 32 * w"),
    "the first sequence's dropout bits": ("dropout", "mixed.x + batch", "mixed.x"),
    "half of the seed": ("dropout", "(u32)(seed >> 32)", "0u"),
    "a captured gradient from half a warp": ("learned", "step < 32; step *= 2) x +=", "step < 16; step *= 2) x +="),
    "the slopes' gradient from half a warp": ("bias", "step < 32; step *= 2) x +=", "step < 16; step *= 2) x +="),
    "a broadcast bias's gradient stored and not added": ("bias", "if (p.dmask_is_full) add_bias", "if (true) add_bias"),
}


@functools.cache
def kernel(name):
    """Small, so that it compiles fast, and in bf16, whose tolerance is the widest."""
    problem = Problem(heads=2, seqlen_q=4096, head_dim=16, dtype="bf16", **CLASSES[name])
    pins = {"family": "mma", "block_m": 32, "block_n": 32, "warps": 2, "stages": 2}
    return variants(problem, GPUS["a100"], pins | ({} if problem.backward else {"splits": 1, "pack_gqa": False}))[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_a_correct_kernel_passes_the_check_and_the_sampled_check(name):
    assert_passes(kernel(name), batch=2, heads=2, seqlen_q=35, seqlen_k=41)


@pytest.mark.parametrize("fault", [*FAULTS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_FAULTS)])
def test_the_short_check_rejects(fault):
    name, old, new = (FAULTS | SLOW_FAULTS)[fault]
    assert_rejected(kernel(name), old, new)


def test_a_row_of_the_lowest_bias_may_be_shared_by_only_the_keys_that_are_surely_visible():
    """Rounding decides the diagonal, and this kernel hides it. So query 1 gives key 0 twice the reference's weight."""

    def below_diagonal(b, h, q_idx, kv_idx):
        return (kv_idx == 0) | (np.exp(1.0 * q_idx) > np.exp(1.0 * kv_idx))

    features = {"mask": "bias", "dense_mask": True, "mask_mod": below_diagonal, "backward": True}
    problem = Problem(heads=1, seqlen_q=4, head_dim=16, dtype="bf16", **features)
    variant = variants(problem, GPUS["a100"], {"family": "simt", "block_m": 8, "block_n": 16, "warps": 2})[0]
    case = Case("normal", problem, 0.25, features=FeatureInputs(mask_axes="qk"))
    inputs = replace(case.inputs(), scalars=dict(problem.captured))
    inputs.arrays["mask"][:] = np.finfo(np.float32).min
    given = given_for(case, inputs)
    found = run_backward_case(device_of(variant), variant, build(variant), case, inputs, given)
    assert 0.9 < worst_gradient_error(inputs, given, found, Arithmetic.of("bf16", variant)).ratio <= 1
