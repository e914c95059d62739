"""The backward kernels with functions, block sparsity, dropout, added gradients and wide heads."""

import dataclasses
import re

import numpy as np
import pytest

from flashgen.compiler import sass
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, families, variants
from tests.kernels.gradient_scenes import KERNELS, Scene, build
from tests.kernels.targets import large


def kernels(*quick, among=KERNELS):
    """Runs a test on each kernel. Those that are not named are slow."""
    return pytest.mark.parametrize(
        "kernel", [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in among]
    )


FAMILIES = "tcgen05", "wgmma", "mma", "simt"


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def documents(b, h, q_idx, kv_idx):
    """It leaves gaps among the tiles that see a block of queries, and other ones for each head."""
    return ((q_idx + 32 * h) // 64 % 2 == kv_idx // 128 % 2) & (q_idx % 7 != kv_idx % 5)


def learned(by_distance, gains, by_query, by_key):
    """`by_query` is read twice."""

    def score_mod(score, b, h, q_idx, kv_idx):
        bias = by_distance[h, np.clip((kv_idx - q_idx) // 16, -2, 1)] + by_query[kv_idx % 3]
        return score * gains[h] + bias + by_query[q_idx % 3] * by_key[b, kv_idx % 2]

    return score_mod


@kernels("mma")
def test_captured_arrays_and_slopes_get_gradients_beside_everything_else(kernel):
    Scene(
        kernel,
        lengths=((40, 140), (0, 5), (70, 33)),
        score_mod=learned,
        tables=(normal(2, 4), 1 + 0.3 * normal(2), normal(3), normal(3, 2)),
        mask_mod=documents,
        slopes=0.02 * normal(1, 2),
        options={"varlen": True, "alibi_grad": True, "softcap": 5.0, "dropout": 0.2},
        splits=2,
    ).check()


@kernels(among=FAMILIES)
@pytest.mark.parametrize("length", [1, 4])
def test_the_rows_of_a_dot_product_get_gradients(kernel, length):
    def rotary(left, right):
        return lambda score, b, h, q_idx, kv_idx: score + (left[q_idx % 3] * right[kv_idx % 2]).sum(-1)

    Scene(kernel, score_mod=rotary, tables=(normal(3, length), normal(2, length))).check()


@kernels("wgmma")
def test_a_function_may_be_nan_where_it_is_hidden_and_past_the_last_query(kernel):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score * np.log(q_idx - kv_idx + 71.5) * np.sqrt(70.5 - q_idx) / 16

    Scene(kernel, score_mod=lambda: score_mod, options={"causal": True, "dropout": 0.1}).check()


@kernels(among=FAMILIES)
def test_a_row_that_a_function_fills_with_the_lowest_float_shares_its_gradient_evenly(kernel):
    def score_mod(score, b, h, q_idx, kv_idx):
        return np.where(q_idx % 9 == 0, float(np.finfo(np.float32).min), score)

    Scene(kernel, score_mod=lambda: score_mod, mask_mod=documents).check()


@kernels("wgmma")
def test_a_bias_gets_its_gradient_in_every_broadcast_shape(kernel):
    """With a full shape, the causal mask skips tiles, whose zeros nothing else would write."""
    options = {"dense_mask": True, "causal": True, "dropout": 0.3}
    for shape, dtype, lengths in [
        ((2, 2, 72, 136), np.float16, (72, 136)),
        ((1, 2, 35, 37), np.float16, (35, 37)),
        ((2, 1, 1, 36), np.float32, (35, 36)),
        ((1, 1, 35, 1), np.float32, (35, 36)),
    ]:
        mask = normal(*shape, dtype=dtype)
        Scene(kernel, lengths=(lengths,) * 2, mask=mask, dmask_shape=shape, options=options).check()


@kernels(among=FAMILIES)
def test_key_padding_gets_a_gradient_under_softcap_and_block_lists(kernel):
    blocks = np.random.default_rng(0).integers(3, size=(1, 2, 3, 4))
    mask = np.where(normal(1, 1, 1, 140) > 1, -np.inf, normal(140))
    Scene(kernel, blocks=blocks, mask=mask, dmask_shape=mask.shape, options={"softcap": 3.0}).check()


@kernels(among=FAMILIES)
def test_dropping_everything_leaves_zeros(kernel):
    assert not any(gradient.any() for gradient in Scene(kernel, options={"dropout": 1.0}).check().values())


@kernels("tcgen05", "wgmma")
def test_deterministic_gradients_repeat_where_blocks_are_skipped(kernel):
    """The first and the last keys add to one tile of dQ, and those between them do not."""
    scene = Scene(
        kernel,
        lengths=((65, 260),),
        score_mod=lambda gain: lambda score, b, h, q_idx, kv_idx: score * gain,
        tables=(np.array(0.9, np.float32),),
        mask_mod=documents,
        slopes=0.02 * normal(1, 2),
        options={"alibi_grad": True},
        splits=2,
        deterministic=True,
    )
    first = scene.check(order=0)
    for name, again in scene.run(order=1).items():
        np.testing.assert_array_equal(again, first[name])


@kernels("mma")
def test_a_sequence_may_have_more_queries_than_the_call_states(kernel):
    options = {"options": {"varlen": True}, "splits": 2, "deterministic": True}
    scene = Scene(kernel, lengths=((200, 270), (20, 40)), mask_mod=documents, **options)
    scene.problem = dataclasses.replace(scene.problem, seqlen_q=40)
    scene.check(order=0)


@pytest.mark.parametrize("kernel", FAMILIES)
def test_deterministic_is_refused_where_a_sum_has_no_order(kernel, monkeypatch):
    monkeypatch.setattr("tests.kernels.gradient_scenes.build", lambda variant: None)
    small = {"lengths": ((3, 4),), "deterministic": True}
    with pytest.raises(ArgumentError, match=r"a bias that broadcasts .* expand the bias"):
        Scene(kernel, mask=normal(1, 1, 3, 4), dmask_shape=(1, 1, 3, 4), **small).run()
    with pytest.raises(ArgumentError, match="indexes by more than b and h"):
        Scene(kernel, score_mod=lambda x: lambda s, b, h, q, k: s + x[k], tables=(normal(4),), **small).run()


@kernels("simt")
def test_queries_whose_tiles_are_empty_are_never_loaded(kernel):
    """A NaN in a loaded row of Q or dO would reach dK and dV, even with a weight of zero."""
    rows = 128 if kernel.startswith("tcgen05") else 64
    mask = np.random.default_rng(0).random((1, 2, 2 * rows + 12, 150)) < 0.7
    mask[:, :, rows : 2 * rows] = False
    scene = Scene(kernel, lengths=((2 * rows + 12, 150),), mask=mask, options={"dense_mask": True}, splits=3)
    poisoned = {name: scene.inputs[name][None].copy() for name in ("q", "dout")}
    for values in poisoned.values():
        values[:, rows : 2 * rows] = np.nan
    scene.check(**poisoned)


@kernels(among=FAMILIES)
def test_offsets_that_fall_or_leave_the_buffers_neither_stray_nor_hang_with_block_lists(kernel):
    scene = Scene(
        kernel,
        lengths=((70, 100),) * 4,
        heads=(1, 1),
        mask_mod=documents,
        slopes=0.02 * normal(4, 1),
        options={"varlen": True, "alibi_grad": True},
        deterministic=True,
    )
    for seed in range(6):
        offsets = np.random.default_rng(seed).integers(-60, 460, (2, 5)).astype(np.int32)
        found = scene.run(cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1])
        assert not np.isnan(found["dalibi_slopes"]).all()


@pytest.mark.parametrize(
    ("kernel", "gpu", "dims"),
    [
        ("mma", "rtx4090", (512, 512)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("mma", "h100", (512, 512)), ("mma", "a100", (264, 512)), ("simt", "t4", (512, 512))]
        ),
    ],
    ids=str,
)
def test_the_widest_heads_read_a_bias_that_shared_memory_may_have_no_room_for(kernel, gpu, dims):
    mask, options = normal(1, 1, 33, 20), {"dense_mask": True}
    scene = Scene(kernel, ((33, 20),), (1, 1), dims, options, mask=mask, gpu=gpu, pins={})
    assert bool(scene.variant.bias_tile_bytes) == (gpu in ("h100", "a100"))
    scene.check()


@pytest.mark.parametrize("gpu", ["t4", "a100", "rtx4090", "h100", "b200", "rtx5090"])
def test_some_family_serves_the_widest_heads_with_every_option(gpu):
    options = {"window": (9, 9), "softcap": 9, "alibi": True, "alibi_grad": True, "dropout": 0.1, "mask_mod": documents}
    options |= {"mask": "bias", "dense_mask": True, "bias_grad": True, "score_mod": lambda s, b, h, q, k: s * s}
    for dtype in "fp16", "fp32":
        served = families(large(dtype, 512, backward=True, **options).spec, GPUS[gpu])
        assert served == ["mma"] * (dtype == "fp16" and gpu != "t4") + ["simt"]


@pytest.mark.parametrize(
    ("mask_mod", "most"),
    [(lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, 1.05), pytest.param(documents, 1.1, marks=pytest.mark.slow)],
    ids=["causal", "documents"],
)
def test_a_full_tile_costs_little_more_than_no_mask_on_hopper(mask_mod, most):
    """These are the instructions on the shortest way round the main loop."""
    counts = []
    for options in {"causal": True}, {"mask_mod": mask_mod}:
        variant, binary = default_variant(large("bf16", 128, backward=True, **options), GPUS["h100"], build)
        assert (variant.block_m, variant.block_n, binary.ptxas_warning) == (64, 128, None)
        counts.append(len(sass.loop_through(sass.disassemble(binary.cubin), "HGMMA")))
    assert counts[1] < most * counts[0]


GAINS, TABLE = np.ones(32, np.float32), np.ones((32, 257), np.float32)
CLASSES = {
    "dropout": {"dropout": 0.1, "causal": True},
    "bias": {"mask": "bias", "dense_mask": True, "bias_grad": True, "dropout": 0.1},
    "bool": {"mask": "bool", "dense_mask": True},
    "documents": {"mask_mod": lambda b, h, q, k: (TABLE[b, q] == TABLE[b, k]) & (q >= k), "varlen": True},
    "lists": {"block_mask": True, "mask_mod": documents},
    "slopes": {"alibi": True, "alibi_grad": True, "softcap": 30},
    "learned": {
        "score_mod": lambda s, b, h, q, k: s * GAINS[h] + TABLE[h, np.clip(k - q, -128, 128)],
        "captured_grad": True,
    },
}


@pytest.mark.parametrize("kernel", [*FAMILIES, "tcgen05-serial", "wgmma-80", "mma-repeats"])
def test_the_source_keeps_within_120_columns_and_says_why_each_barrier_is_there(kernel):
    (gpu, pins), family = KERNELS[kernel], kernel.partition("-")[0]
    for options in CLASSES.values():
        problem = large("fp16", 136 if kernel == "wgmma-80" else 16, backward=True, **options)
        source = variants(problem, GPUS[gpu], {"family": family, **pins})[0].source
        assert [line for line in source.splitlines() if len(line) > 120] == []
        barriers = re.findall(r".*(?:__syncthreads|__syncwarp|  consumers_sync)\(.*", source)
        assert [line for line in barriers if not re.search(r"// \w+ \w+", line)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("gpu", ["b200", "h100", "a100", "rtx4090", "t4"])
def test_no_default_spills_or_draws_a_message(gpu, name):
    head_dim = 128 if gpu == "b200" else (64, 128, 256, 512)[(list(CLASSES).index(name) + list(GPUS).index(gpu)) % 4]
    _, binary = default_variant(large("fp16", head_dim, backward=True, **CLASSES[name]), GPUS[gpu], build)
    assert binary.ptxas_warning is None
    assert "warning" not in binary.log
