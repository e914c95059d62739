"""JAX's arrays on real hardware. Eager ones arrive through DLPack, and traced ones through XLA's FFI."""

import functools
import os

import numpy as np
import pytest

import flashgen
from flashgen.errors import ArgumentError
from tests.runtime import exact

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would keep three quarters of the GPU from other tests
jax = pytest.importorskip("jax", minversion="0.10")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]

SHAPE = (2, 100, 4, 64)
BUSY_STEPS = 20000  # long enough that a call on the wrong stream runs before its inputs exist


@pytest.fixture
def gpu():
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        pytest.skip("JAX sees no GPU")


def inputs(seed=0, dtype=np.float16):
    return [exact.normal(*SHAPE, dtype=dtype, seed=3 * seed + i) for i in range(3)]


def attend(*arrays):
    return flashgen.attention(*arrays, causal=True, return_lse=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (exact.BF16, 8 * 4e-3)])  # three bits fewer
def test_matches_float64(gpu, dtype, tolerance):
    arrays = inputs(dtype=dtype)
    results = attend(*jax.device_put(arrays, gpu))
    assert all(isinstance(result, jax.Array) and result.devices() == {gpu} for result in results)
    assert [result.dtype for result in results] == [dtype, np.float32]
    exact.assert_close(results, exact.batched(*arrays, causal=True), tolerance)


def test_each_result_has_memory_of_its_own(gpu):
    """A result starts as zeros from JAX, and is then overwritten."""
    cases = [inputs(seed) for seed in range(3)]
    results = [attend(*jax.device_put(arrays, gpu)) for arrays in cases]
    for found, arrays in zip(results, cases, strict=True):
        exact.assert_close(found, exact.batched(*arrays, causal=True))
    assert not np.asarray(jax.numpy.zeros(SHAPE, np.float16, device=gpu)).any()


def test_late_inputs_are_waited_for_and_jax_can_go_on_at_once(gpu):
    @jax.jit
    def rolled(array, steps):
        return jax.lax.fori_loop(0, steps, lambda _, rows: jax.numpy.roll(rows, 1, 1), array)

    for steps in (0, BUSY_STEPS + 1):  # the first round compiles
        arrays = inputs(steps)
        q, k, v = jax.device_put(arrays, gpu)
        negated = [-result for result in attend(rolled(q, steps), k, v)]
        expected = exact.batched(np.roll(arrays[0], steps, 1), *arrays[1:], causal=True)
        exact.assert_close(negated, [-result for result in expected])


def test_gradients_match_float64(gpu):
    arrays, dout = inputs(), inputs(1)[0]
    given = jax.device_put(arrays, gpu)
    gradients = flashgen.attention_backward(jax.device_put(dout, gpu), *given, *attend(*given), causal=True)
    each = [exact.gradients(*rows, causal=True)[:3] for rows in zip(dout, *arrays, strict=True)]
    exact.assert_close(gradients[:3], [np.stack(parts) for parts in zip(*each, strict=True)])


def test_an_array_is_never_written(gpu):
    q, k, v, out = jax.device_put([*inputs(), np.zeros(SHAPE, np.float16)], gpu)
    with pytest.raises(ArgumentError, match="out is read-only"):
        flashgen.attention(q, k, v, out=out)
    with pytest.raises(ArgumentError, match="out= is not served"):
        jax.jit(flashgen.attention)(q, k, v, out=out)


def test_jit_of_vmap_of_grad_matches_dot_product_attention(gpu):
    """The backward pass takes scratch from XLA's allocator."""

    def gradients(attention, *arrays):
        loss = jax.grad(lambda q, k, v, dout: (attention(q, k, v) * dout).sum(dtype=np.float32), (0, 1, 2))
        return jax.jit(jax.vmap(loss))(*jax.device_put([array[:, None] for array in arrays], gpu))

    arrays = *inputs(), inputs(1)[0]
    with jax.default_matmul_precision("highest"):
        other = functools.partial(jax.nn.dot_product_attention, is_causal=True)
        expected = gradients(other, *(array.astype(np.float32) for array in arrays))
    exact.assert_close(gradients(functools.partial(flashgen.attention, causal=True), *arrays), expected)


def test_a_traced_call_is_in_the_order_of_xlas_stream_on_every_gpu(gpu):
    @jax.jit
    def program(q, k, v, steps):
        late = jax.lax.fori_loop(0, steps, lambda _, rows: jax.numpy.roll(rows, 1, 1), q)
        return [-result for result in attend(late, k, v)]

    for device in jax.devices("cuda")[:2]:
        for steps in (0, BUSY_STEPS + 1):
            arrays = inputs(steps)
            expected = exact.batched(np.roll(arrays[0], steps, 1), *arrays[1:], causal=True)
            exact.assert_close(program(*jax.device_put(arrays, device), steps), [-result for result in expected])
