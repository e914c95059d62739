"""The public calls under JAX's transformations. XLA's CPU runtime calls the handler, which runs the emulator."""

import functools
import importlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import flashgen
from flashgen import attention, attention_backward, attention_varlen, attention_with_kvcache, merge_states
from flashgen.errors import ArgumentError
from flashgen.spec.dropout import keep_mask
from tests.runtime import exact

jax.config.update("jax_num_cpu_devices", 2)
slow = pytest.mark.slow
normal = functools.partial(exact.normal, dtype=np.float32)
causal = functools.partial(attention, causal=True)
jax_causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)
ALL = 0, 1, 2


def inputs(*mapped, batch=2, dtype=np.float32):
    shapes = [(*mapped, batch, 5, heads, 16) for heads in (4, 2, 2)]
    return [jnp.asarray(normal(*shape, seed=seed), dtype) for seed, shape in enumerate(shapes)]


def reference(q, k, v, *, layout="bshd", mask=None, softcap=0, alibi_slopes=None, sinks=None, keep=1, **options):
    """Plain attention that JAX can differentiate. Queries and keys are equally many. `keep` multiplies the weights."""
    q, k, v = (x.astype(jnp.float32) if layout == "bhsd" else x.astype(jnp.float32).swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q @ k.swapaxes(2, 3) * options.get("scale", q.shape[-1] ** -0.5)
    _, _, row, key = indices = np.indices(logits.shape, np.int32)
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    logits -= 0 if alibi_slopes is None else alibi_slopes[..., None, None] * abs(row - key)
    logits = options.get("score_mod", lambda score, *_: score)(logits, *indices)
    if mask is not None:
        logits = jnp.where(mask, logits, -jnp.inf) if mask.dtype == bool else logits + mask
    left, right = options.get("window", (99, 99))
    visible = (row - left <= key) & (key <= row + (0 if options.get("causal") else right))
    logits = jnp.where(visible & options.get("mask_mod", lambda *_: True)(*indices), logits, -jnp.inf)
    lse = jax.nn.logsumexp(logits, -1)
    lse = lse if sinks is None else jnp.logaddexp(lse, sinks[:, None])
    out = jnp.exp(logits - lse[..., None]) * keep @ v
    out = out if layout == "bhsd" else out.swapaxes(1, 2)
    return (out, lse) if options.get("return_lse") else out


def loss_of(function):
    """Gives each element of each result a weight of its own."""

    def loss(*arrays):
        return sum((x * normal(*x.shape, seed=9)).sum() for x in jax.tree.leaves(function(*arrays)))

    return loss


def assert_close(actual, expected, tolerance=2e-5):
    exact.assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected), tolerance)


def assert_same_with_gradients(program, *arrays, own=attention, other=reference, tolerance=2e-5):
    """`program` takes an attention function and then the arrays."""

    def results(attend):
        function = functools.partial(program, attend)
        gradients = jax.grad(loss_of(function), range(len(arrays)))
        return jax.jit(lambda *arrays: (function(*arrays), gradients(*arrays)))(*arrays)

    found = results(own)
    assert [x.dtype for x in found[1]] == [x.dtype for x in arrays]
    assert_close(found, jax.tree.map(lambda x: np.asarray(x, float), results(other)), tolerance)


def layers(attend, q, k, v):
    return jax.lax.scan(lambda x, _: (jax.checkpoint(attend)(x, k, v) + x, None), q, length=2)[0]


PROGRAMS = {
    "plain": lambda attend, *arrays: attend(*arrays),
    "scan of checkpoint": layers,
    "vmap": lambda attend, *arrays: jax.vmap(attend, 2, 1)(*(jnp.stack([x, -x, x / 2], 2) for x in arrays)),
    "vmap of queries": lambda attend, q, k, v: jax.vmap(attend, (0, None, None))(jnp.stack([q, 2 * q]), k, v),
}


@pytest.mark.parametrize("program", [pytest.param(x, marks=[slow] * (x not in ("plain", "vmap"))) for x in PROGRAMS])
def test_jit_of_grad_matches_dot_product_attention(program):
    assert_same_with_gradients(PROGRAMS[program], *inputs(), own=causal, other=jax_causal)


