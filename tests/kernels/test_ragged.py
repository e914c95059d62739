"""Ragged batches, caches and splits, and what happens when the lengths on the device are wrong."""

import numpy as np
import pytest

from flashgen.kernels import Call, kernel_strides
from tests.kernels.features import (
    BLOCK_N,
    DIM,
    GROUP,
    RAGGED,
    SPLITS,
    problem_with,
    small_kernel,
    small_variant,
    with_features,
)
from tests.kernels.plain import assert_close, normal, plain_attention
from tests.kernels.scenes import Scene
from tests.kernels.targets import build

GARBAGE = [-(2**31), -(2**30), -7, -1, 0, 1, 19, 40, 41, 1000, 2**30, 2**31 - 1]


def ragged(feature, lengths, **fields):
    return Scene(problem_with(feature, *np.max(lengths, axis=0), batch=len(lengths), **fields), lengths)


@with_features("varlen", "paged_varlen")
def test_a_sequence_may_have_no_queries_or_no_keys(target, feature):
    scene = ragged(feature, [(2, 3), (2, 0), (0, 3), (0, 0), (1, 0), (3, BLOCK_N + 1)])
    scene.k[2][:] = scene.v[2][:] = np.nan
    kernel = small_kernel(target, scene.problem)
    out, lse = scene.check(kernel, sm_margin=small_variant(target, scene.problem).gpu.sms - 2)[1]
    assert not out.any()
    assert (lse == -np.inf).all()


@with_features("varlen")
def test_a_batch_may_have_no_keys_at_all(target, feature):
    scene = Scene(problem_with(feature, 2, 5, batch=2), [(2, 0), (1, 0)])
    assert not any(out.any() for out, _ in scene.check(small_kernel(target, scene.problem)))


@with_features("varlen")
def test_nan_in_one_sequence_reaches_neither_neighbour(target, feature):
    scene = ragged(feature, [(3, 5), (2, 7), (3, 5)])
    scene.q[1][:] = scene.k[1][:] = scene.v[1][:] = np.nan
    results = scene.run(small_kernel(target, scene.problem))
    assert np.isnan(results[1][0]).all()
    for b in 0, 2:
        assert_close(results[b], scene.exact(b))


@with_features("kvcache", "paged_kvcache")
def test_nan_in_unused_slots_is_not_read(target, feature):
    scene = ragged(feature, [(1, 1), (1, 3)])
    scene.q[0][:] = scene.q[1][:] = 0.5
    out, _ = scene.check(small_kernel(target, scene.problem))[0]
    np.testing.assert_array_equal(out, np.repeat(scene.v[0], GROUP, axis=1))


@with_features("kvcache", "paged_kvcache")
def test_splits_that_are_all_or_mostly_empty_merge_without_nan(target, feature, blocks):
    scene = ragged(feature, [(1, 0), (1, 1), (1, SPLITS * BLOCK_N)])
    out, lse = scene.check(small_kernel(target, scene.problem))[0]
    assert len(blocks) == 3 * SPLITS
    assert not out.any()
    assert (lse == -np.inf).all()


