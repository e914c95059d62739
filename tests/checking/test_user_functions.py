"""Each kind of score and mask function, in both passes on both kinds of tensor core, against PyTorch in float64."""

import dataclasses
import itertools

import pytest
import torch

import flashgen
from flashgen.spec.tracer import trace
from tests.checking import eager
from tests.spec import user_functions

pytestmark = pytest.mark.filterwarnings("error::flashgen.errors.FlashgenWarning")

QUERIES, KEYS, DIM = 150, 200, 16
SMALL = {"block_m": 64, "block_n": 64, "stages": 2, "splits": 1}
PINS = {"h100": {"family": "wgmma", **SMALL}, "a100": {"family": "mma", "warps": 4, **SMALL}}
# Each mask shares its kernels with a score function, while there are any.
PAIRS = [*itertools.zip_longest(user_functions.masks(), reversed(user_functions.score_mods()))]
QUICK = [("h100", "stripes", "alibi_table"), ("a100", "document", "relative_bias")]


def functions(mask, score, learned=False):
    score_mods = user_functions.score_mods(torch, length=KEYS, learned=learned)
    return {"mask_mod": user_functions.masks(torch, length=KEYS)[mask], "score_mod": score_mods.get(score)}


def assert_matches_float64(gpu, mask, score):
    random = torch.Generator().manual_seed(0)
    shapes = (QUERIES, 2), (KEYS, 1), (KEYS, 1), (QUERIES, 2)
    q, k, v, dout = (torch.randn(2, *shape, DIM, generator=random).half() for shape in shapes)

    learned, leaves = functions(mask, score, learned=True), [x.double().requires_grad_() for x in (q, k, v)]
    exact = eager.attention(*leaves, DIM**-0.5, **learned)
    exact.backward(dout.double())
    read = trace(learned["score_mod"], "score")[1].values() if score else ()
    tables = [x for x in read if getattr(x, "requires_grad", False)]

    sizes = {"batch": 2, "heads": 2, "kv_heads": 1, "seqlen_q": QUERIES, "seqlen_k": KEYS, "head_dim": DIM}
    problem = flashgen.Problem(**sizes, **functions(mask, score))
    forward, backward = (
        flashgen.load(one, device=f"emu:{gpu}", config=PINS[gpu])
        for one in (problem, dataclasses.replace(problem, backward=True, captured_grad=bool(tables)))
    )
    out, lse = forward(q, k, v, return_lse=True)
    gradients = backward(dout, q, k, v, out, lse)
    found = out, *gradients[:3], *gradients.captured
    for at, (one, wanted) in enumerate(zip(found, (exact, *(x.grad for x in (*leaves, *tables))), strict=True)):
        assert (one - wanted).abs().max() <= 2**-8 * wanted.abs().max(), f"result {at}"


@pytest.mark.parametrize(("gpu", "mask", "score"), QUICK)
def test_a_function_matches_float64(gpu, mask, score, monkeypatch):
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
    assert_matches_float64(gpu, mask, score)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", PINS)
@pytest.mark.parametrize(("mask", "score"), PAIRS)
def test_each_function_passes_the_check_and_matches_float64(gpu, mask, score):
    assert_matches_float64(gpu, mask, score)