def test_transformations_work_without_jit_and_on_some_arguments_only():
    q, k, v = inputs()
    found = jax.grad(loss_of(lambda k: causal(np.asarray(q), k, np.asarray(v))))(k)
    assert_close(found, jax.jit(jax.grad(loss_of(jax_causal), 1))(q, k, v))
    assert_close(jax.jit(lambda: causal(q, k, v))(), causal(q, k, v), 0)


def test_gradients_for_each_example_are_one_call():
    own, other = (jax.jit(jax.vmap(jax.grad(loss_of(attend), ALL))) for attend in (causal, jax_causal))
    assert "scan" not in str(own.trace(*inputs(3, batch=1)).jaxpr)
    assert_close(own(*inputs(3, batch=1)), other(*inputs(3, batch=1)))


def test_shard_map_sums_the_gradient_of_shared_keys():
    mesh, split = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), PartitionSpec("x")
    shared = PartitionSpec()

    def program(attend, q, k, v):
        return jax.shard_map(attend, mesh=mesh, in_specs=(split, shared, shared), out_specs=split)(q, k[:1], v[:1])

    assert_same_with_gradients(program, *inputs(), own=causal, other=jax_causal)


@slow
def test_arrays_that_xla_has_sharded_are_gathered():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    sharded = jax.device_put(inputs(), NamedSharding(mesh, PartitionSpec("x")))
    assert_close(*(jax.jit(jax.grad(loss_of(attend), ALL))(*sharded) for attend in (causal, jax_causal)))


def test_every_feature_and_the_lse_have_gradients():
    def program(attend, q, k, v, mask, alibi_slopes, sinks):
        options = {"layout": "bhsd", "window": (2, 1), "softcap": 3.0, "scale": 0.4, "return_lse": True}
        return attend(
            *(x.swapaxes(1, 2) for x in (q, k, v)), mask=mask, alibi_slopes=alibi_slopes, sinks=sinks, **options
        )

    assert_same_with_gradients(program, *inputs(), normal(4, 5, 5), normal(4) ** 2, normal(4, seed=1))


@slow
def test_functions_may_use_jax_numpy_and_capture_any_array():
    documents, weights = np.array([0, 0, 1, 1, 1], np.int64), np.linspace(1, 2, 4)

    def program(attend, q, k, v, table, gain):
        def score_mod(score, b, h, q_idx, kv_idx):
            return jnp.where(q_idx > 0, jnp.tanh(score) * gain, score) + jnp.exp(table)[h, kv_idx] * weights[h]

        def mask_mod(b, h, q_idx, kv_idx):
            return documents[q_idx] == documents[kv_idx]

        return attend(q, k, v, score_mod=score_mod, mask_mod=mask_mod)

    assert_same_with_gradients(program, *inputs(), normal(4, 5), np.float32(1.5))


def test_a_seed_may_be_traced_mapped_or_a_key():
    arrays = inputs()
    drop = functools.partial(attention, *arrays, dropout=0.5)
    traced, seeds = jax.jit(lambda seed: drop(seed=seed)), np.array([7, -7], np.int32)
    assert_close(list(jax.vmap(traced)(seeds)), [drop(seed=int(seed)) for seed in seeds], 0)
    assert_close(jax.jit(lambda q: attention(q, *arrays[1:], dropout=0.5, seed=2**40))(arrays[0]), drop(seed=2**40), 0)
    with jax.enable_x64():
        assert_close(traced(np.int64(-(2**40))), drop(seed=-(2**40)), 0)
    key = jax.random.key(1)
    assert_close([traced(key), traced(jax.random.key_data(key))], [drop(seed=key)] * 2, 0)
    assert not np.array_equal(traced(key), traced(jax.random.key(2)))


@slow
def test_dropout_has_the_same_mask_in_both_passes_and_for_each_mapped_call():
    keep = 2 * keep_mask(7, 0.5, *np.indices((2, 4, 5, 5)))
    own, other = functools.partial(attention, dropout=0.5, seed=7), functools.partial(reference, keep=keep)
    assert_same_with_gradients(PROGRAMS["vmap"], *inputs(), own=own, other=other)


def by_sequence(score, b, h, q_idx, kv_idx):
    return score * (b + 1)


