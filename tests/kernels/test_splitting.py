"""Packed heads and split keys outside a KV cache, an fp32 output, and batch invariance."""

from dataclasses import replace

import numpy as np
import pytest

import flashgen
from flashgen.checking.correctness import check_cases
from flashgen.emulator import Program, Stats
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.kernels.variant import BALANCED_SPLITS
from flashgen.problem import Problem
from tests.kernels.features import (
    BLOCK_N,
    DIM,
    EVERY_TARGET,
    GROUP,
    QUICK_TARGETS,
    problem_with,
    small_kernel,
    small_variant,
)
from tests.kernels.plain import assert_close, normal
from tests.kernels.scenes import Scene, offsets
from tests.kernels.targets import BLACKWELL, HOPPER, Target, build, on
from tests.kernels.test_ragged import GARBAGE, launch
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, read, upload, using
from tests.standin.machine import contexts

ADA = Target("rtx4090", "mma")
BALANCED = {"splits": 128}
FEW_QUERIES = {"pack_gqa": True, "splits": 4}
on_tensor_cores = on(BLACKWELL, HOPPER, ADA)


def mixed(lengths, **fields):
    """A scene of the one balanced class that most of these tests share."""
    fields = {"batch": len(lengths), "sinks": True, "causal": True, **fields}
    return Scene(problem_with("varlen", *np.max(lengths, axis=0), **fields), lengths)


@on_tensor_cores
@pytest.mark.parametrize("mask_axes", ["bk", "hk", "bhqk"])
def test_a_dense_call_packs_heads_and_splits_keys_under_any_mask(target, mask_axes):
    problem = problem_with(
        "bool", 3, 5 * BLOCK_N - 1, batch=2, heads=2 * GROUP, kv_heads=2, sinks=True, out_dtype="fp32"
    )
    Scene(problem, mask_axes=mask_axes).check(small_kernel(target, problem, **FEW_QUERIES))


@on_tensor_cores
def test_a_balanced_batch_is_right_with_many_splits(target):
    scene = mixed([(1, 70 * BLOCK_N + 5), (0, 9), (45, 3 * BLOCK_N), (2, 0), (1, 1)])
    scene.check(small_kernel(target, scene.problem, **BALANCED))


@on_tensor_cores
def test_a_balanced_cache_passes_the_check(target):
    variant = small_variant(target, problem_with("paged_kvcache", sinks=True, window=(9, 9)), splits=BALANCED_SPLITS)
    assert variant.balances and variant.split_counts == [BALANCED_SPLITS]
    assert check_cases(target.device(), variant, build(variant), "short") <= 1


@pytest.mark.slow
@pytest.mark.parametrize("sms", [2, 128])
def test_a_balanced_batch_is_right_with_more_tiles_than_its_list_has_threads(sms):
    scene = mixed([(1, 1 + i % 3) if i % 50 else (2, 9 * BLOCK_N) for i in range(300)])
    scene.check(small_kernel(ADA, scene.problem, **BALANCED), sm_margin=128 - sms)


@on_tensor_cores
@pytest.mark.parametrize("size", [256, 32768])
def test_huge_tied_scores_weigh_every_key_alike_in_a_balanced_batch(target, size):
    keys = 4 * BLOCK_N + 1  # the last split has one
    scene = mixed([(1, keys)])
    scene.q[0][:] = scene.k[0][:] = size
    scene.v[0][:] = np.where(np.arange(keys) == keys - 1, keys, 0)[:, None, None]
    np.testing.assert_array_equal(scene.run(small_kernel(target, scene.problem, **BALANCED))[0][0], 1)


@pytest.mark.parametrize("seed", range(4))
def test_offsets_that_overlap_do_not_overfill_the_scratch(seed):
    """The emulator reports an access past the scratch."""
    rows, keys, random = 6, 8 * BLOCK_N, np.random.default_rng(seed)
    problem = problem_with("varlen", rows, keys, batch=7, sinks=True, causal=True)
    q, k, v = normal(rows, keys, head_dim=DIM, heads=GROUP, kv_heads=1)
    tables = {"cu_seqlens_q": [0, rows] * 4, "cu_seqlens_k": [0, keys] * 4, "sinks": [0] * GROUP}
    if seed:
        tables[("cu_seqlens_q", "cu_seqlens_k")[seed % 2]] = random.choice(GARBAGE, 8)
    out, _ = launch(ADA, problem, (q, k, v), tables, BALANCED, capacity=keys, total_q=rows)
    assert np.isfinite(out).all()


@on_standin(gpu="h100")
def test_a_balanced_graph_replays_as_the_lengths_change():
    scenes = [mixed(lengths) for lengths in ([(1, 250), (4, 30), (1, 20)], [(5, 5), (0, 95), (1, 200)])]
    scenes[1].options = scenes[0].options
    arrays = [[*map(np.concatenate, (s.q, s.k, s.v)), offsets(map(len, s.q)), offsets(map(len, s.k))] for s in scenes]
    problem = replace(scenes[0].problem, seqlen_q=6, seqlen_k=300)
    kernel = flashgen.load(problem, config=small_variant(HOPPER, problem, **BALANCED).config)
    with using(new_stream()) as stream:
        given = upload(install_doubles()["torch"], [*arrays[0], scenes[0].options["sinks"]])
        with capturing(stream) as replay:
            results = kernel(*given[:5], sinks=given[5], causal=True, return_lse=True)
        assert contexts()[0].launched == ["schedule_tiles", "attention_forward", "combine_splits"]
        assert contexts()[0].dependents == ["attention_forward", "combine_splits"]
        for scene, values in zip(scenes, arrays, strict=True):
            for array, value in zip(given, values, strict=False):
                array.assign(value)
            replay()
            outs, lses = zip(*map(scene.exact, range(3)), strict=True)
            assert_close([*map(read, results)], (np.concatenate(outs), np.concatenate(lses, axis=1)))


