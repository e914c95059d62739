"""Fast paths and prepared calls with functions launch what the ordinary path would, whatever has changed."""

import functools
import gc
import itertools
import math
import operator
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import and_masks

from flashgen import attention, attention_backward, prepare
from flashgen.errors import ArgumentError
from flashgen.integrations.torch import calls
from flashgen.runtime import preparing, watching
from flashgen.runtime.dispatch import DISPATCHERS, BestKernel
from flashgen.spec.tracer import trace
from flashgen.tracing import MISS
from tests.integrations.test_torch_fast_paths import pretend_to_be_on_a_gpu
from tests.integrations.test_torch_graphs import Mirror
from tests.runtime import test_programmable as cases
from tests.runtime.cases import SHAPE, assert_same
from tests.standin import on_standin
from tests.standin.arrays import capturing, new_stream

FACTOR, TABLE = 0.5, torch.ones(2)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.limits = torch.nn.Parameter(torch.ones(2), requires_grad=False), {"left": [3]}

    def score_mod(self, score, b, h, q_idx, kv_idx):
        return torch.where(q_idx - kv_idx < self.limits["left"][0], score * self.table.to(h.device)[h], -math.inf)


def scaled(score, b, h, q_idx, kv_idx, extra=1.0):
    return score * FACTOR * extra


def changes():
    """Yields a function, whether a prepared call may skip its trace, and something that changes what it means."""
    table, layer, state = torch.ones(2), Layer(), SimpleNamespace(inner=SimpleNamespace(factor=1.0))
    numbers, counter = np.ones(1), itertools.count()

    def rebind():
        nonlocal table
        table = torch.ones(2)

    yield lambda s, b, h, q, kv: s * table[h], True, rebind
    yield lambda s, b, h, q, kv: np.tanh(s) * state.inner.factor, True, lambda: setattr(state.inner, "factor", 2.0)
    yield (
        lambda s, b, h, q, kv: s * state.inner.factor,
        True,
        lambda: setattr(state, "inner", SimpleNamespace(factor=3.0)),
    )
    yield lambda *given: scaled(*given), True, lambda: globals().update(FACTOR=FACTOR + 1)
    yield scaled, True, lambda: setattr(scaled, "__defaults__", (4.0,))
    yield (partial := functools.partial(scaled, extra=2.0)), True, lambda: partial.keywords.update(extra=3.0)
    yield layer.score_mod, True, lambda: layer.limits["left"].insert(0, 2)
    yield layer.score_mod, True, lambda: setattr(layer, "table", torch.nn.Parameter(torch.ones(2), requires_grad=False))
    table.gain = 1.0
    yield lambda s, b, h, q, kv: s * table[h] * table.gain, True, lambda: setattr(table, "gain", 2.0)
    yield lambda s, b, h, q, kv: s * table[h] * table[0].item(), False, lambda: table.add_(1)
    yield lambda s, b, h, q, kv: s * table[h] * (2.0 if table.sum() > 6 else 1.0), False, lambda: table.add_(9)
    yield lambda s, b, h, q, kv: s * numbers[0], False, lambda: numbers.fill(2)
    yield lambda s, b, h, q, kv: s * vars(state.inner)["factor"], False, lambda: setattr(state.inner, "factor", 5.0)
    yield (
        lambda s, b, h, q, kv: s * (1.0 + (next(counter) > 10**6)),
        False,
        lambda: sum(itertools.islice(counter, 10**6)),
    )
    yield lambda s, b, h, q, kv: s * random.random(), False, None


def launched(launches, call):
    launches.clear()
    call()
    return [*launches]


def ordinary(*arrays, **options):
    warm = DISPATCHERS["attention"]
    DISPATCHERS["attention"] = BestKernel(warm.function)
    watches, watching._WATCHES = watching._WATCHES, {}
    attention(*arrays, **options)
    watching._WATCHES = watches
    DISPATCHERS["attention"] = warm


def count_traces():
    traces = []
    watching.trace = lambda *given: traces.append(1) or trace(*given)
    return traces


