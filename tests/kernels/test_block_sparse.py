"""Block sparsity: the classes of tiles, their order, what is loaded, and the results beside other features."""

import itertools

import numpy as np
import pytest

from flashgen.checking.cases import cases
from flashgen.checking.correctness import check_cases
from flashgen.checking.layout import CaseBuffers
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.kernels import Call
from flashgen.problem import Problem
from tests.kernels.block_masks import evaluate, expand, kernel, launch, lists_of, tile_classes
from tests.kernels.plain import assert_close, normal, plain_attention
from tests.spec.user_functions import masks

slow = pytest.mark.slow
FORWARD = {
    "tcgen05": ("b200", {"block_m": 128, "block_n": 32, "stages": 2}),
    "wgmma": ("h100", {"block_m": 64, "block_n": 48}),
    "mma": ("a100", {"block_m": 64, "block_n": 32}),
    "simt": ("a100", {"block_m": 16, "block_n": 16, "warps": 2}),
}
BACKWARD = {
    "tcgen05": ("b200", {"block_m": 128, "block_n": 128, "stages": 2}),
    "wgmma": ("h100", {"block_m": 64, "block_n": 64}),
    "mma": ("a100", {"block_m": 32, "block_n": 64}),
    "simt": ("a100", {"block_m": 8, "block_n": 16, "warps": 2}),
}


def families(quick, *others):
    """Runs a test on one family, and slowly on the others."""
    return pytest.mark.parametrize("family", [quick, *(pytest.param(family, marks=slow) for family in others)])


def small_kernel(problem, family, **knobs):
    gpu, usual = (BACKWARD if problem.backward else FORWARD)[family]
    return kernel(problem, gpu, family, **usual | ({} if problem.backward else {"splits": 1}) | knobs)


def dense_call(seqlen_q, seqlen_k, head_dim=16, batch=1, heads=1, kv_heads=None, **features):
    """Returns a problem and its arrays. For a backward pass they are only fit to be loaded."""
    sizes = {"head_dim": head_dim, "batch": batch, "heads": heads, "kv_heads": kv_heads}
    arrays = dict(zip("qkv", normal(seqlen_q, seqlen_k, **sizes), strict=True))
    problem = Problem(**sizes, seqlen_q=seqlen_q, seqlen_k=seqlen_k, **features)
    if problem.backward:
        arrays |= {"out": arrays["q"], "dout": arrays["q"], "lse": np.full((batch, heads, seqlen_q), 9, np.float32)}
    return problem, arrays


def results(run):
    return run.arrays["out"], run.arrays["lse"]


def classes_found(run):
    """Returns the class of each tile, as (batches, heads, outer tiles, inner tiles)."""
    shape = [run.values[name] for name in ("mask_batches", "mask_heads", "outer_tiles")]
    words = np.moveaxis(run.scratch("tile_classes", *shape, -1, 2), -1, 0).copy()
    return np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little").sum(0)[..., : run.values["inner_tiles"]]


# What is loaded


def block_diagonal(b, h, q_idx, kv_idx):
    """One tile in ten is not empty, and only the first of those is partial."""
    return (q_idx // 128 == kv_idx // 128) & (q_idx + kv_idx > 0)


def sparse_features(kind):
    mask = evaluate(block_diagonal, 1, 1, 1280, 1280)
    classes = tile_classes(mask, 128, 128)
    assert (classes == 0).mean() == 0.9
    return {
        "function": ({"mask_mod": block_diagonal}, {}),
        "bool": ({"mask": "bool", "dense_mask": True}, {"mask": mask}),
        "lists": ({"mask_mod": block_diagonal, "block_mask": True}, lists_of(classes)),
    }[kind]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("wgmma", "function"),
        *(pytest.param("wgmma", kind, marks=slow) for kind in ("bool", "lists")),
        *(pytest.param(f, kind, marks=slow) for f in ("tcgen05", "mma") for kind in ("function", "bool", "lists")),
    ],
)
def test_a_mask_with_nine_tenths_of_its_tiles_empty_loads_at_most_15_percent_of_k_and_v(family, kind):
    """All that the main kernel reads besides Q counts as K and V here, so its lists and bits do too."""

    def loaded(features, extra):
        problem, arrays = dense_call(1280, 1280, 64, **features)
        run = launch(small_kernel(problem, family, block_m=128, block_n=128), problem, arrays | extra)
        return run, arrays, run.stats["attention_forward"].global_bytes_read - arrays["q"].nbytes

    run, arrays, sparse_bytes = loaded(*sparse_features(kind))
    _, _, dense_bytes = loaded({}, {})
    assert dense_bytes == 10 * (arrays["k"].nbytes + arrays["v"].nbytes)
    assert 0.1 * dense_bytes <= sparse_bytes <= 0.15 * dense_bytes
    assert_close(results(run), plain_attention(*arrays.values(), mask=evaluate(block_diagonal, 1, 1, 1280, 1280)))


