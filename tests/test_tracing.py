"""A traced function gives what the code that it came from would give, or misses."""

import functools
import itertools
import math

import pytest

from flashgen.arithmetic import ceil_div, maximum, minimum, select, truncated
from flashgen.tracing import MISS, NeedsValue, Stage, Trace, computed, performer, settled


def traced(code, *examples):
    trace = Trace()
    names = [f"x{index}" for index in range(len(examples))]
    return trace.function(", ".join(names), code(*map(trace.read, names, examples, names)))


def arithmetic(a, b):
    clamped = minimum(maximum(a - b, -2), 3)
    return ceil_div(a, 4) * b, -a % 3, 2**b, abs(b - a), clamped, select((a > 2) & (b != 1), a, 7), truncated(a / 2)


def branching(a, b):
    return (max(a, b) if a else math.prod((b, b, 2))), (a + b).bit_length()


def test_arithmetic_leaves_no_guard():
    function = traced(arithmetic, 5, 3)
    for a, b in itertools.product(range(8), repeat=2):
        assert function(a, b) == arithmetic(a, b)


@pytest.mark.parametrize(("a", "b", "hits"), [(5, 3, 16), (0, 3, 2), (1, 1, 1)])
def test_a_branch_serves_only_the_inputs_that_take_it(a, b, hits):
    function = traced(branching, a, b)
    results = {inputs: function(*inputs) for inputs in itertools.product(range(8), repeat=2)}
    served = {inputs: result for inputs, result in results.items() if result is not MISS}
    assert served == {inputs: branching(*inputs) for inputs in served}
    assert (a, b) in served and hits <= len(served) < 32


def test_no_effect_happens_in_the_trace_or_before_a_miss():
    effects = []

    def code(a, b):
        performer(a)(effects.append, a)
        return computed(math.isqrt, a - 1), settled(b)

    function = traced(code, 5, 3)
    assert [function(5, 4), function(0, 3), effects] == [MISS, MISS, []]
    assert [function(10, 3), effects] == [(3, 3), [10]]


def test_a_staged_trace_does_once_what_depends_only_on_the_first_stage():
    trace, roots = Trace(staged=True), []
    size, address = trace.read("size", 9, stage=Stage.FIRST), trace.read("address", 16)
    root = computed(lambda n: roots.append(n) or math.isqrt(n), size)
    assert size > 3 and address > root
    first_stage = trace.function("size, address, state", address + root + trace.read("state", 0, stage=Stage.SECOND))
    assert [first_stage(3, 16, None), first_stage(25, 5, None)] == [MISS, MISS]
    roots.clear()
    second_stage = first_stage(25, 16, None)
    assert [second_stage(None, address, 100) for address in (5, 6, 7)] == [MISS, 111, 112]
    assert roots == [25]


@pytest.mark.parametrize("use", [int, float, str, "{}".format, range, functools.cache(abs), lambda n: math.gcd(n, 2)])
def test_a_value_cannot_leave_the_trace_unnoticed(use):
    with pytest.raises(NeedsValue) as needed:
        traced(lambda a, b, c: use(a + c), 1, 2, 3)
    assert needed.value.inputs == {"x0", "x2"}
