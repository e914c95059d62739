"""Float atomics and bulk copies with no tensor map, against the PTX manual."""

import numpy as np
import pytest

from flashgen.emulator import Hazard
from tests.emulator.harness import cuda, evaluate, launch
from tests.emulator.hopper import hopper

TINY = float(np.finfo(np.float32).tiny)
# What is there, what is added, and the sum.
SUMS = np.array(
    [
        (1, 2.0**-24, 1),  # a tie goes to even
        (1 + 2.0**-23, 2.0**-24, 1 + 2.0**-22),
        (TINY / 2, TINY, TINY),  # a subnormal input, result or both is a zero of its sign
        (TINY, TINY / 2, TINY),
        (-1.5 * TINY, TINY, -0.0),
        (-TINY / 2, -TINY / 2, -0.0),
        (np.inf, 1, np.inf),
        (3e38, 3e38, np.inf),
    ],
    np.float32,
)
ADDS = {
    "red": 'PTX("red.global.add.f32 [%0], %1;", "l"(sums + t), "f"(x[t]));',
    "generic": 'PTX("red.relaxed.gpu.add.f32 [%0], %1;", "l"(sums + t), "f"(x[t]));',
    "atom": "atomicAdd(sums + t, x[t]);",
    "v2": 'if (t % 2 == 0) PTX("red.global.add.v2.f32 [%0], {%1, %2};", "l"(sums + t), "f"(x[t]), "f"(x[t + 1]));',
    "v4": 'if (t % 4 == 0) PTX("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};",'
    '"l"(sums + t), "f"(x[t]), "f"(x[t + 1]), "f"(x[t + 2]), "f"(x[t + 3]));',
    "bulk": "s[t] = __float_as_int(x[t]); proxy(); __syncthreads(); if (!t) { add_bytes(sums, tile, 32); stored(); }",
}


def on_hopper(parameters, body, *values, **shape):
    launch(hopper(parameters, body), *values, gpu="h100", shared_bytes=1024, **shape)


@pytest.mark.parametrize("form", ADDS)
def test_a_float_add_rounds_to_even_and_flushes(form):
    sums, addends, expected = SUMS.T.copy()
    on_hopper("float* sums, const float* x", ADDS[form], sums, addends, threads=8)
    assert sums.tobytes() == expected.tobytes()


def test_adds_to_one_place_take_turns():
    random = np.random.default_rng(0)
    places, addends = random.geometric(0.2, 192).astype(np.int32), random.normal(size=192).astype(np.float32)
    sums, found = np.zeros((2, 192), np.float32)
    body = "const int i = 64 * blockIdx.x + t; found[i] = atomicAdd(sums + places[i], x[i]);"
    program = cuda("float* sums, float* found, const int* places, const float* x", body)
    launch(program, sums, found, places, addends, blocks=3, threads=64)
    expected = np.zeros_like(sums)
    for place, addend, old in zip(places, addends, found, strict=True):
        assert old == expected[place]
        expected[place] += addend
    np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("red.release.gpu.global.max.s32 [a_at], b", [1, 5]),
        ("red.global.max.u32 [a_at], b", [-1, 5]),
        ("red.global.min.s32 [a_at], b", [-1, 3]),
        ("atom.global.cas.b32 d, [a_at], 5, b", [-1, 3]),
        ("st.release.gpu.global.s32 [a_at], b", [1, 3]),
    ],
)
def test_integer_updates(instruction, expected):
    old, operand = np.int32([-1, 5]), np.int32([1, 3])
    read_back = "fence.acq_rel.gpu; nanosleep.u32 9; ld.acquire.gpu.global.s32 d, [a_at]"
    assert evaluate(f"{instruction}; {read_back}", np.int32, old, operand).tolist() == expected


def test_a_vector_add_is_aligned_as_a_whole():
    with pytest.raises(Hazard, match="misaligned: an access of 16 bytes"):
        on_hopper("float* sums", 'PTX("red.global.add.v4.f32 [%0], {%1, %1, %1, %1};", "l"(sums + 2), "f"(1.f));', SUMS)