@families("wgmma", "tcgen05", "mma", "simt")
def test_the_keys_of_empty_tiles_are_never_loaded_even_for_queries_that_see_none(family):
    classes = np.array([[[[0, 2, 0, 1], [0, 0, 0, 0], [0, 0, 0, 2]]]])
    problem, arrays = dense_call(150, 350, block_mask=True)
    mask = expand(classes, (64, 96), 150, 350) > 0
    exact = plain_attention(*arrays.values(), mask=mask)
    for name in "kv":
        arrays[name][:, ~mask.any(axis=(0, 1, 2))] = np.nan
    sizes = {"block_size_q": 64, "block_size_kv": 96}
    assert_close(results(launch(small_kernel(problem, family), problem, arrays | lists_of(classes), sizes)), exact)


@families("mma", "tcgen05", "wgmma", "simt")
def test_the_backward_pass_never_loads_the_queries_of_empty_tiles(family):
    side = max(64, BACKWARD[family][1]["block_m"])
    classes = np.array([[[[2, 0], [0, 0], [1, 0]], [[0, 0], [0, 2], [0, 0]]]])
    problem, arrays = dense_call(3 * side, 2 * side, heads=2, kv_heads=1, block_mask=True, backward=True)
    variant, sizes = small_kernel(problem, family), {"block_size_q": side, "block_size_kv": side}
    clean = launch(variant, problem, arrays | lists_of(classes), sizes, deterministic=True)
    unseen = (classes == 0).all(-1).repeat(side, -1).swapaxes(1, 2)
    arrays["q"] = np.where(unseen[..., None], np.float16("nan"), arrays["q"])
    poisoned = launch(variant, problem, arrays | lists_of(classes), sizes, deterministic=True)
    for name in "dq", "dk", "dv":
        assert np.isfinite(clean.arrays[name]).all() and clean.arrays[name].any()
        np.testing.assert_array_equal(poisoned.arrays[name], clean.arrays[name])


@pytest.mark.parametrize(
    ("family", "backward", "kind"),
    [
        pytest.param(*case, marks=[] if case in (("wgmma", False, "bias"), ("mma", False, "bool")) else slow)
        for case in itertools.product(FORWARD, (False, True), ("bool", "bias"))
    ],
)
def test_a_kernel_for_dense_masks_ignores_nan_behind_key_padding(family, backward, kind):
    """The padding lies in a tile of its own, in the first and in the last."""
    problem, arrays = dense_call(20, 200, batch=2, heads=2, kv_heads=1, mask=kind, dense_mask=True, backward=backward)
    shown = np.ones((2, 1, 1, 200), bool)
    shown[0, ..., 64:150] = shown[1, ..., 3] = shown[1, ..., 197:] = False
    arrays["mask"] = shown if kind == "bool" else np.where(shown, 0, -np.inf).astype(np.float16)
    variant, scalars = small_kernel(problem, family), {"bias_is_fp32": False}
    clean = launch(variant, problem, arrays, scalars, deterministic=backward)
    for name in "kv":
        arrays[name][~shown[:, 0, 0]] = np.nan
    poisoned = launch(variant, problem, arrays, scalars, deterministic=backward)
    for name in problem.spec.outputs:
        assert np.isfinite(clean.arrays[name]).all() and clean.arrays[name].any()
        np.testing.assert_array_equal(poisoned.arrays[name], clean.arrays[name])