# One call's options, the arguments that are mapped, and whether the forward and the backward pass are one call.
MAPPED = {
    "a mask for each sequence": ({"mask": (2, 1, 5, 5)}, "q k v mask", True, True),
    "a shared bias": ({"mask": (5, 5)}, "q k v", True, False),
    "a mask for each call": ({"mask": (5, 5)}, "q k v mask", False, False),
    "slopes for each call": ({"alibi_slopes": (4,)}, "q k v alibi_slopes", True, False),
    "shared slopes": ({"alibi_slopes": (2, 4)}, "q k v", True, True),
    "shared queries": ({}, "k v", True, True),
    "shared sinks": ({"sinks": (4,)}, "q k v", True, False),
    "sinks for each call": ({"sinks": (4,)}, "sinks", False, False),
    "a function of the sequence": ({"score_mod": by_sequence}, "q k v", False, False),
}


def mapped_case(case, attend):
    """Returns the mapped forward pass, the mapped gradients of every array, and their one argument."""
    options, mapped, *_ = MAPPED[case]
    shapes = {"q": (2, 5, 4, 16), "k": (2, 5, 2, 16), "v": (2, 5, 2, 16)} | options
    shapes = {name: shape for name, shape in shapes.items() if type(shape) is tuple}
    axes = {name: 0 if name in mapped.split() else None for name in shapes}
    arrays = {name: normal(*[3] * (axes[name] == 0), *shapes[name], seed=seed) for seed, name in enumerate(shapes)}

    def forward(arrays):
        return attend(**options | arrays)

    return jax.vmap(forward, (axes,)), jax.vmap(jax.grad(loss_of(forward)), (axes,)), arrays


@pytest.mark.parametrize("case", MAPPED)
def test_vmap_makes_one_call_where_it_can(case):
    *functions, arrays = mapped_case(case, attention)
    assert ["scan" not in str(jax.make_jaxpr(function)(arrays)) for function in functions] == [*MAPPED[case][2:]]


@slow
@pytest.mark.parametrize("case", MAPPED)
def test_vmap_gives_each_call_its_own_results(case):
    (*own, arrays), (*other, _) = mapped_case(case, attention), mapped_case(case, reference)
    assert_close(*([jax.jit(function)(arrays) for function in functions] for functions in (own, other)))


@slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_halves_with_an_unrounded_output_and_a_deterministic_bias(dtype):
    def program(attend, q, k, v, mask, sinks):
        return attend(q, k, v, mask=mask, sinks=sinks, out_dtype=jnp.float32, deterministic=True)

    arrays = *inputs(dtype=dtype), jnp.asarray(normal(5, 5), dtype), jnp.asarray(normal(4), dtype)
    assert jax.eval_shape(functools.partial(program, attention), *arrays).dtype == np.float32
    assert_same_with_gradients(program, *arrays, tolerance=8 * float(jnp.finfo(dtype).eps))


@slow
def test_bool_masks_and_block_masks():
    def near(b, h, q_idx, kv_idx):
        return abs(q_idx - kv_idx) < 2

    blocks, mask = flashgen.block_mask(near, None, None, 5, 5), near(0, 0, *np.indices((5, 5)))
    other = functools.partial(reference, mask=mask)
    for options in {"mask": np.broadcast_to(mask, (2, 4, 5, 5))}, {"block_mask": blocks}:
        own = functools.partial(attention, **options)
        assert_same_with_gradients(PROGRAMS["vmap"], *inputs(), own=own, other=other)


@slow
@pytest.mark.parametrize("offsets", [[0, 3, 10], jnp.array([0, 3, 10])], ids=["host", "JAX"])
def test_packed_sequences(offsets):
    def each(q, k, v):
        parts = [reference(q[None, a:b], k[None, a:b], v[None, a:b], return_lse=True) for a, b in ((0, 3), (3, 10))]
        return jnp.concatenate([out[0] for out, _ in parts]), jnp.concatenate([lse[0] for _, lse in parts], 1)

    own = functools.partial(attention_varlen, cu_seqlens_q=offsets, cu_seqlens_k=offsets, return_lse=True)
    packed = [x.reshape(10, *x.shape[2:]) for x in inputs()]
    assert_same_with_gradients(PROGRAMS["vmap"], *packed, own=own, other=each)