def test_a_bulk_add_lands_at_the_wait_that_covers_it_or_at_the_exit():
    body = """volatile float* seen = sums;
    for (int i = 0; i < 4; ++i) s[i] = __float_as_int(1 << i);
    proxy(); add_bytes(sums, tile, 16); add_bytes(sums, tile, 16);
    stored(); out[0] = seen[0];
    BARE("cp.async.bulk.wait_group 1;"); out[1] = seen[0];
    BARE("cp.async.bulk.wait_group 0;"); out[2] = seen[0];
    add_bytes(sums, tile, 16); stored(); out[3] = seen[0];"""
    sums, out = np.zeros((2, 4), np.float32)
    on_hopper("float* sums, float* out", body, sums, out, threads=1)
    assert (out.tolist(), sums.tolist()) == ([0, 1, 2, 2], [3, 6, 12, 24])


# `x` and `sums` have 64 floats, the barrier `a` counts one arrival, and `FLAW` is 1 or 0.
SETUP = "const u32 a = tile + 512; if (t == 0) init(a, 1); __syncthreads();"
FILL = "s[t] = __float_as_int(x[t]);"
ADD = "if (t == 0) { add_bytes(sums, tile, 256); stored(); }"


def fetch(to="tile", start="x", nbytes="256", wait="wait(a, 0);"):
    return f"if (t == 0) {{ expect(a, 256); load_bytes({to}, {start}, {nbytes}, a); }} {wait} sums[t] = ((float*)s)[t];"


def add(start="sums", source="tile", nbytes="256"):
    return f"{FILL} proxy(); __syncthreads(); if (t == 0) {{ add_bytes({start}, {source}, {nbytes}); stored(); }}"


FLAWS = {
    "a read before the load's wait": ("in-flight", fetch(wait="if (!FLAW) wait(a, 0);")),
    "a load of too few bytes": ("deadlock", fetch(nbytes="256 - 16 * FLAW")),
    "a load over an unfenced write": ("fence", f"{FILL} if (!FLAW) proxy(); __syncthreads(); {fetch()}"),
    "a load of a ragged size": ("misaligned", fetch(nbytes="256 - 4 * FLAW")),
    "a load from a ragged address": ("misaligned", fetch(start="x + FLAW", nbytes="256 - 16 * FLAW")),
    "a load to a ragged address": ("misaligned", fetch(to="tile + 8 * FLAW")),
    "a load past the array": ("out-of-bounds", fetch(start="x + 4 * FLAW")),
    "a load of a negative size": ("out-of-bounds", fetch(nbytes="256 - 512 * FLAW")),
    "an add with no barrier": ("race", f"{FILL} proxy(); if (!FLAW) __syncthreads(); {ADD}"),
    "an add with the fence for global memory": (
        "fence",
        f'{FILL} if (FLAW) BARE("fence.proxy.async.global;"); else BARE("fence.proxy.async;"); __syncthreads(); {ADD}',
    ),
    "a write under an add": ("in-flight", f"{add()} if (!FLAW) __syncthreads(); s[t] = 0;"),
    "an exit under an add": ("in-flight", add().replace("stored();", "if (!FLAW) stored();")),
    "an add past the array": ("out-of-bounds", add(start="sums + 4 * FLAW")),
    "an add from past shared memory": ("out-of-bounds", add(source="tile + 784 * FLAW")),
    "an add to a ragged address": ("misaligned", add(start="sums + FLAW", nbytes="256 - 16 * FLAW")),
}


@pytest.mark.parametrize("name", FLAWS)
def test_a_flawed_bulk_copy_is_reported_and_its_twin_passes(name):
    (kind, body), parameters = FLAWS[name], "float* sums, const float* x, int FLAW"
    sums, x = np.zeros(64, np.float32), np.arange(64, dtype=np.float32)
    on_hopper(parameters, f"{SETUP}\n{body}", sums, x, 0, threads=64)
    np.testing.assert_array_equal(sums, x)
    with pytest.raises(Hazard) as caught:
        on_hopper(parameters, f"{SETUP}\n{body}", sums, x, 1, threads=64)
    assert caught.value.kind == kind and caught.value.line, caught.value