# Classes and order

FUNCTIONS = masks(length=600)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ("document", "dilated") else slow) for name in FUNCTIONS]
)
def test_each_tile_gets_its_exact_class_once_for_the_batches_and_heads_that_share_it(name):
    problem, arrays = dense_call(100, 600, batch=2, heads=2, mask_mod=FUNCTIONS[name])
    found = classes_found(launch(small_kernel(problem, "simt"), problem, arrays, only_lists=True))
    assert found.shape[:2] == tuple(2 if problem.mask_mod.reads(axis) else 1 for axis in "bh")
    exact = tile_classes(evaluate(FUNCTIONS[name], 2, 2, 100, 600), 16, 16)
    np.testing.assert_array_equal(np.broadcast_to(found, exact.shape), exact)


def test_range_analysis_spares_visiting_the_scores_and_lists_spare_what_it_leaves():
    def instructions(mask_mod, **lists):
        problem, arrays = dense_call(512, 4096, mask_mod=mask_mod, block_mask=bool(lists))
        variant = small_kernel(problem, "simt", block_m=64, block_n=64, warps=8)
        return launch(variant, problem, arrays | lists, only_lists=True).stats["classify_tiles"].instructions

    def never(b, h, q_idx, kv_idx):
        return (q_idx + kv_idx) % 2 == (q_idx + kv_idx + 1) % 2

    visiting = instructions(never)
    assert visiting > 512 * 4096 // 32
    assert instructions(FUNCTIONS["sliding_window"]) < visiting / 10
    assert instructions(never, **lists_of(np.eye(4, 32, dtype=int)[None, None])) < visiting / 10


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("batch", "kv_heads", "launches"), [(2, 2, 3), (1, 1, 1)])
def test_tiles_are_ordered_longest_first(backward, batch, kv_heads, launches):
    """A block of keys takes the steps of every head in its group."""
    sizes = {"batch": batch, "heads": 2 * kv_heads, "kv_heads": kv_heads}
    classes = np.random.default_rng(0).integers(0, 3, (batch, 2 * kv_heads, 6, 7))
    problem, arrays = dense_call(384, 448, **sizes, block_mask=True, backward=backward)
    variant = small_kernel(problem, "mma", **{} if backward else {"pack_gqa": False})
    run = launch(variant, problem, arrays | lists_of(classes), {"block_size_q": 64, "block_size_kv": 64}, None, True)
    steps, order = (classes > 0).sum(2 if backward else 3), run.scratch("tile_order", batch, 2 * kv_heads, -1)
    if backward:
        steps, order = steps.reshape(batch, kv_heads, 2, 7).sum(2), order[:, ::2]
    np.testing.assert_array_equal(order, np.argsort(-steps, kind="stable"))
    assert len(run.stats) == launches


@pytest.mark.parametrize(
    ("heads", "seqlen_q", "seqlen_k", "fused"),
    [(27, 256, 256, True), (28, 256, 256, False), (200, 64, 1024, True), (1, 64, 1025, False)],
)
def test_one_launch_makes_the_lists_where_their_order_cannot_matter(heads, seqlen_q, seqlen_k, fused):
    """An A100 has 108 SMs, and a block of classify_tiles takes 32 tiles of 32 keys."""
    problem = Problem(heads=heads, seqlen_q=seqlen_q, seqlen_k=seqlen_k, head_dim=16, mask_mod=FUNCTIONS["causal"])
    launches = small_kernel(problem, "mma").schedule(problem, Call({})).launches
    assert [one.entry for one in launches[:-1]] == ["classify_tiles", "list_blocks"][: 2 - fused]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("features", [{"mask_mod": FUNCTIONS["document"]}, {"block_mask": True}])
def test_the_short_check_makes_lists_both_ways(features, backward):
    variant = small_kernel(Problem(heads=1, seqlen_q=64, head_dim=16, backward=backward, **features), "mma")
    fused = set()
    for case in cases(variant, "short"):
        schedule = variant.schedule(case.problem, CaseBuffers(variant, case, case.inputs()).call)
        fused.add(all(one.entry != "list_blocks" for one in schedule.launches))
    assert fused == {False, True}


