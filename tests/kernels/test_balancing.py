"""How a ragged batch's keys are shared among the SMs, counted from what `schedule_tiles` lists on the emulator."""

import heapq
import itertools
import re
import struct
from typing import NamedTuple

import numpy as np
import pytest

import flashgen
from flashgen.emulator import Program, Stats
from flashgen.gpus import GPUS, MIB
from flashgen.kernels import Call, Strides, variants
from flashgen.kernels.launch_info import param_structs, without_comments
from flashgen.kernels.splitting import Balancing, as_mixed_batch
from flashgen.problem import Problem
from tests.kernels.features import BLOCK_N, DIM, problem_with, small_kernel
from tests.kernels.scenes import Scene, offsets
from tests.kernels.targets import Target

HEADS, KV_HEADS, HEAD_DIM, PAGE, TABLE_KEYS = 32, 8, 128, 256, 2**17
RANDOM = np.random.default_rng(0)
MIXED = {
    "a prefill and two long decodes": [(2048, 2048), (1, 2**15), (1, 20000), *[(1, 100)] * 20],
    "decodes first": [(1, 2**17), *[(1, int(keys)) for keys in RANDOM.integers(1, 4000, 300)], (1500, 1500)],
    "a chunk over a long cache": [(1, 30000), (1100, 2**15), (4, 9000), (0, 5), (1, 0), (1, 17)],
    "just over one tile for each SM": [(1, 16000)] * 17 + [(1025, 1025)],
}
LONGEST_PREFILL = [(1, 2048), *[(1, 50)] * 10, (1, 1900), (1100, 1100)]
MAXIMA = {
    "no maxima": {},
    "exact maxima": {"max_seqlen_q": 1100, "max_seqlen_k": 2048},
    "equal maxima": {"max_seqlen_q": 2048, "max_seqlen_k": 2048},
}
slow_gpus = [pytest.param(gpu, marks=pytest.mark.slow) for gpu in ("a100", "rtx4090", "t4", "b200")]


class Tile(NamedTuple):
    """The fields of CUDA's struct."""

    batch: int
    head: int
    row: int
    rows: int
    seqlen_k: int
    diagonal: int
    q_start: int
    k_start: int
    split: int
    splits: int
    per_split: int
    partial: int


