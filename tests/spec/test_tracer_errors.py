"""Functions that cannot be traced, and stored graphs that are not valid."""

import copy
import functools
import math
import time

import numpy as np
import pytest

from flashgen.errors import ArgumentError
from flashgen.spec import expr
from flashgen.spec.expr.float64 import Approximation, evaluate
from flashgen.spec.functions import MAX_NODES, UserFunction
from flashgen.spec.tracer import trace
from tests.spec.user_functions import masks, score_mods

TABLE, WIDE, SQUARE, SLOPES = np.zeros(8), np.zeros((8, 257)), np.zeros((8, 8, 8)), [0.5, 0.25]
DEEP, EMPTY, COMPLEX = np.zeros((1,) * 7), np.zeros(0), np.zeros(8, complex)
MANY = [np.zeros(8) for _ in range(17)]
BAD = [
    (lambda s, b, h, q, kv: s if q > kv else 0.0, "branches on a traced value.*use `where`"),
    (lambda s, b, h, q, kv: s * (0 < q < 5), "branches"),
    (lambda s, b, h, q, kv: max(s, 0), "branches.*`maximum`"),
    (lambda s, b, h, q, kv: TABLE[q] and s, "branches"),
    (lambda s, b, h, q, kv: math.tanh(s), "as a Python number.*NumPy's function"),
    (lambda s, b, h, q, kv: s.item(), "as a Python number"),
    (lambda s, b, h, q, kv: SLOPES[h], "make a list an array"),
    (lambda s, b, h, q, kv: {0: 1.0}[h], "TypeError.*index only arrays"),
    (lambda s, b, h, q, kv: np.arange(8)[h], "bind that array to a variable outside"),
    (lambda s, b, h, q, kv: np.arctan(s), "`arctan` cannot be traced"),
    (lambda s, b, h, q, kv: s.softmax(-1), "`.softmax` cannot be traced"),
    (lambda s, b, h, q, kv: s.add_(1), "in place"),
    (lambda s, b, h, q, kv: np.exp(s, out=TABLE), "cannot be traced"),
    (lambda s, b, h, q, kv: s + "1", r"add\(.*\) cannot be traced"),
    (lambda s, b, h, q, kv: s + None, r"add\(.*\) cannot be traced"),
    (lambda s, b, h, q, kv: s * (q > s & kv), "parentheses"),
    (lambda s, b, h, q, kv: TABLE[q / 2], "an index is a float"),
    (lambda s, b, h, q, kv: TABLE[q, kv], "has 2 indices"),
    (lambda s, b, h, q, kv: SQUARE[q, 8, kv], "index 8 is past an axis"),
    (lambda s, b, h, q, kv: s + SQUARE[q], "index all of its axes"),
    (lambda s, b, h, q, kv: (SQUARE[q, kv] - TABLE[q] * SQUARE[q, h].sum()).sum(), "inside another"),
    (lambda s, b, h, q, kv: WIDE[q].sum(), "257 elements, and the limit is 256"),
    (lambda s, b, h, q, kv: s + DEEP, "7 axes, and the limit is 6"),
    (lambda s, b, h, q, kv: EMPTY[q], "each axis must have"),
    (lambda s, b, h, q, kv: COMPLEX[q], "dtype complex128"),
    (lambda s, b, h, q, kv: sum(table[q] for table in MANY), "17 arrays, and the limit is 16"),
    (lambda s, b, h, q, kv: sum(range(129), s), "129 numbers, and the limit is 128"),
    (lambda s, b, h, q, kv: functools.reduce(lambda x, _: x * s, range(1100), s), "limit of 1024 operations"),
    (lambda s, b, h, q, kv: functools.reduce(lambda x, _: x * s, range(10**9), s), "limit of 1024 operations"),
    (lambda s, b, h, q, kv: q // 0, "divides by 0"),
    (lambda s, b, h, q, kv: q + 2**64, "must fit int64"),
    (lambda s, b, h, q, kv: s + math.nan, "NaN"),
    (lambda s, b, h, q, kv: q > kv, "returns a bool: return a number"),
    (lambda s, b, h, q, kv: s + absent, "NameError.*define or import"),  # noqa: F821
    (lambda s, b, h, q, kv: None, "returns None"),
    (lambda s, b, h, q, kv: SQUARE[q, kv], "returns a row of 8"),
    (lambda b, h, q, kv: 0.0, r"a function of \(score, b, h, q_idx, kv_idx\)"),
]


@pytest.mark.parametrize(("function", "message"), BAD, ids=range(len(BAD)))
def test_the_error_has_the_line_and_the_remedy(function, message):
    with pytest.raises(ArgumentError, match=message) as error:
        trace(function, "score")
    assert f'score_mod cannot be traced, in "{__file__}", line {function.__code__.co_firstlineno}: ' in str(error.value)


def test_the_line_is_the_innermost_of_the_users():
    def is_near(distance):
        return distance < 5 or distance > 9

    with pytest.raises(ArgumentError, match=rf"(?s)line {is_near.__code__.co_firstlineno + 1}: .*return distance < 5"):
        trace(lambda b, h, q, kv: is_near(q - kv), "mask")


def test_a_mask_must_be_a_function_that_returns_a_bool():
    with pytest.raises(ArgumentError, match="returns an int: return a bool"):
        trace(lambda b, h, q, kv: q - kv, "mask")
    with pytest.raises(ArgumentError, match="must be a function"):
        trace(TABLE, "mask")


def test_a_value_of_an_earlier_trace_is_refused():
    kept = []

    def function(b, h, q_idx, kv_idx):
        kept.append(q_idx + 5)
        return kept[0] > kv_idx

    trace(function, "mask")
    with pytest.raises(ArgumentError, match="kept from an earlier call"):
        trace(function, "mask")


def test_a_custom_backward_is_not_lost_in_silence():
    torch = pytest.importorskip("torch")

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def function(score, b, h, q_idx, kv_idx):
        return Reversed.apply(score)

    with pytest.raises(ArgumentError, match=rf"line {function.__code__.co_firstlineno + 1}: Reversed is an autograd"):
        trace(function, "score")
    with torch.no_grad():
        assert trace(function, "score")[0].expr == expr.SCORE
    assert expr.derivative(trace(lambda s, *_: s + (s.round() - s).detach(), "score")[0].expr) == expr.ONE


# Stored graphs

STORED = trace(score_mods()["rope"], "score")[0].to_json()


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "mask"},
        {"kind": ["score"]},
        {"nodes": []},
        {"nodes": ["input float <score>"] * 10**6},
        {"nodes": ["input float <bias>"]},
        {"nodes": ["symbol float <exit>"]},
        {"nodes": ["constant float <1.0>\n"]},
        {"nodes": ["constant float <1_0.0>"]},
        {"nodes": ["constant float <nan>"]},
        {"nodes": ["number float <scale>"]},
        {"nodes": ["neg float 0"]},
        {"nodes": ["input float <score>", "call float <abort> 0"]},
        {"nodes": ["input float <score>", "neg float <abort> 0"]},
        {"nodes": ["input float <score>", "gather float <score_array0> 0"]},
        {"nodes": ["input float <score>", "sum float <4> 0"]},
        {"nodes": ["lane int <i>", "convert float 0"]},
        {"nodes": ["lane int <i>", "convert float 0", "sum float <999999> 1"]},
        {"nodes": ["index int <b>", "input float <score>"]},
    ],
    ids=lambda change: str(change)[:70],
)
def test_a_graph_that_is_not_valid_is_refused(change):
    valid = {"kind": "score", "arrays": [], "scalars": [], "nodes": ["input float <score>"], "examples": {}}
    assert UserFunction.from_json(valid).expr == expr.SCORE
    with pytest.raises(ArgumentError, match="not valid"):
        UserFunction.from_json(valid | change)