def test_the_order_of_more_tiles_than_one_sort_takes_has_each_once_and_the_long_ones_early():
    classes = (np.random.default_rng(0).random((1, 1, 601, 1)) < np.linspace(0, 1, 8)).astype(int)
    problem, arrays = dense_call(601 * 16, 128, block_mask=True)
    sizes = {"block_size_q": 16, "block_size_kv": 16}
    run = launch(small_kernel(problem, "simt"), problem, arrays | lists_of(classes), sizes, only_lists=True)
    order = run.scratch("tile_order", -1)
    assert sorted(order) == list(range(601))
    assert all((np.diff(classes.sum(-1)[0, 0, order[first::3]]) <= 0).all() for first in range(3))


def test_the_scratch_grows_with_the_tiles():
    problem = Problem(batch=8, heads=32, seqlen_q=2**17, head_dim=128, mask_mod=FUNCTIONS["causal"])
    schedule = kernel(problem, "a100", "mma", block_m=128, block_n=64, splits=1).schedule(problem, Call({}))
    assert [one.entry for one in schedule.launches] == ["classify_tiles", "list_blocks", "attention_forward"]
    assert schedule.scratch_bytes < 4.3 * 2**10 * 2**11


@pytest.mark.parametrize("backward", [False, True])
def test_the_lists_of_packed_sequences_grow_with_the_batch_and_not_with_its_square(backward):
    def list_bytes(batch):
        sizes = {"batch": batch, "heads": 1, "seqlen_q": 4096, "head_dim": 16}
        problem = Problem(**sizes, varlen=True, backward=backward, mask_mod=FUNCTIONS["causal"])
        call = Call({}, total_q=4096 * batch, capacity=4096 * batch)
        scratch = small_kernel(problem, "mma").schedule(problem, call).scratch
        return scratch["block_lists"] + scratch["tile_classes"]

    assert list_bytes(256) == 256 * list_bytes(1)


@families("mma", "tcgen05", "wgmma", "simt")
def test_a_sequence_may_have_more_keys_than_the_call_states(family):
    q, k, v = (x[0] for x in normal(70, 300, head_dim=16, batch=1, heads=1))
    function, sizes = FUNCTIONS["dilated"], {"batch": 2, "heads": 1, "seqlen_q": 64, "seqlen_k": 70, "head_dim": 16}
    problem = Problem(**sizes, varlen=True, mask_mod=function)
    offsets = {"cu_seqlens_q": np.int32([0, 60, 70]), "cu_seqlens_k": np.int32([0, 250, 300])}
    run = launch(small_kernel(problem, family), problem, {"q": q, "k": k, "v": v} | offsets, total_q=70, capacity=300)
    exact = plain_attention(q[None, :60], k[None, :250], v[None, :250], mask=evaluate(function, 1, 1, 60, 250, 190))
    assert_close((run.arrays["out"][None, :60], run.arrays["lse"][None, :, :60]), exact)


# The caller's lists


