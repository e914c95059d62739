"""The work that windows, padding, ragged batches and decoding save, counted on the emulator."""

import itertools

import numpy as np
import pytest

import flashgen
from flashgen.arithmetic import ceil_div
from flashgen.compiler import Binary
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant
from flashgen.problem import Problem
from tests.kernels.features import (
    BLOCK_N,
    DIM,
    GPU_NAMES,
    GROUP,
    SPLITS,
    problem_with,
    small_kernel,
    small_variant,
    with_features,
)
from tests.kernels.scenes import Scene

KEY_BYTES = 2 * DIM * 2  # of K and V
TILE_BYTES = BLOCK_N * KEY_BYTES


def bytes_read(target, scene, blocks):
    scene.check(small_kernel(target, scene.problem))
    return sum(block.read for block in blocks)


@with_features("window")
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_windows_loads_grow_with_the_window_and_not_with_the_length(target, feature, side, blocks):
    def read(window_tiles, tiles):
        reach = window_tiles * BLOCK_N - 1
        if side == "left":
            return bytes_read(target, Scene(problem_with(feature, 1, tiles * BLOCK_N, window=(reach, 0))), blocks)
        # The last row sees every key, so the first block is the one to count. It runs last.
        rows = tiles * BLOCK_N
        bytes_read(target, Scene(problem_with(feature, rows, rows, window=(-1, reach))), blocks)
        return blocks[-1].read

    tiles = max(6, small_variant(target, problem_with(feature)).block_m // BLOCK_N + 2)
    short = read(1, tiles)
    assert read(1, 60 if side == "left" else tiles + 1) == short
    assert read(2, tiles) == short + TILE_BYTES


@with_features("bool", "bias")
def test_key_padding_skips_wholly_masked_tiles_wherever_they_lie(target, feature, blocks):
    def read(*tiles):
        scene = Scene(problem_with(feature, 2, len(tiles) * BLOCK_N), mask_axes="k")
        kept = np.repeat(np.array(tiles, bool), BLOCK_N)
        scene.options["mask"][:] = kept if feature == "bool" else np.where(kept, 0, -np.inf)
        return bytes_read(target, scene, blocks)

    unpadded = read(1, 1)
    assert read(1, 1, 1) >= unpadded + TILE_BYTES
    for tiles in (1, 1, 0, 0, 0), (0, 0, 0, 1, 1), (1, 0, 0, 0, 1):
        assert read(*tiles) < unpadded + TILE_BYTES / 2


@with_features("varlen", "paged_varlen")
def test_an_uneven_batch_has_few_tiles_to_spare(target, feature, blocks):
    lengths = [(1, 3)] * 4 + [(130, 2), (0, 1)] + [(1, 3)] * 4
    scene = Scene(problem_with(feature, 130, 3, batch=len(lengths)), lengths)
    bytes_read(target, scene, blocks)
    assert 0 < len(blocks) <= GROUP * (ceil_div(138, small_variant(target, scene.problem).block_m) + len(lengths))


@with_features("kvcache", "paged_kvcache")
@pytest.mark.parametrize("share", [1, 2])
def test_splits_divide_the_keys_in_use_and_not_the_capacity(target, feature, share, blocks):
    bytes_read(target, Scene(problem_with(feature, 1, 4096), [(1, share * SPLITS * BLOCK_N)]), blocks)
    assert len(blocks) == SPLITS
    assert len({block.read for block in blocks}) == 1
    assert blocks[0].read >= share * TILE_BYTES


@pytest.mark.parametrize(
    ("gpu", "group", "tokens"),
    [
        ("h100", 8, 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("a100", 16, 4), ("t4", 128, 1), ("b200", 16, 4))),
    ],
)
def test_the_default_decoding_kernel_reads_the_cache_once_for_64_rows(gpu, group, tokens, blocks):
    problem = problem_with("kvcache", tokens, 512, heads=group)
    # Each split reads Q again, which would count as cache here. The test above shows that splits divide the keys.
    unsplit = flashgen.load(problem, device=f"emu:{gpu}").config | {"splits": 1}
    kernel = flashgen.load(problem, device=f"emu:{gpu}", config=unsplit)

    def read(keys):
        Scene(problem, [(tokens, keys)]).check(kernel)
        return sum(block.read for block in blocks)

    keys = unsplit["block_n"]
    assert keys * KEY_BYTES <= read(2 * keys) - read(keys) <= keys * KEY_BYTES * ceil_div(group * tokens, 64)


@pytest.mark.parametrize("gpu", [*GPU_NAMES, "b200"])
def test_no_default_for_decoding_has_a_tile_too_short_for_that(gpu):
    shapes = (1, 1), (8, 1), (7, 5), (8, 8), (48, 1), (128, 1)
    for (group, tokens), (batch, dim) in zip(shapes, itertools.cycle([(1, 128), (64, 64), (8, 256), (64, 128)])):
        problem = Problem(
            batch=batch, heads=group, kv_heads=1, seqlen_q=tokens, seqlen_k=8192, head_dim=dim, kvcache=True
        )
        variant, _ = default_variant(problem, GPUS[gpu], lambda _: Binary("", "", "", b"", ""))
        tiles = group // variant.packed_heads * ceil_div(variant.packed_heads * tokens, variant.block_m)
        assert tiles <= ceil_div(group * tokens, 64), f"{problem}: {variant}"
