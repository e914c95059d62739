"""What a function captures, where the tracer finds it, and what it takes to need another kernel."""

import functools
import math
import subprocess
import sys
import types
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from flashgen.spec.tracer import trace
from tests.spec.test_tracer import SCORES, SHAPE, traced
from tests.spec.user_functions import grid, on_grid

TABLE = np.arange(40.0)
SETTINGS = types.ModuleType("settings")
SETTINGS.table = TABLE


def global_row(index):
    return TABLE[index]


class Layer:
    shared = TABLE

    def __init__(self):
        self.tables, self.itself = {"relative": [TABLE]}, self

    def row(self, index):
        return self.tables["relative"][0][index]

    def global_row(self, index):
        return TABLE[index]

    def __call__(self, score, b, h, q_idx, kv_idx):
        return self.row(q_idx)

    def method(self, score, b, h, q_idx, kv_idx):
        return self.shared[q_idx] + self.global_row(kv_idx) * 0


@dataclass(frozen=True, slots=True)
class Frozen:
    table: np.ndarray


class Pair(NamedTuple):
    table: np.ndarray


def holders():
    table, layer, frozen, pair, space = TABLE, Layer(), Frozen(TABLE), Pair(TABLE), types.SimpleNamespace(table=TABLE)

    def nested(index):
        return table[index]

    return {
        "closure": lambda s, b, h, q, kv: table[q],
        "global": lambda s, b, h, q, kv: TABLE[q],
        "default": lambda s, b, h, q, kv, given=TABLE: given[q],
        "keyword": lambda s, b, h, q, kv, *, given=TABLE: given[q],
        "partial": functools.partial(lambda given, s, b, h, q, kv: given[q], TABLE),
        "partial keyword": functools.partial(lambda s, b, h, q, kv, given: given[q], given=TABLE),
        "nested": lambda s, b, h, q, kv: nested(q),
        "global function": lambda s, b, h, q, kv: global_row(q),
        "comprehension": lambda s, b, h, q, kv: sum(TABLE[index] for index in [q]),
        "module": lambda s, b, h, q, kv: SETTINGS.table[q],
        "object": lambda s, b, h, q, kv: layer.row(q),
        "callable object": layer,
        "method": layer.method,
        "slots": lambda s, b, h, q, kv: frozen.table[q],
        "named tuple": lambda s, b, h, q, kv: pair.table[q],
        "namespace": lambda s, b, h, q, kv: space.table[q],
        "take": lambda s, b, h, q, kv: np.take(table, q),
        "twice": lambda s, b, h, q, kv: table[q] + 0 * TABLE[kv],
    }


@pytest.mark.parametrize("where", holders())
def test_a_numpy_array_is_found_in(where):
    function = holders()[where]
    form, values = trace(function, "score")
    assert len(form.arrays) == 1
    assert values["score_array0"] is TABLE
    assert np.array_equal(traced(function, "score"), np.broadcast_to(grid(*SHAPE)[2], SHAPE))
    assert type(globals()["TABLE"]) is type(Layer.shared) is type(SETTINGS.table) is np.ndarray


def test_an_array_of_another_library_is_found():
    class DeviceArray:
        __cuda_array_interface__ = None
        shape, dtype = (40,), np.dtype("int32")

    documents = DeviceArray()
    form, values = trace(lambda b, h, q, kv: documents[q] == documents[kv], "mask")
    assert (form.arrays[0].dtype, values) == ("int32", {"mask_array0": documents})


def test_ways_to_index():
    cube = np.random.default_rng(0).normal(size=(2, 1, 40, 40)).astype(np.float32)
    _, _, q, kv = indices = grid(*SHAPE)
    expected = np.broadcast_to(cube[indices[0], 0, q, kv], SHAPE)
    for function in (
        lambda s, b, h, q, kv: cube[b][0][q][kv],
        lambda s, b, h, q, kv: cube[b, -1, q - 40, kv],
        lambda s, b, h, q, kv: cube[..., kv][b, :, q],
        lambda s, b, h, q, kv: cube[b, 0, ::-1][39 - q, kv],
        lambda s, b, h, q, kv: cube.transpose()[kv, q, 0, b],
        lambda s, b, h, q, kv: (cube[b, 0, q] * 1)[kv - 40],
        lambda s, b, h, q, kv: cube[b, 0, q, kv] * np.ones_like(cube[b, 0, q]).mean(),
        lambda s, b, h, q, kv: next(iter(cube[b, :, q, kv])),
    ):
        assert np.array_equal(traced(function, "score"), expected)


