"""Edits that change the mathematics, checked against the user's own function."""

from pathlib import Path

import numpy as np
import pytest

import flashgen as package
from flashgen.checking.correctness import check_cases
from flashgen.checking.edits import with_reference
from flashgen.compiler import Binary, compile_source
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.runtime import selection

PROBLEM = package.Problem(heads=2, seqlen_q=40, head_dim=16, causal=True)
PINS = {"family": "mma", "block_m": 32, "block_n": 32, "warps": 2, "stages": 2, "splits": 1}
SIGMOID = {
    "const Correction correction = softmax.update_row_max(s, [&](const Correction& c) { c.rescale(o); });": "",
    "softmax.exp_and_row_sum(s, correction);": "for (int r = 0; r < ROWS; ++r) for (int i = 0; i < s.COUNT; ++i) "
    "s(r, i) = __fdividef(1.f, 1.f + fast_exp2(-s(r, i) * scale.size));",
    "sum == 0.f ? 0.f : o(r, i) * factor": "o(r, i)",
}


def sigmoid(scores, v):
    return 1 / (1 + np.exp(-scores)) @ v


def softmax(scores, v):
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ v


def variant_of(problem=PROBLEM, pins=PINS):
    return variants(problem.rounded_up(), GPUS["a100"], pins)[0]


def write(edits=SIGMOID):
    source = variant_of().source
    for old, new in edits.items():
        assert old in source, "the template has changed"
        source = source.replace(old, new)
    Path("k.cu").write_text(source)


def load(**options):
    return package.load(PROBLEM, source="k.cu", device="emu:a100", **options)


def test_a_sigmoid_edit_passes_only_with_its_reference_and_is_checked_again_when_that_changes(flashgen, monkeypatch):
    write()
    gain = [1.0]

    def reference(scores, v):
        return sigmoid(gain[0] * scores, v)

    kernel = load(reference=reference)
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 40, 2, 16)).astype(np.float16)
    scores = np.where(np.tri(40), q[0, :, 1].astype(float) @ k[0, :, 1].T / 4, -np.inf)
    np.testing.assert_allclose(kernel(q, k, v)[0, :, 1], sigmoid(scores, v[0, :, 1]), atol=0.01)

    with monkeypatch.context() as patch:
        patch.setattr(selection, "verify", None)  # the same results find the stored verdict
        load(reference=sigmoid)
    gain[0] = 1.02
    with pytest.raises(KernelError, match=r"wrong result: .*\(expected -?\d.*, got -?\d.*--reference FILE"):
        load(reference=reference)
    with pytest.raises(KernelError, match=r"not meant to be softmax attention.* reference="):
        load()


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (3, "cannot be called"),
        (lambda q, k, v: v, "cannot be called"),
        (lambda scores, v: scores, "returned shape"),
        (lambda scores, v: v @ scores, "raised ValueError"),
        (lambda scores, v: np.tanh(sigmoid(scores, v)), "weighted sum"),
        (lambda scores, v: np.nan * sigmoid(scores, v), "not finite"),
    ],
)
def test_a_reference_that_cannot_judge_a_kernel_is_refused(reference, words):
    with pytest.raises(ArgumentError, match=words):
        with_reference(Binary("", "", "", b"", ""), variant_of(), reference)


def test_a_backward_kernel_takes_no_reference():
    problem = package.Problem(heads=1, seqlen_q=40, head_dim=16, backward=True)
    with pytest.raises(ArgumentError, match="this class has backward"):
        with_reference(Binary("", "", "", b"", ""), variant_of(problem, {"family": "simt"}), sigmoid)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [{"dtype": "bf16", "kvcache": True}, {"dtype": "fp32", "alibi": True}, {"varlen": True, "causal": True}]
)
def test_the_tolerance_admits_an_unedited_kernel_against_a_plain_softmax(fields):
    pins = {"family": "simt"} if fields.get("dtype") == "fp32" else {"family": "mma", "block_n": 32}
    variant = variant_of(package.Problem(heads=2, seqlen_q=40, head_dim=16, **fields), pins)
    binary = with_reference(compile_source(variant.source, variant.target), variant, softmax)
    assert 0.01 < check_cases(open_device("emu:a100"), variant, binary, "full") <= 1
