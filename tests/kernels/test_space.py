"""Feasible variants, pins and stored configs."""

import itertools
from dataclasses import replace

import pytest

from flashgen.compiler import Binary
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.kernels import Call, default_variant, families, stored_variant, variants
from flashgen.problem import MAX_HEAD_DIM, MAX_VALUE_DIM, Problem
from tests.kernels.targets import DTYPES, every_target, large


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_family_that_serves_the_widest_head_has_a_variant_that_fits(gpu, dtype):
    problem = large(dtype, MAX_HEAD_DIM, value_dim=MAX_VALUE_DIM)
    assert families(problem.spec, gpu)[-1] == "simt"
    for family in families(problem.spec, gpu):
        feasible = variants(problem, gpu, {"family": family})
        assert max(variant.shared_bytes for variant in feasible) <= gpu.sm.shared_per_block


@every_target
def test_variants_keep_the_pins_and_come_fastest_first(target):
    block_m = target.block_m(64)
    found = variants(large(), GPUS[target.gpu], {"family": target.family, "block_m": block_m})
    assert {(variant.family, variant.block_m) for variant in found} == {(target.family, block_m)}
    times = [variant.estimate(large()).ms for variant in found]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("gpu", "dtype", "head_dim", "pins", "message"),
    [
        ("a100", "fp16", 64, {"blok_m": 64}, "no knob 'blok_m'.*block_m, block_n"),
        ("a100", "fp16", 64, {"family": "simt", "stages": 2}, "simt family has no knob 'stages'"),
        ("a100", "fp16", 64, {"family": "fast"}, "no kernel family 'fast'.*simt"),
        ("a100", "fp16", 64, {"block_m": 65}, "block_m=65.*64"),
        ("a100", "fp16", 64, {"block_m": "64"}, "block_m='64'"),
        ("a100", "fp16", 64, {"stages": True}, "stages=True"),
        ("a100", "fp32", 64, {"family": "mma"}, "no true fp32"),
        ("t4", "bf16", 64, {"family": "mma"}, "fp16 only"),
        ("t4", "fp16", 64, {"stages": 2}, "no asynchronous copies"),
        ("t4", "fp16", 256, {"block_n": 128}, "KiB of shared memory.*64 KiB"),
        ("a100", "fp16", 128, {"block_m": 256, "warps": 2}, "registers a thread.*255"),
        ("a100", "fp16", 64, {"block_m": 96, "warps": 8}, "128 must divide block_m"),
        ("a100", "fp16", 64, {"block_m": 16, "block_n": 32, "warps": 4}, "64 must divide block_n"),
        ("a100", "fp32", 64, {"block_m": 16, "warps": 8}, "block_m of at least 32"),
    ],
)
def test_a_bad_pin_names_the_limit(gpu, dtype, head_dim, pins, message):
    with pytest.raises(ArgumentError, match=message):
        variants(large(dtype, head_dim), GPUS[gpu], pins)


@every_target
def test_a_stored_config_outlives_its_knobs(target):
    variant, gpu, block_m = target.variant(), GPUS[target.gpu], target.block_m(64)
    assert stored_variant(large(), gpu, variant.config | {"retired": 3}) == variant
    assert stored_variant(large(), gpu, {"family": target.family, "block_m": block_m}).block_m == block_m
    assert stored_variant(large(), gpu, variant.config | {"block_m": 7}) is None
    assert stored_variant(large(), gpu, variant.config | {"family": "retired"}) is None


def test_the_default_passes_over_variants_that_spill():
    ranked = variants(large(), GPUS["a100"])

    def build(variant):
        return Binary("", "", "", b"", f"{8 * (variant in ranked[:2])} bytes spill stores")

    assert default_variant(large(), GPUS["a100"], build)[0] == ranked[2]


def test_pins_with_no_family_go_to_the_first_tensor_core_family_that_takes_them():
    assert variants(large(), GPUS["h100"], {"block_m": 32, "warps": 2})[0].family == "mma"
    with pytest.raises(ArgumentError, match=r"block_m=8 is not a value of the wgmma family"):
        variants(large(), GPUS["h100"], {"block_m": 8})


@pytest.mark.parametrize(
    ("sizes", "packs", "splits"),
    [
        ({"seqlen_q": 4096}, False, False),
        ({"seqlen_q": 4096, "varlen": True}, True, False),  # mma packs every ragged class
        ({"seqlen_q": 4096, "window": (127, 0), "causal": True}, True, False),
        ({"seqlen_q": 4, "seqlen_k": 8192}, True, True),
        ({"seqlen_q": 1, "seqlen_k": 8192, "mask": "bool"}, True, True),
        ({"seqlen_q": 1, "seqlen_k": 8192, "batch": 256}, True, False),
        ({"seqlen_q": 1, "seqlen_k": 8192, "batch": 256, "varlen": True}, True, True),  # its lengths may be uneven
        ({"seqlen_q": 4096, "varlen": True, "page_size": 16}, True, True),
    ],
    ids=str,
)
def test_heads_are_packed_and_keys_split_where_that_wins(sizes, packs, splits):
    problem = Problem(heads=32, kv_heads=8, head_dim=128, **sizes)
    best = variants(problem.rounded_up(), GPUS["a100"], {"stages": 2, "lazy_rescale": True})[0]
    assert (best.packed_heads > 1, best.splits_kv) == (packs, splits)


def test_one_binary_serves_each_of_its_split_counts():
    pins = {"family": "simt", "block_m": 16, "block_n": 16, "warps": 2}
    for fields, splits in itertools.product(({}, {"varlen": True}, {"kvcache": True}), (1, 4)):
        variant = variants(large(**fields), GPUS["t4"], pins | {"splits": splits})[0]
        same = [count for count in (1, 2, 4) if replace(variant, splits=count).source == variant.source]
        assert same == [count for count in variant.split_counts if count in (1, 2, 4)]


def test_a_call_must_give_every_derived_scalar():
    problem = large(mask="bias")
    variant = variants(problem, GPUS["t4"], {"family": "simt"})[0]
    with pytest.raises(KeyError, match="lacks bias_is_fp32"):
        variant.schedule(problem, Call({}))