@pytest.mark.slow
@pytest.mark.parametrize("target", EVERY_TARGET, ids=str)
def test_each_gpu_passes_the_check_with_packed_heads_and_split_keys(target):
    """The targets take turns with the classes."""
    classes = [
        (problem_with("bias", heads=GROUP, alibi=True, causal=True), FEW_QUERIES),
        (problem_with("paged_varlen", window=(9, 9), out_dtype="fp32"), BALANCED),
        (problem_with("kvcache", sinks=True, batch_invariant=True), {"splits": 16}),
    ]
    turn = EVERY_TARGET.index(target)
    for problem, pins in classes if target in (BLACKWELL, HOPPER) else [classes[(turn + turn // 3) % 3]]:
        variant = small_variant(target, problem, **pins)
        assert check_cases(target.device(), variant, build(variant), "short") <= 1


@on(BLACKWELL, *QUICK_TARGETS)
def test_an_fp32_output_is_not_rounded(target):
    """Every weight is 1, so the output is a mean of values, which fp16 cannot hold."""
    q, k, v = np.zeros((3, 1, 2, 1, DIM), np.float16)
    v[:, 0], v[:, 1] = 1024, 2**-10 * np.arange(DIM)
    kernel = small_kernel(target, Problem(heads=1, seqlen_q=2, head_dim=DIM, out_dtype="fp32"))
    means = [512 + 2**-11 * np.arange(DIM)] * 2
    np.testing.assert_allclose(kernel(q, k, v, out_dtype="fp32")[0, :, 0], means, 2**-22)  # the division is approximate


# Batch invariance


@pytest.mark.parametrize("layout", [{}, {"varlen": True}, {"kvcache": True, "page_size": 16}], ids=str)
def test_an_invariant_config_ignores_the_batch_and_the_bounds(layout):
    one = Problem(heads=12, kv_heads=4, seqlen_q=2, seqlen_k=2000, head_dim=64, batch_invariant=True, **layout)
    many = replace(one, batch=500, seqlen_q=9000 if one.varlen else 2, seqlen_k=2**17 if layout else 2000)
    pins = {"stages": 2, "lazy_rescale": True}
    assert one.bucket == many.bucket == one.rounded_up().bucket
    assert variants(one, GPUS["a100"], pins) == variants(many, GPUS["a100"], pins)
    assert variants(one, GPUS["a100"], pins)[0].splits > 1


@pytest.mark.parametrize(
    ("gpu", "feature"),
    [
        ("h100", "varlen"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (("h100", "paged_kvcache"), ("a100", "paged_varlen"), ("rtx4090", "sinks"), ("t4", "kvcache"))
        ),
        *(pytest.param("b200", feature, marks=pytest.mark.slow) for feature in ("varlen", "paged_kvcache")),
    ],
)
def test_a_sequence_has_the_same_bits_in_any_batch(gpu, feature, monkeypatch):
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
    problem = problem_with(feature, 1, 2500, batch=3, heads=GROUP, causal=True, out_dtype="fp32")
    lengths = [(1, 2500), (1, 300), (1, 2500)] if problem.spec.ragged else None
    if problem.varlen:
        problem, lengths = replace(problem, seqlen_q=20), [(1, 2500), (20, 300), (2, 2100)]
    whole, options = Scene(problem, lengths), {"gpu": gpu, "batch_invariant": True}
    whole.q[1] *= 4  # it would raise its neighbour's maximum, if they shared a vote
    for b, results in enumerate(whole.check(**options)):
        alone = Scene(replace(problem, batch=1, seqlen_q=len(whole.q[b]), seqlen_k=len(whole.k[b])))
        alone.q, alone.k, alone.v, alone.options = [whole.q[b]], [whole.k[b]], [whole.v[b]], whole.options
        for found, wanted in zip(alone.run(**options)[0], results, strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.slow
@on_standin(gpu="a100")
def test_repeated_calls_with_lengths_on_the_device_balance_only_where_k_has_more_rows_than_q():
    Program.run = lambda *_, **__: Stats()  # only the launches matter, and this process is the test's own
    allocate = install_doubles()["torch"].allocate
    for maxima in {}, {"max_seqlen_q": 1100, "max_seqlen_k": 1100}:
        for step, more in enumerate([0] * 12 + [500] * 12 + [0, 500] * 3):
            q, k = allocate((1200 + step, 2, DIM), np.float16), allocate((1200 + step + more, 1, DIM), np.float16)
            ends = allocate((4,), np.int32)
            flashgen.attention_varlen(q, k, k, ends, ends, causal=True, **maxima)
            assert contexts()[0].launched[-1] == ("combine_splits" if more else "attention_forward")