class Listed(NamedTuple):
    tiles: list
    large: int  # how many of them every head starts before any other
    block_m: int
    block_n: int
    pack: int
    blocks_per_sm: int

    def keys(self, tile):
        """Those that a split of a causal batch visits."""
        end = min(min(tile.row + self.block_m - 1, tile.rows - 1) // self.pack + tile.diagonal + 1, tile.seqlen_k)
        return min(end - tile.split * tile.per_split * self.block_n, tile.per_split * self.block_n)

    def shares(self, sms):
        """Each SM's keys, if the first block that comes free takes the next tile."""
        slots = [(0, slot) for slot in range(sms * self.blocks_per_sm)]
        turn = Balancing().l2_tiles
        starts = [*range(self.large), *range(self.large, len(self.tiles), turn), len(self.tiles)]
        for start, end in itertools.pairwise(starts):
            for tile in self.tiles[start:end] * (HEADS // self.pack):
                heapq.heapreplace(slots, (slots[0][0] + self.keys(tile), slots[0][1]))
        return np.bincount([slot % sms for _, slot in slots], [keys for keys, _ in slots])


@pytest.fixture
def lists(monkeypatch):
    """What each call's `schedule_tiles` has listed."""
    run, found = Program.run, []

    def record(program, entry, *, arguments, memory, **launch):
        stats = run(program, entry, arguments=arguments, memory=memory, **launch)
        if entry == "schedule_tiles":
            code = without_comments("\n".join(program._source))
            names = [name for kind, name in param_structs(code)["Params"] if kind == "*"]
            at = dict(zip(names, struct.unpack_from(f"{len(names)}Q", arguments[-1]), strict=True))
            length, large = memory.read(at["list_lengths"], 8).view(np.int32).tolist()
            tiles = memory.read(at["tile_list"], 48 * length).view(np.int32).reshape(-1, 12).tolist()
            if "q_start" not in code:  # a cache's tiles have padding at the end in place of the two offsets
                tiles = [[*tile[:6], 0, 0, *tile[6:10]] for tile in tiles]
            patterns = r"BLOCK_M = (\d+)", r"BLOCK_N = (\d+)", r"PACK = (\d+)", r"(\d+)\)\s+attention_forward"
            found.append(
                Listed([Tile(*tile) for tile in tiles], large, *(int(re.search(p, code)[1]) for p in patterns))
            )
        return stats

    monkeypatch.setattr(Program, "run", record)
    return found


@pytest.fixture
def plan(lists, monkeypatch):
    """Makes a server's call with the default kernel, of which only `schedule_tiles` runs, and returns its list."""
    run = Program.run
    monkeypatch.setattr(
        Program, "run", lambda self, entry, **rest: run(self, entry, **rest) if entry == "schedule_tiles" else Stats()
    )
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")

    def call(gpu, lengths, form="paged"):
        queries, keys = np.array(lengths, np.int32).T
        q, cache = (
            np.zeros(shape, np.float16) for shape in ((queries.sum(), HEADS, HEAD_DIM), (1, PAGE, KV_HEADS, HEAD_DIM))
        )
        table = np.zeros((len(lengths), TABLE_KEYS // PAGE), np.int32)
        options = {"causal": True, "device": f"emu:{gpu}"}
        if form == "cache":
            flashgen.attention_with_kvcache(q[:, None], cache, cache, block_table=table, cache_seqlens=keys, **options)
        elif form == "paged":
            options |= {"block_table": table, "seqused_k": keys, "max_seqlen_q": int(queries.max())}
            flashgen.attention_varlen(q, cache, cache, offsets(queries), None, **options)
        else:
            k = np.zeros((keys.sum(), KV_HEADS, HEAD_DIM), np.float16)
            flashgen.attention_varlen(q, k, k, offsets(queries), offsets(keys), **options, **MAXIMA[form])
        return lists.pop()

    return call


@pytest.mark.parametrize("gpu", ["h100", *slow_gpus])
def test_one_long_sequence_keeps_most_sms_busy(gpu, plan):
    shares = plan(gpu, [(1, 2**15)]).shares(GPUS[gpu].sms)
    assert shares.sum() == KV_HEADS * 2**15
    assert np.count_nonzero(shares) >= 100 / 132 * len(shares)
    assert shares.max() <= 1.5 * shares.mean()


@pytest.mark.parametrize("gpu", ["h100", *slow_gpus])
@pytest.mark.parametrize("batch", MIXED)
def test_no_sm_gets_much_more_than_its_share_of_a_mixed_batch(gpu, batch, plan):
    shares = plan(gpu, MIXED[batch]).shares(GPUS[gpu].sms)
    assert shares.max() <= 1.5 * shares.mean()


@pytest.mark.parametrize("gpu", ["h100", slow_gpus[0]])
@pytest.mark.parametrize("form", ["paged", *MAXIMA])
def test_a_batch_is_balanced_where_the_prefill_is_about_its_longest_sequence(gpu, form, plan):
    shares = plan(gpu, LONGEST_PREFILL, form).shares(GPUS[gpu].sms)
    assert shares.max() <= 1.5 * shares.mean()


def test_a_batch_with_as_many_keys_as_queries_keeps_its_plain_kernel():
    problem = Problem(batch=8, heads=HEADS, seqlen_q=4096, head_dim=HEAD_DIM, varlen=True, causal=True)
    assert as_mixed_batch(problem, {"total_q": 20000, "capacity": 20000}) == problem


@pytest.mark.parametrize("gpu", ["h100", *slow_gpus])
def test_one_long_sequence_in_a_large_batch_over_a_cache_is_shared_out(gpu, plan):
    shares = plan(gpu, [*[(1, 200)] * 63, (1, 2**17)], "cache").shares(GPUS[gpu].sms)
    assert shares.sum() == KV_HEADS * (63 * 200 + 2**17)
    assert shares.max() <= 1.5 * shares.mean()


def test_a_prefill_stays_whole_beside_split_decodes(plan):
    splits = {tile.batch: tile.splits for tile in plan("h100", MIXED["a prefill and two long decodes"]).tiles}
    assert splits[0] == splits[3] == 1
    assert splits[1] >= splits[2] > 1


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_scratch_does_not_grow_with_a_prefill(batch_invariant):
    sizes = {"batch": 256, "heads": HEADS, "kv_heads": KV_HEADS, "seqlen_k": TABLE_KEYS, "head_dim": HEAD_DIM}
    problem = Problem(**sizes, seqlen_q=2**16, varlen=True, page_size=PAGE, batch_invariant=batch_invariant)
    variant = variants(problem, GPUS["a100"], {"block_m": 128, "block_n": 32, "warps": 4})[0]
    strides = dict.fromkeys(("q", "k", "v", "out"), Strides())
    assert variant.balances
    assert (
        variant.schedule(problem, Call(strides, total_q=2**17, capacity=TABLE_KEYS)).scratch_bytes < 96 * MIB
    )  # an fp32 O for every row would take 2 GiB


def test_the_blocks_load_the_keys_that_are_listed(lists, blocks):
    lengths = [(1, 7 * BLOCK_N), (1, BLOCK_N), (1, 4 * BLOCK_N)]
    scene = Scene(problem_with("varlen", 1, 7 * BLOCK_N, batch=3, causal=True), lengths)
    scene.check(small_kernel(Target("rtx4090", "mma"), scene.problem, splits=128))
    listed = [lists[-1].keys(tile) for tile in lists[-1].tiles]
    assert sorted(listed) == [BLOCK_N] * 2 + [2 * BLOCK_N] * 5
    other_bytes = {block.read - keys * 2 * DIM * 2 for keys, block in zip(listed, blocks, strict=False)}
    assert len(other_bytes) == 1
