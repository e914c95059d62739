"""Traced functions against the same functions run eagerly."""

import json
import pickle

import numpy as np
import pytest

from flashgen.spec import expr
from flashgen.spec.expr.float64 import Approximation, evaluate, gather_indices
from flashgen.spec.functions import UserFunction
from flashgen.spec.tracer import trace
from tests.spec.user_functions import grid, masks, on_grid, score_mods

SHAPE = 2, 2, 40, 40
SIZES = {"batch": 2, "heads": 2, "length": 40}
SCORES = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32).astype(float)


@pytest.fixture(params=["numpy", "torch"])
def xp(request):
    return pytest.importorskip(request.param)


def host(value):
    return value.detach().numpy() if hasattr(value, "detach") else value


def leaves_of(values, scores=SCORES):
    named = dict(zip(("b", "h", "q_idx", "kv_idx"), grid(*SHAPE), strict=True)) | values | {"score": scores}
    return {name: Approximation(host(value)) for name, value in named.items()}


def traced(function, kind):
    form, values = trace(function, kind)
    assert UserFunction.from_json(json.loads(json.dumps(form.to_json()))).expr is form.expr
    return np.broadcast_to(evaluate(form.expr, leaves=leaves_of(values))[0].value, SHAPE)


def test_each_mask_matches_eager(xp):
    for name, function in masks(xp, **SIZES).items():
        eager = np.asarray(on_grid(function, SHAPE, xp=xp))
        assert 0 < eager.mean() < 1, name
        assert np.array_equal(traced(function, "mask"), eager), name


def test_each_score_function_matches_eager(xp):
    for name, function in score_mods(xp, **SIZES).items():
        eager = np.asarray(on_grid(function, SHAPE, xp.asarray(SCORES), xp))
        np.testing.assert_allclose(traced(function, "score"), eager, rtol=1e-6, atol=1e-6, err_msg=name)


def test_derivatives_match_autograd():
    torch = pytest.importorskip("torch")
    weights = np.random.default_rng(1).normal(size=SHAPE)
    for name, function in score_mods(torch, **SIZES, learned=True).items():
        form, values = trace(function, "score")
        scores, wanted = torch.tensor(SCORES, requires_grad=True), [array.name for array in form.arrays if array.grad]
        result = on_grid(function, SHAPE, scores, torch)
        by_score, *by_arrays = torch.autograd.grad(result, [scores, *map(values.get, wanted)], torch.tensor(weights))
        leaves = leaves_of(values)
        found = weights * evaluate(expr.derivative(form.expr), leaves=leaves)[0].value
        expected = np.where(by_score.isnan(), weights, by_score)  # autograd leaks a NaN from `root`'s unchosen side
        seen = host(result) > -np.inf
        np.testing.assert_allclose(found * seen, expected, rtol=1e-5, atol=1e-6, err_msg=name)

        sums = {array: np.zeros(values[array].shape) for array in wanted}
        for load, factor, count in expr.gradients(form.expr, wanted):
            for lane in range(count):
                at = leaves | {"i": Approximation(lane)}
                terms = weights * evaluate(factor, leaves=at)[0].value
                indices = tuple(np.broadcast_to(index, SHAPE) for index in gather_indices(load, at))
                np.add.at(sums[load.name], indices, terms if indices else terms.sum())
        for array, gradient in zip(wanted, by_arrays, strict=True):
            np.testing.assert_allclose(sums[array], gradient, rtol=1e-4, atol=1e-4, err_msg=name)


def test_a_function_is_plain_data():
    form, _ = trace(score_mods()["rope"], "score")
    copy = pickle.loads(pickle.dumps(form))
    assert (copy, hash(copy), copy.examples) == (form, hash(form), form.examples)
    assert form.with_gradients() != form == form.with_gradients().without_gradients()