def test_new_numbers_and_lengths_keep_the_form():
    def make(cap, window, length):
        table = np.zeros(length)
        return lambda s, b, h, q, kv: np.where(q % length - kv < window, cap * np.tanh(s / cap) + table[kv], -math.inf)

    traces = [trace(make(*given), "score") for given in [(30.0, 0, 1000), (1.0, 4096, 4096), (2, 1, 70_000)]]
    assert len({form for form, _ in traces}) == 1
    assert list(traces[1][1].values())[1:] == [4096, 4096, 1.0, 1.0]
    assert traces[2][0].examples["score_array0"] == (70_000,)


def test_a_changed_capture_is_never_stale():
    gain, table, options = 1.0, np.zeros(40), {"shift": 0}

    def function(score, b, h, q_idx, kv_idx):
        return score * gain + table[0] + (2 * table)[kv_idx] + options["shift"]

    for step in range(3):
        np.testing.assert_allclose(traced(function, "score"), on_grid(function, SHAPE, SCORES))
        gain, options["shift"] = gain * 2, step + 1
        table += 1
        table = table[::-1] + np.arange(40)


def test_what_the_result_does_not_need_is_no_argument():
    def function(b, h, q_idx, kv_idx):
        _ = TABLE[q_idx] + 3
        return q_idx >= kv_idx

    assert trace(function, "mask") == trace(lambda b, h, q, kv: q >= kv, "mask")


def test_pytorchs_own_idioms():
    torch = pytest.importorskip("torch")
    from torch.nn.attention.flex_attention import and_masks, or_masks

    keep, embedding = torch.arange(40) % 3 > 0, torch.nn.Embedding(7, 2)
    limit, gain = torch.tensor([5]), torch.nn.Parameter(torch.tensor(0.5))
    mask = or_masks(
        and_masks(lambda b, h, q, kv: keep.to(q.device)[kv], lambda b, h, q, kv: limit < q),
        lambda b, h, q, kv: (limit - q == kv).to(torch.bool).to(q.device),
    )
    assert np.array_equal(traced(mask, "mask"), on_grid(mask, SHAPE, xp=torch))
    for function in (
        lambda s, b, h, q, kv: gain * s + 2 ** -h.float() + limit // (q + 1) + limit % (q + 1) + limit / (q + 1),
        lambda s, b, h, q, kv: s.masked_fill(q < kv, torch.finfo(torch.half).min) + gain.where(q > 3, s),
        lambda s, b, h, q, kv: torch.div(q - kv, 3, rounding_mode="trunc").to(s.dtype) + torch.fmod(q - kv, -4),
        lambda s, b, h, q, kv: torch.max(s, torch.tensor(0.0)).pow(1.5) + (q - kv).clamp(min=-2, max=3) + gain**s,
        lambda s, b, h, q, kv: embedding(q % 7).sum(-1) + torch.nn.functional.gelu(s, approximate="tanh"),
    ):
        eager = on_grid(function, SHAPE, torch.tensor(SCORES), torch).detach()
        np.testing.assert_allclose(traced(function, "score"), eager, rtol=1e-6, atol=1e-6)
    form, values = trace(lambda s, b, h, q, kv: gain * s + limit, "score")
    assert [(array.ndim, array.grad) for array in form.arrays] == [(0, True), (1, False)]
    assert values["score_array0"] is gain
    assert trace(lambda b, h, q, kv: limit < 2 * q, "mask")[0] == trace(lambda b, h, q, kv: q * 2 > limit, "mask")[0]


def test_tracing_does_not_import_pytorch():
    script = """import sys; from flashgen.spec.tracer import trace
trace(lambda b, h, q, kv: abs(q - kv) // 3 < 4, "mask"); assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