@on_standin()
def test_no_fast_path_is_stale():
    launches, traces = pretend_to_be_on_a_gpu(), count_traces()
    q, k, v, out = torch.zeros(4, *SHAPE)
    checked, call = [], preparing._Template.call
    preparing._Template.call = lambda *given: checked.append(1) or call(*given)
    for function, is_watched, change in changes():
        options = {"score_mod": function, "out": out}
        prepared = functools.partial(prepare(attention, q, k, v, **options), q, k, v)
        warm = functools.partial(attention, q, k, v, **options)
        before = [launched(launches, warm) for _ in range(33)][-1]
        traces.clear()
        assert launched(launches, prepared) and len(traces) == (not is_watched)
        if change:
            plans = DISPATCHERS["attention"].plans_made
            change()
            expected = launched(launches, functools.partial(ordinary, q, k, v, **options))
            assert before != expected == launched(launches, prepared) == launched(launches, warm)
            assert DISPATCHERS["attention"].plans_made == plans
    assert not checked

    # Other functions, lists and lengths are served too, and the lists of other lengths are refused.
    def near(reach):
        return and_masks(lambda b, h, q_idx, kv_idx: q_idx - kv_idx < reach)

    def lists(reach, length=5):
        counts = {"kv_num_blocks": torch.ones(1, 1, 2).int(), "kv_indices": torch.zeros(1, 1, 2, 2).int()}
        return cases.lists([], [], **counts, seq_lengths=(length, 5), mask_mod=near(reach))

    first, second = lists(2), lists(3)
    scratch = {"out": out, "workspace": torch.zeros(2**16, dtype=torch.uint8)}
    prepared = prepare(attention, q, k, v, block_mask=first, dropout=0.0, **scratch)
    traces.clear()
    assert launched(launches, lambda: prepared(q, k, v)) and not traces
    expected = launched(launches, lambda: ordinary(q, k, v, block_mask=second, **scratch))
    assert launched(launches, lambda: prepared(q, k, v, block_mask=second)) == expected
    vars(first).update(vars(second))
    assert launched(launches, lambda: prepared(q, k, v)) == expected and not checked
    for wrong, message in ({"block_mask": lists(2, 6)}, "made for 6 queries"), ({"dropout": 0.5}, "dropout is 0.5"):
        with pytest.raises(ArgumentError, match=message):
            prepared(q, k, v, **wrong)


def test_a_watch_serves_fresh_closures_and_keeps_no_tensor(monkeypatch):
    traces = []
    monkeypatch.setattr(watching, "trace", lambda *given: traces.append(1) or trace(*given))

    def arguments(first, second, number):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score * number + first[h] / first.shape[0] + second[b]

        found, (graph, values) = watching.function_arguments("score_mod", score_mod, None), trace(score_mod, "score")
        assert found.pop("score_mod") == graph.without_gradients()
        assert all(
            found[name] is x or (type(x) is float and repr(found[name]) == repr(x)) for name, x in values.items()
        )
        assert found.keys() == values.keys()

    one, other = torch.ones(2, 2).unbind()
    arguments(one, other, 0.0)
    arguments(other, torch.zeros(2), 0.0)
    assert len(traces) == 1
    different = (one, one, 0.0), (one, other, -0.0), (one, other, 0), (torch.ones(3), other, 0.0), (one, one.int(), 0.0)
    for given in different * 4:
        arguments(*given)
    alive = weakref.ref(one)
    del one, different, given
    assert alive() is None


def shifted(n):
    return lambda s, b, h, q, kv: s + TABLE[h] * (kv - q - n) + torch.where(q + n > kv, 0.5, s)


def recursive(n):
    def score_mod(s, b, h, q, kv, again=True):
        return (score_mod(s, b, h, q, kv, False) if again else s) + (q + n)

    return score_mod


def with_helper(n):
    def helper(q):
        return q - n

    return lambda s, b, h, q, kv: s + helper(kv + n)


def with_pattern(n):
    def function(s, b, h, q, kv):
        match n:
            case int() if n > 8:
                return 2.0 * s + (q + n)
        return 3.0 * s + (q + n)

    return function


def with_handler(n):
    def function(s, b, h, q, kv):
        try:
            factor = (3.0, 3.0, 3.0, 3.0, 2.0)[n]
        except Exception:
            factor = 3.0
        return factor * s + (q + n)

    return function


def with_global(n):
    globals()["FACTOR"] = n / 4
    return scaled