def launch(target, problem, tensors, tables, pins=None, **call):
    """O and the LSE, with no check on the host. Each buffer is an allocation that ends where it does."""
    variant, device, (q, k, v) = small_variant(target, problem, **pins or {}), target.device(), tensors
    lse = np.zeros(q.shape[:-1], np.float32)
    arrays = {"q": q, "k": k, "v": v, "out": np.zeros_like(q), "lse": lse}
    arrays |= {name: np.array(values, np.int32) for name, values in tables.items()}
    strides = {name: [step // array.itemsize for step in array.strides] for name, array in arrays.items()}
    schedule = variant.schedule(problem, Call(kernel_strides(problem.spec, strides), **call))
    addresses = [device.allocate(array.nbytes) for array in arrays.values()]
    for address, array in zip(addresses, arrays.values(), strict=True):
        device.upload(address, array)
    run = schedule.bind(lambda launch: device.bind(build(variant), launch), list(arrays))
    run(0, device.allocate(schedule.scratch_bytes), *addresses)
    after = {name: np.empty_like(array) for name, array in arrays.items()}
    for address, array in zip(addresses, after.values(), strict=True):
        device.download(address, array)
    assert all(np.array_equal(after[name], arrays[name]) for name in arrays.keys() - {"out", "lse"})
    return after["out"], after["lse"]


@with_features(*RAGGED)
@pytest.mark.parametrize("seed", range(8))
def test_garbage_on_the_device_takes_no_access_outside_the_buffers(target, feature, seed):
    """The emulator reports a stray access or a hang, and memory that nothing has written is NaN."""
    random, batch, rows, keys = np.random.default_rng(seed), 4, 41, 40
    problem = problem_with(feature, rows if "varlen" in feature else 2, keys, batch=batch)
    q, k, v = normal(
        problem.seqlen_q, keys, head_dim=DIM, batch=1 if problem.varlen else batch, heads=GROUP, kv_heads=1
    )
    tables, call = {}, {"capacity": keys, "total_q": rows, "appended": seed % 2}
    if problem.varlen:
        tables = {name: random.choice(GARBAGE, batch + 1) for name in ("cu_seqlens_q", "cu_seqlens_k")}
        if seed >= 4:  # so that every sequence has queries, and its keys are read
            tables["cu_seqlens_q"] = [0, 1, 3, 30, rows]
    if problem.kvcache or seed % 2:
        tables["seqused_k"] = random.choice(GARBAGE, batch)
    if problem.page_size:
        k, v = (x.reshape(-1, problem.page_size, 1, DIM) for x in (k, v))
        tables["block_table"] = random.choice([*GARBAGE, len(k) - 1, len(k)], (batch, keys // problem.page_size))
        call["pages"] = len(k)
    out, lse = launch(target, problem, (q, k, v), tables, **call)
    assert np.isfinite(out).all()
    assert not np.isnan(lse).any()


@with_features("paged_kvcache")
def test_a_length_is_clamped_and_a_page_that_does_not_exist_reads_as_zeros(target, feature):
    problem = problem_with(feature, 1, 15, batch=2)
    q, k, v = normal(1, 15, head_dim=DIM, batch=2, heads=GROUP, kv_heads=1)
    pages = [x.reshape(6, 5, 1, DIM) for x in (k, v)]
    tables = {"seqused_k": [2**31 - 1, -1], "block_table": [[0, 6, 2], [3, 4, 5]]}
    out, lse = launch(target, problem, (q, *pages), tables, capacity=15, pages=6)
    k[0, 5:10] = v[0, 5:10] = 0
    assert_close((out[:1], lse[:1].reshape(1, GROUP, 1)), plain_attention(q[:1], k[:1], v[:1]))
    assert not out[1].any()
    assert (lse[1] == -np.inf).all()


@with_features("kvcache")
@pytest.mark.parametrize("size", [256, 2048, 32768])
def test_huge_tied_scores_weigh_every_key_alike_across_uneven_splits(target, feature, size):
    """Beside such a maximum, the logarithm of a split's sum of weights would be rounded away."""
    keys = 3 * BLOCK_N + 1  # the last split has one
    problem = problem_with(feature, 1, keys)
    q, k = np.full((1, 1, GROUP, DIM), size, np.float16), np.full((1, keys, 1, DIM), size, np.float16)
    v = np.zeros_like(k)
    v[:, -1] = keys
    np.testing.assert_array_equal(small_kernel(target, problem)(q, k, v), 1)


@with_features("sinks")
def test_a_sink_that_ties_with_huge_scores_takes_one_share(target, feature):
    q, k, v = np.zeros((3, 1, 3, 1, DIM), np.float16)
    q[..., 0], k[..., 0], v[...] = 2**12, 2**12, 4
    problem = problem_with(feature, 3, 3, mask="bias")
    options = {"scale": 1.0, "sinks": [2.0**24], "mask": np.zeros((3, 3), np.float32)}
    np.testing.assert_array_equal(small_kernel(target, problem)(q, k, v, **options), 3)