@families("mma", "tcgen05")
@pytest.mark.parametrize("size", [(40, 70), (7, 3), (1024, 1)])
def test_lists_of_any_block_size_mean_what_they_say_and_wrong_entries_are_ignored(size, family):
    """A full block skips the function, and one that is not listed is hidden although the function shows it."""
    stripes, random = FUNCTIONS["stripes"], np.random.default_rng(1)
    problem, arrays = dense_call(90, 150, batch=2, heads=2, kv_heads=1, block_mask=True, mask_mod=stripes)
    classes = random.integers(0, 3, (1, 2, -(-90 // size[0]), -(-150 // size[1])))
    classes[0, 1, 0] = 2
    lists = lists_of(classes)
    listed = np.arange(classes.shape[-1]) < lists["kv_num_blocks"][..., None]
    wild = random.choice([-1, -(2**31), classes.shape[-1], 2**31 - 1], classes.shape)
    lists["kv_indices"] = np.where(listed, lists["kv_indices"], wild).astype(np.int32)
    lists["kv_num_blocks"][:] = 2**31 - 1
    lists["kv_num_blocks"][0, 1, 0] = -5

    scores = expand(classes, size, 90, 150)
    exact = plain_attention(*arrays.values(), mask=(scores == 2) | (scores == 1) & evaluate(stripes, 2, 2, 90, 150))
    sizes = {"block_size_q": size[0], "block_size_kv": size[1]}
    assert_close(results(launch(small_kernel(problem, family, pack_gqa=True), problem, arrays | lists, sizes)), exact)


# Beside other features


@pytest.mark.parametrize(
    ("family", "splits"),
    [
        ("mma", 256),
        *(pytest.param(family, splits, marks=slow) for family in ("tcgen05", "wgmma") for splits in (3, 256)),
        pytest.param("simt", 3, marks=slow),
    ],
)
def test_a_tree_of_guesses_at_the_end_of_each_cache_with_split_keys(family, splits):
    lengths, parents = np.array([400, 6, 131], np.int32), [0, 0, 0, 1, 1, 4]
    ancestors = np.eye(6, dtype=bool)
    for node, parent in enumerate(parents):
        ancestors[node] |= ancestors[parent]

    def tree(b, h, q_idx, kv_idx):
        q, kv = q_idx - lengths[b] + 6, kv_idx - lengths[b] + 6
        return np.where(kv < 0, (kv > -70) | (h < 2) & (kv_idx < 200), ancestors[q, np.clip(kv, 0, 5)])

    problem, arrays = dense_call(6, 400, batch=3, heads=4, kv_heads=2, kvcache=True, mask_mod=tree)
    for b, length in enumerate(lengths):
        arrays["k"][b, length:] = arrays["v"][b, length:] = np.nan
    variant = small_kernel(problem, family, splits=splits, **{"block_m": 16} if family == "mma" else {})
    run = launch(variant, problem, arrays | {"seqused_k": lengths}, capacity=400)
    assert "combine_splits" in run.stats
    for b, n in enumerate(lengths):
        h, q_idx, kv_idx = np.ogrid[:4, n - 6 : n, :n]
        q, k, v = (x[b : b + 1, :n] for x in arrays.values())
        assert_close([x[b : b + 1] for x in results(run)], plain_attention(q, k, v, mask=tree(b, h, q_idx, kv_idx)))


@families("mma", "tcgen05", "wgmma")
def test_a_packed_batch_whose_stated_maximum_is_too_small(family):
    def band(b, h, q_idx, kv_idx):
        return (abs(q_idx - kv_idx) < 40 + 9 * b) | (kv_idx < 5)

    queries, keys = np.cumsum([[0, 70, 0, 3], [0, 1700, 9, 50]], axis=1, dtype=np.int32)
    q, k, v = (x[0] for x in normal(queries[-1] + 2, keys[-1], head_dim=16))
    problem = Problem(batch=3, heads=1, seqlen_q=70, seqlen_k=100, head_dim=16, varlen=True, mask_mod=band)
    arrays = {"q": q, "k": k, "v": v, "cu_seqlens_q": queries, "cu_seqlens_k": keys}
    out, lse = results(launch(small_kernel(problem, family), problem, arrays, total_q=len(q), capacity=len(k)))
    assert not out[-2:].any()
    for b in 0, 2:
        rows, own = slice(*queries[b : b + 2]), slice(*keys[b : b + 2])
        q_idx, kv_idx = np.ogrid[len(k[own]) - len(q[rows]) : len(k[own]), : len(k[own])]
        exact = plain_attention(q[None, rows], k[None, own], v[None, own], mask=band(b, 0, q_idx, kv_idx))
        assert_close((out[None, rows], lse[None, :, rows]), exact)


@slow
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("family", FORWARD)
def test_wrong_offsets_neither_hang_nor_reach_outside_a_buffer(family, backward):
    """The emulator raises for either. The scratch starts as all ones."""
    q, k, v = (x[0] for x in normal(150, 300, head_dim=16))
    sizes = {"batch": 4, "heads": 1, "seqlen_q": 70, "seqlen_k": 100, "head_dim": 16}
    problem = Problem(**sizes, varlen=True, backward=backward, mask_mod=FUNCTIONS["sliding_window"])
    arrays = {"q": q, "k": k, "v": v} | ({"out": q, "dout": q, "lse": np.full((1, 150), 9, "f4")} if backward else {})
    variant, random = small_kernel(problem, family), np.random.default_rng(3)
    for _ in range(6):
        offsets = {f"cu_seqlens_{name}": random.integers(-30, len(arrays[name]) + 60, 5, np.int32) for name in "qk"}
        run = launch(variant, problem, arrays | offsets, total_q=150, capacity=300, deterministic=backward)
        assert any(entry.startswith("attention_") for entry in run.stats)


def test_lists_that_were_expanded_over_heads_are_read_once():
    problem = Problem(batch=8, heads=32, seqlen_q=1024, head_dim=16, block_mask=True)
    shapes = {"kv_num_blocks": (8, 32, 8), "kv_indices": (8, 32, 8, 8)}
    strides = {"kv_num_blocks": (8, 0, 1), "kv_indices": (64, 0, 8, 1)}
    call = Call(strides, scalars={"block_size_q": 128, "block_size_kv": 128}, shapes=shapes)
    scratch = small_kernel(problem, "mma").schedule(problem, call).scratch
    assert (scratch["user_classes"], scratch["tile_order"]) == (8 * 8 * 8, 4 * 8 * 16)


def test_each_addition_to_dq_waits_for_the_last_earlier_block_of_keys_that_adds_to_it():
    """The gaps are longer than the 32 blocks that a warp reads at once."""
    classes = (np.random.default_rng(2).random((1, 1, 5, 80)) < 0.04).astype(int)
    classes[0, 0, 0] = np.arange(80) % 79 == 0
    problem, arrays = dense_call(160, 80 * 64, block_mask=True, backward=True)
    sizes = {"block_size_q": 32, "block_size_kv": 64}
    variant = small_kernel(problem, "mma")
    run = launch(variant, problem, arrays | lists_of(classes), sizes, only_lists=True, deterministic=True)
    entries, counts = run.scratch("block_lists", 80, 5, 2), run.scratch("block_counts", 80, 2)[:, 0]
    for n, column in enumerate(classes[0, 0].T):
        rows = np.flatnonzero(column)[::-1]
        wanted = [[2 * m, max([-1, *np.flatnonzero(classes[0, 0, m, :n])]) + 1] for m in rows]
        assert entries[n, : counts[n]].tolist() == wanted


@slow
def test_the_kernel_that_classes_tiles_has_the_registers_for_a_long_function():
    problem = Problem(heads=1, seqlen_q=64, head_dim=16, mask_mod=FUNCTIONS["document_prefix"])
    variant = small_kernel(problem, "mma", block_n=128)
    assert compile_source(variant.source, variant.target).ptxas_warning is None


COMBINATIONS = {
    "window, function and bits": {"window": (40, 9), "mask_mod": FUNCTIONS["stripes"], "mask": "bool", "dense_mask": 1},
    "causal, lists and bits": {"causal": True, "block_mask": True, "mask": "bool", "dense_mask": True},
    "padding and a function": {"mask": "bool", "mask_mod": FUNCTIONS["sliding_window"]},
    "bias, lists and a function": {"mask": "bias", "block_mask": True, "mask_mod": FUNCTIONS["document"]},
    "packed sequences": {"varlen": True, "mask_mod": FUNCTIONS["dilated"]},
}


@slow
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("family", FORWARD)
@pytest.mark.parametrize("name", COMBINATIONS)
def test_the_check_passes_beside_other_features(name, family, backward):
    problem = Problem(heads=2, kv_heads=1, seqlen_q=64, head_dim=16, backward=backward, **COMBINATIONS[name])
    packs = {} if backward or problem.varlen else {"pack_gqa": "function" in name, "splits": 1 + ("bits" in name)}
    variant = small_kernel(problem, family, **packs)
    assert max(map(len, variant.source.splitlines())) <= 120
    device = open_device(f"emu:{FORWARD[family][0]}")
    assert check_cases(device, variant, compile_source(variant.source, variant.target), "short") <= 1