def test_damage_anywhere_is_refused_or_leaves_a_function():
    random, refused = np.random.default_rng(0), 0
    junk = None, True, -1, 2**70, 1.5, "", "exit();", [], [[]], {}, "add int 0 0", "float", "int64"
    for stored in [STORED, trace(masks()["document_prefix"], "mask")[0].to_json()] * 150:
        place = damaged = copy.deepcopy(stored)
        while isinstance(place, dict | list) and place and (place is damaged or random.random() < 0.8):
            parent, key = (
                place,
                (list(place) if isinstance(place, dict) else range(len(place)))[random.integers(len(place))],
            )
            place = parent[key]
        parent[key] = junk[random.integers(len(junk))]
        try:
            assert "exit();" not in str(UserFunction.from_json(damaged).cuda())
        except ArgumentError:
            refused += 1
    assert refused > 250


@pytest.mark.parametrize("step", ["mul float {0} {0}", "tanh float {0}", "max float {0} 0"])
def test_the_deepest_graph_is_quick(step):
    nodes = ["input float <score>", *(step.format(at) for at in range(MAX_NODES - 1))]
    start = time.process_time()
    form = UserFunction.from_json({"kind": "score", "arrays": [], "scalars": [], "nodes": nodes, "examples": {}})
    assert max(map(len, form.cuda(with_derivative=True).lines)) < 118
    assert evaluate(form.expr, leaves={"score": Approximation(0.0)})[0].value == 0
    assert time.process_time() - start < 3