@slow
@pytest.mark.parametrize("page_size", [None, 4])
def test_decoding_from_a_cache(page_size):
    cache, q = exact.Cache([3, 9], page_size=page_size), exact.normal(3, 2, 1, 2, 16)

    def decode(q, lengths):
        return attention_with_kvcache(q, cache.k, cache.v, cache_seqlens=lengths, block_table=cache.table)

    found = jax.jit(jax.vmap(decode, (0, None)))(q, cache.lengths)
    exact.assert_close(found, [exact.batched(one, *cache.sequences())[0] for one in q])


@slow
def test_fp8_with_a_traced_descale():
    arrays, gpu = inputs(dtype=exact.FP8), {"device": "emu:h100"}
    found = jax.jit(lambda descale: attention(*arrays, k_descale=descale, v_descale=2.0, **gpu))(np.float32(0.5))
    expected = attention(*map(np.asarray, arrays), k_descale=np.full(1, 0.5, np.float32), v_descale=2.0, **gpu)
    assert found.dtype == jnp.bfloat16 and np.array_equal(found, expected)


@slow
def test_attention_backward_may_be_traced():
    def gradients(dout, *arrays):
        return attention_backward(dout, *arrays, *causal(*arrays, return_lse=True), causal=True)

    arrays = inputs()
    found = jax.jit(gradients)(normal(*arrays[0].shape, seed=9), *arrays)
    assert isinstance(found, flashgen.Gradients)
    assert_close(found, jax.jit(jax.grad(loss_of(jax_causal), ALL))(*arrays))


def test_added_gradients_leave_a_jit():
    def gradients(q, k, v, mask):
        return attention_backward(
            q, q, k, v, *attention(q, k, v, mask=mask, return_lse=True), mask=mask, bias_grad=True
        )

    found = jax.eval_shape(jax.jit(gradients), *inputs(), normal(5, 5))
    assert (found.dbias.shape, found.dk.shape, found.dsinks) == ((5, 5), (2, 5, 2, 16), None)


def test_empty_arrays():
    q, k, v = inputs()
    out, gradient = jax.jit(jax.value_and_grad(loss_of(attention)))(q, k[:, :0], v[:, :0])
    assert out == 0 and gradient.shape == q.shape and not gradient.any()
    assert jax.jit(attention)(q[:, :0], k, v).shape == (2, 0, 4, 16)


@pytest.mark.parametrize("layout", ["bshd", pytest.param("bhsd", marks=slow)])
def test_merged_parts_have_the_gradients_of_the_whole(layout):
    def merged(q, k, v, **options):
        outs, lses = zip(*(reference(q, k, v, mask=np.arange(5) % 2 == odd, **options) for odd in (0, 1)), strict=True)
        empty = jnp.full_like(outs[0], jnp.nan), jnp.full_like(lses[0], -jnp.inf)
        return merge_states([*outs, empty[0]], [*lses, empty[1]], layout=layout)

    arrays = [x.swapaxes(1, 2) if layout == "bhsd" else x for x in inputs()]
    assert_same_with_gradients(lambda attend, *x: attend(*x, layout=layout, return_lse=True), *arrays, own=merged)


def test_merging_parts_that_saw_no_key():
    out, lse = jax.jit(merge_states)([np.full((3, 2, 4), np.nan)] * 2, [np.full((2, 3), x) for x in (np.inf, -np.inf)])
    assert not out.any() and (lse == -np.inf).all()


def gradient_of(function):
    return jax.grad(lambda *arrays: function(*arrays).astype(jnp.float32).sum())


def explicitly_sharded(*arrays):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    return attention(*jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("x"))))


def with_symbolic_batch(*arrays):
    (batch,) = jax.export.symbolic_shape("batch")
    jax.eval_shape(attention, *(jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in arrays))