@pytest.mark.parametrize(
    ("make", "skips"),
    [
        (shifted, True),
        (with_global, True),
        (recursive, False),
        (with_helper, False),
        (with_pattern, False),
        (with_handler, False),
        (lambda n, nine=9: lambda s, b, h, q, kv: (2.0 if n is nine else 3.0) * s + (q + n), False),
        (lambda n: lambda s, b, h, q, kv: len(f"{n}") * s + (q + n), False),
        (lambda n, form="%s": lambda s, b, h, q, kv: len(form % n) * s + (q + n), False),
        (lambda n: lambda s, b, h, q, kv: s + (q + n if n > 5 else q - n), False),
        (lambda n: lambda s, b, h, q, kv: s + (q + (2 * n + 1)), True),
        (lambda n, m=40: lambda s, b, h, q, kv: s + (q + (m - n) - -n) * (0.5 / n), True),
        (lambda n: lambda s, b, h, q, kv: s + (q + max(n - 1, 3)), False),
        (lambda n: lambda s, b, h, q, kv: s + q // (n + 1), False),  # a small divisor is compiled in
        (lambda n: lambda s, b, h, q, kv: s + (q + n) * 100, False),  # some would overflow 32 bits
        (lambda n: lambda s, b, h, q, kv: s / n, False),
    ],
)
def test_a_number_that_changes_is_traced_again_only_if_the_graph_may_depend_on_it(make, skips, monkeypatch):
    traces = []
    monkeypatch.setattr(watching, "trace", lambda *given: traces.append(1) or trace(*given))
    monkeypatch.setattr(watching, "_WATCHES", {})
    monkeypatch.setitem(globals(), "FACTOR", FACTOR)
    for step, n in enumerate([*range(1, 12), 2**24, 2**31 - 1, 2**40, -3, 1e300, math.inf, 2.5, True]):
        function = make(n)
        found, (graph, values) = watching.function_arguments("score_mod", function, None), trace(function, "score")
        assert repr(found) == repr({"score_mod": graph, **values})
        assert step != 10 or len(traces) == (2 if skips else 11)


def test_arithmetic_on_changing_numbers_gives_what_a_trace_would(monkeypatch):
    """The results change their signs, their sizes and their types, and some divide by 0."""

    def outcome(action):
        try:
            return repr(action())
        except ArgumentError as error:
            return str(error)

    def traced(function):
        graph, values = trace(function, "score")
        return {"score_mod": graph, **values}

    def make(m, n, apply):
        return lambda s, b, h, q, kv: s + (q + apply(m, n) - 2 * m)

    rng, numbers = random.Random(0), [*range(-4, 20), 0.5, -2.5, 1e30, 2**24, 2**31, True]
    for apply in operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod:
        monkeypatch.setattr(watching, "_WATCHES", {})
        for m, n in [(9, 2), (11, 3), *(rng.choices(numbers, k=2) for _ in range(60))]:
            function = make(m, n, apply)
            found = functools.partial(watching.function_arguments, "score_mod", function, None)
            assert outcome(found) == outcome(functools.partial(traced, function))


def test_a_number_whose_result_is_zero_is_watched_once_it_stays(monkeypatch):
    traces = []
    monkeypatch.setattr(watching, "trace", lambda *given: traces.append(1) or trace(*given))
    monkeypatch.setattr(watching, "_WATCHES", {})
    for n in 5, 32, 32, 32, 32:
        watching.function_arguments("score_mod", lambda s, b, h, q, kv: s + (q + n % 16), None)  # noqa: B023
    assert len(traces) == 2


def test_a_trace_tells_the_two_zeros_apart():
    for zero in 0.0, -0.0, 0.0:
        _, values = trace(lambda s, b, h, q, kv: s * zero, "score")  # noqa: B023
        assert [repr(value) for value in values.values()] == [repr(zero)]


def test_a_prepared_call_with_no_fast_path_keeps_no_captured_tensor():
    q, state = torch.zeros(1, 5, 2, 16, dtype=torch.float16), SimpleNamespace(gains=torch.ones(2))
    prepared = prepare(attention, q, q, q, score_mod=lambda s, b, h, q, kv: s * state.gains[h], device="emu:a100")
    first, state.gains = weakref.ref(state.gains), torch.ones(2)
    gc.collect()
    assert first() is None and callable(prepared)


def assignments():
    """Yields a function, and an assignment to something that it reaches."""
    table, limits, options, number = torch.ones(2), [1.0], {"gain": 1.0}, 1.0

    def change_number():
        nonlocal number
        number = 2.0

    def reads_itself(s, b, h, q, kv):
        return s * getattr_gain(reads_itself)

    def getattr_gain(function):
        return function.gain

    def swapped(s, b, h, q, kv):
        return s * 2.0

    reads_itself.gain, scope = 1.0, {}
    yield lambda s, b, h, q, kv: s * number, change_number
    yield lambda s, b, h, q, kv: s * sum(limits), lambda: limits.append(1.0)
    yield lambda s, b, h, q, kv: s * limits[0], lambda: limits.__setitem__(0, 3.0)
    yield lambda s, b, h, q, kv: s * options["gain"], lambda: options.update(gain=2.0)
    yield lambda s, b, h, q, kv: s * table[h], lambda: table.requires_grad_()
    yield reads_itself, lambda: setattr(reads_itself, "gain", 2.0)
    yield swapped, lambda: setattr(swapped, "__code__", (lambda s, b, h, q, kv: s * 3.0).__code__)
    yield eval("lambda s, b, h, q, kv: abs(s)", scope), lambda: scope.update(abs=torch.tanh)


def test_a_snapshot_ends_at_any_assignment(monkeypatch):
    monkeypatch.setattr(watching, "_WATCHES", {})
    for function, assign in assignments():
        expected = watching.function_arguments("score_mod", function, None)
        snapshot = watching.watches_for("score_mod", function).snapshot(function, None)
        assert repr(snapshot()) == repr(expected)
        assign()
        assert snapshot() is MISS


@on_standin()
def test_a_prepared_call_follows_a_tensor_that_changes_in_place():
    launches = pretend_to_be_on_a_gpu()
    q, k, v, out = torch.zeros(4, *SHAPE)
    scratch = {"out": out, "workspace": torch.zeros(2**16, dtype=torch.uint8)}
    for learned in False, True:
        table = torch.ones(4, requires_grad=learned)
        options = {"mask_mod": lambda b, h, q, kv, table=table: table[kv] * table.shape[0] > q, **scratch}
        prepared = functools.partial(prepare(attention, q, k, v, **options), q, k, v)
        for data in torch.ones(4), torch.ones(6), torch.ones(8)[::2], torch.ones(4).half():
            before, table.data = launched(launches, prepared), data
            expected = launched(launches, functools.partial(ordinary, q, k, v, **options))
            assert before != expected == launched(launches, prepared)


def test_a_changing_index_is_refused_once_it_leaves_its_array():
    def arguments(n):
        return watching.function_arguments("score_mod", lambda s, b, h, q, kv: s + table[h, n], None)

    table = torch.ones(2, 6)
    assert [arguments(n)["score_scalar0"] for n in range(1, 6)] == [1, 2, 3, 4, 5]
    with pytest.raises(ArgumentError, match="the index 6 is past"):
        arguments(6)


def test_watches_that_never_serve_a_call_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(watching, "_WATCHES", {})
    for factor in range(16):
        watching.function_arguments("score_mod", functools.partial(scaled, extra=factor + 0.5), None)
    assert [len(watches.newest_first) for watches in watching._WATCHES.values()] == [1]


@pytest.mark.slow
@on_standin()
def test_training_with_functions_and_dropout_has_fast_paths():
    pretend_to_be_on_a_gpu()
    q, k, v = torch.zeros(3, *SHAPE)
    table, bias, slow = torch.zeros(9, requires_grad=True), torch.zeros(5, 5, requires_grad=True), []
    call = calls.call_with_pytorch
    calls.call_with_pytorch = lambda *given: slow.append(1) or call(*given)
    for step in range(12):
        slow.clear()
        plans, factor = DISPATCHERS["attention_backward"].plans_made, step + 0.5
        options = {"score_mod": lambda s, b, h, q, kv, factor=factor: factor * s + table[q - kv], "mask": bias}
        out = attention(q, k, v, **options, dropout=0.1, device="cuda")
        assert [one.shape for one in torch.autograd.grad(out, (table, bias), q)] == [table.shape, bias.shape]
        assert factor in out.grad_fn.saved.options
    assert not slow and DISPATCHERS["attention_backward"].plans_made == plans


@pytest.mark.slow
@on_standin()
def test_a_replayed_graph_reads_its_seed_from_the_gpu():
    stream, draws, randint = new_stream(), [], torch.randint
    mirror, tensors = Mirror(stream), [torch.from_numpy(array).requires_grad_() for array in cases.QKV]
    torch.randint = lambda *given, **options: draws.append(randint(*given, **options)) or draws[-1]
    dout = torch.from_numpy(cases.DOUT)
    with capturing(stream) as replay:
        out = attention(*tensors, dropout=0.25)
        gradients = torch.autograd.grad(out, tensors, dout)
    for tensor in dout, *tensors:
        mirror.write(tensor, tensor.detach().numpy())
    for seed in 1, 2:  # on a GPU, the captured randint writes a new one in each replay
        mirror.write(*draws, np.array([seed]))
        replay()
        options = {"dropout": 0.25, "seed": seed, "device": "emu:a100"}
        results = attention(*cases.QKV, **options, return_lse=True)
        expected = results[0], *attention_backward(cases.DOUT, *cases.QKV, *results, **options)[:3]
        for found, wanted in zip((out, *gradients), expected, strict=True):
            assert_same(mirror.read(found).numpy(), wanted)
