"""The order of the blocks, what they read and write, and the memory that a call takes."""

import dataclasses

import numpy as np
import pytest

from flashgen.arithmetic import round_up
from flashgen.devices import open_device
from flashgen.kernels.planning import L2_SHARE
from tests.kernels.plain import assert_close, attend, normal, plain_attention, problem_of
from tests.kernels.sparse import SparseLaunch
from tests.kernels.targets import every_family, every_target

ROW_BYTES = 64 * 2


@every_family
def test_blocks_cover_each_tile_once_longest_first_in_sections_that_fit_l2(target):
    variant = target.variant(causal=True)
    m, keys = variant.block_m, 5
    two_and_a_half_heads = int(2.5 * 2 * keys * ROW_BYTES / L2_SHARE)
    variant = dataclasses.replace(variant, gpu=dataclasses.replace(variant.gpu, l2_bytes=two_and_a_half_heads))
    q, k, v = normal(2 * m + 1, keys, heads=5)
    sparse = SparseLaunch(variant, problem_of(q, k, causal="top_left"))
    sparse.fill(q, k, v)

    order = []
    for block in range(sparse.launch.blocks):
        sparse.run([block])
        written = np.argwhere(~np.isnan(sparse.lse(q.shape[:3])[0, :, ::m]))
        order += {(int(head), int(tile)) for head, tile in written} - set(order)
        assert len(order) == block + 1
    assert order == [(head, tile) for section in ((0, 1), (2, 3), (4,)) for tile in (2, 1, 0) for head in section]
    assert_close(sparse.results(q.shape[:3]), plain_attention(q, k, v, "top_left"))


@every_target
@pytest.mark.parametrize("causal", [False, True, "top_left"])
def test_only_visible_key_tiles_are_read_and_the_output_is_written_once(target, causal):
    variant = target.variant(causal=causal)
    m, n = variant.block_m, variant.block_n
    rows, keys = 2 * m + 3, m + n + 1
    q, k, v = normal(rows, keys)
    problem = problem_of(q, k, causal=causal)
    sparse = SparseLaunch(variant, problem)
    sparse.fill(q, k, v)
    stats = sparse.run()

    seen = [max(min(first + m, rows) + problem.diagonal, 0) if causal else keys for first in range(0, rows, m)]
    loaded = sum(min(round_up(count, n), keys) for count in seen)
    assert (loaded < 3 * keys) == bool(causal)
    assert stats.global_bytes_read == (rows + 2 * loaded) * ROW_BYTES
    assert stats.global_bytes_written == rows * (ROW_BYTES + 4)


@every_family
@pytest.mark.parametrize("length", [100, 400])
def test_a_call_takes_no_memory_beyond_its_inputs_and_outputs(target, length):
    q, k, v = normal(length, length)
    memory = open_device(f"emu:{target.gpu}").memory
    before = memory.peak = memory.used
    attend(target, q, k, v, causal=True)
    assert 0 <= memory.peak - before - length * (4 * ROW_BYTES + 4) <= 2048