REFUSED = {
    "out= is not served": lambda q, k, v: attention(q, k, v, out=q),
    "stream= is not served": functools.partial(attention, stream=0),
    "workspace= is not served": functools.partial(attention, workspace=np.zeros(8, np.uint8)),
    "appending to k_cache": lambda q, k, v: attention_with_kvcache(q, k, v, k=k, v=v, cache_seqlens=0),
    "arrays are immutable": lambda q, k, v: flashgen.append_kv(k, v, k[0], v[0], [0, 1, 2, 3, 4]),
    "no forward-mode": lambda *arrays: jax.jvp(attention, arrays, arrays)[1],
    "jacfwd": jax.jacfwd(attention),
    "no double backward": gradient_of(gradient_of(attention)),
    "k_cache or block_table has no backward pass": gradient_of(attention_with_kvcache),
    "fp8 has no backward pass": gradient_of(lambda *arrays: attention(*(x.astype(exact.FP8) for x in arrays))),
    "scale is traced": lambda *arrays: attention(*arrays, scale=1 / jnp.sqrt(16)),
    "window is traced": lambda *arrays: attention(*arrays, window=(jnp.int32(1) + 1, 0)),
    "causal is traced": lambda q, k, v: attention(q, k, v, causal=q.any()),
    "return_lse is": lambda q, k, v: attention(q, k, v, return_lse=q.any()),
    "dropout is an array whose value": lambda q, k, v: attention(q, k, v, dropout=q.sum(), seed=0),
    "dropout needs a seed": functools.partial(attention, dropout=0.5),
    "pass one key, or one integer": lambda q, k, v: attention(q, k, v, dropout=0.5, seed=q.sum()),
    "only the last axis may differ": lambda q, k, v: attention(q, k, v[:, 1:]),
    "k is a list, not an array": lambda q, k, v: attention(q, [k], v),
    "v is None": lambda q, k, v: attention(q, k, None),
    "mask has dtype int32": lambda q, k, v: attention(q, k, v, mask=jnp.ones((5, 5), int)),
    "offsets start at 0": lambda q, k, v: attention_varlen(q[0], k[0], v[0], [1, 5], [0, 5]),
    r"test_jax.py.*`cumsum` cannot be traced": functools.partial(attention, score_mod=lambda x, *_: jnp.cumsum(x)),
    "q is traced by JAX, which a prepared call": lambda *arrays: flashgen.prepare(attention, *arrays),
    "like is traced by JAX": lambda q, k, v: flashgen.block_mask(lambda b, h, q, k: q >= k, 1, 1, 5, 5, like=q),
    "inside jax.shard_map": explicitly_sharded,
    "symbolic shape": with_symbolic_batch,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_traced_is_refused_by_name(message):
    with pytest.raises(ArgumentError, match=message):
        jax.jit(REFUSED[message]).lower(*inputs())


def test_an_older_jax_is_named(monkeypatch):
    package = importlib.import_module("flashgen.integrations.jax")
    monkeypatch.setattr(jax, "__version_info__", (0, 6, 2))
    with pytest.raises(ValueError, match=r"flashgen needs 0\.10 under jit"):
        importlib.reload(package)


def test_an_error_in_the_handler_reaches_the_caller(monkeypatch):
    q, k, v = (x[0] for x in inputs())
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"INVALID_ARGUMENT: flashgen.*cu_seqlens_q\[1\] is 9"):
        jax.jit(attention_varlen)(q, k, v, np.array([0, 9]), np.array([0, 5])).block_until_ready()
    monkeypatch.setenv("FLASHGEN_DEVICE", "nowhere")
    with pytest.raises(jax.errors.JaxRuntimeError, match="device 'nowhere' is not known"):
        jax.jit(causal)(*inputs()).block_until_ready()


SCRIPT = """
import sys, jax, numpy as np, flashgen
jax.monitoring.register_event_listener(lambda name, **_: name.endswith("cache_hits") and print("hit"))
q = np.random.default_rng(0).standard_normal((1, 5, 2, 16), np.float32)
for gain in map(float, sys.argv[1:]):
    attend = jax.jit(lambda q: flashgen.attention(q, q, q, score_mod=lambda score, *_: score * gain))
    np.testing.assert_allclose(attend(q), flashgen.attention(q * gain, q, q), atol=1e-5)
late = jax.jit(lambda x: attend(q + (x @ x @ x).mean() * 0))
for _ in range(5):  # the process must be able to end while these are queued
    late(np.ones((600, 600), np.float32))
assert "torch" not in sys.modules
"""


@slow
def test_another_process_may_take_the_executables_from_the_persistent_cache(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for gains, hits in (["2", "3"], 0), (["3", "2"], 3):
        command, variables = [sys.executable, "-c", SCRIPT, *gains], os.environ | settings | {"FLASHGEN_VERIFY": "1"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
        assert (done.returncode, done.stdout.count("hit"), done.stderr) == (0, hits, "")
