"""The model of time: what must hold whatever its constants are."""

import dataclasses
import itertools

import pytest

from flashgen.gpus import GPUS, KIB
from flashgen.kernels import variants
from flashgen.kernels.estimator import CALL_MS, Footprint, blocks_per_sm
from flashgen.problem import Problem
from tests.kernels.targets import every_target, large


@every_target
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [("batch",), ("seqlen_k",), ("seqlen_q", "seqlen_k")], ids="+".join)
def test_a_larger_problem_never_takes_less_time(target, causal, sizes):
    variant, base = target.variant(causal=causal), Problem(heads=8, seqlen_q=512, head_dim=64, causal=causal)
    times = [variant.estimate(dataclasses.replace(base, **dict.fromkeys(sizes, 2**i))).ms for i in range(16)]
    assert all(0 < shorter <= longer for shorter, longer in itertools.pairwise(times))
    assert times[-1] > 10 * times[0]


@pytest.mark.parametrize(
    "gpu",
    [
        pytest.param(gpu, id=name, marks=[pytest.mark.slow] * (name not in ("t4", "a100", "h100", "b200")))
        for name, gpu in GPUS.items()
    ],
)
@pytest.mark.parametrize(
    "problem",
    [large(), large(head_dim=128, causal=True), Problem(batch=64, heads=32, seqlen_q=1, seqlen_k=8192, head_dim=128)],
    ids=["full", "causal", "decoding"],
)
def test_no_estimate_beats_the_hardware(gpu, problem):
    seconds = variants(problem, gpu)[0].estimate(problem).ms / 1000
    assert problem.flops / seconds < gpu.peak_flops(problem.dtype) * gpu.sms * gpu.clock_ghz * 1e9
    assert problem.nbytes / seconds < gpu.dram_gb_per_s * 1e9


@pytest.mark.parametrize(
    ("gpu", "warps", "registers", "shared_kib", "blocks"),
    [
        ("a100", 4, 255, 48, 2),  # registers
        ("a100", 8, 255, 48, 1),
        ("a100", 4, 168, 16, 3),
        ("a100", 4, 169, 16, 2),
        ("a100", 4, 64, 81, 2),  # shared memory, of which the driver keeps 1 KiB for each block
        ("a100", 4, 64, 82, 1),
        ("rtx4090", 4, 64, 49, 2),
        ("rtx4090", 4, 64, 50, 1),
        ("t4", 4, 64, 32, 2),  # but none on Turing
        ("a100", 8, 32, 1, 8),  # threads
        ("rtx4090", 8, 32, 1, 6),
        ("t4", 8, 32, 1, 4),
    ],
)
def test_occupancy(gpu, warps, registers, shared_kib, blocks):
    assert blocks_per_sm(GPUS[gpu], Footprint(128, 64, warps, registers, shared_kib * KIB)) == blocks


@every_target
def test_one_block_past_a_full_wave_costs_much_of_another(target):
    variant = target.variant()
    wave = variant.gpu.sms * variant.blocks_per_sm
    almost, full, over, two = (
        variant.estimate(Problem(heads=blocks, kv_heads=1, seqlen_q=variant.block_m, seqlen_k=8192, head_dim=64))
        for blocks in (wave - 1, wave, wave + 1, 2 * wave)
    )
    assert (full.waves, two.waves) == (1, 2)
    assert almost.ms == pytest.approx(full.ms, rel=0.01)
    assert 1.2 * full.ms < over.ms <= two.ms
    assert two.ms == pytest.approx(2 * full.ms, rel=0.05)


@every_target
def test_a_causal_mask_saves_about_half(target):
    variant = target.variant()
    assert 0.45 < variant.estimate(large(causal=True)).ms / variant.estimate(large()).ms < 0.6


def decoding(batch=1, **fields):
    sizes = {"heads": 32, "kv_heads": 8, "seqlen_q": 1, "seqlen_k": 8192, "head_dim": 128, "dtype": "bf16"}
    return Problem(batch=batch, causal=True, kvcache=True, **sizes | fields)


def best_ms(problem, gpu, **pins):
    return variants(problem, GPUS[gpu], {"stages": 2} | pins)[0].estimate(problem).ms


def test_long_decoding_is_bound_by_dram_and_gains_from_warps_that_share_the_keys():
    problem = decoding(seqlen_k=2**20)
    best = variants(problem, GPUS["h100"], {"lazy_rescale": True, "family": "mma"})[0]
    assert (best.kv_warps, best.estimate(problem).bound) == (best.warps, "DRAM")
    assert best.estimate(problem).ms < 0.95 * best_ms(problem, "h100", family="mma", block_m=32, block_n=128, warps=2)


def test_decoding_on_slow_memory_is_bound_by_dram():
    problem = decoding(32)
    assert variants(problem, GPUS["l40s"])[0].estimate(problem).bound == "DRAM"


@pytest.mark.parametrize(("gpu", "widened"), [("l40s", False), ("h100", True), ("b200", True), ("rtx5090", False)])
def test_fp8_on_mma_is_no_faster_than_bf16_where_it_is_widened(gpu, widened):
    fp8, bf16 = (best_ms(large(dtype, 128), gpu, family="mma") for dtype in ("fp8", "bf16"))
    assert (fp8 > bf16) == widened


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [{}, {"causal": True}, {"dtype": "fp8"}, {"mask": "bias"}, {"softcap": 50}, {"varlen": True}, {"backward": True}],
    ids=str,
)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_wgmma_beats_mma_in_long_prefill(fields, head_dim):
    problem = large(head_dim=head_dim, **fields)
    assert best_ms(problem, "h100", family="wgmma") < best_ms(problem, "h100", family="mma")


def test_the_least_time_of_a_call_leaves_small_configs_in_order():
    problem = Problem(heads=1, seqlen_q=64, head_dim=64)
    times = [variant.estimate(problem).ms for variant in variants(problem, GPUS["a100"], {"stages": 2, "warps": 4})]
    assert CALL_MS < times[0] < 1.5 * CALL_MS
    assert len(set(times)) > len(times) / 2


@pytest.mark.parametrize(
    ("gpu", "dtype", "tflops"),
    [("h100", "bf16", 989), ("h100", "fp8", 1979), ("a100", "fp8", 312), ("a100", "tf32", 156), ("a100", "fp32", 19.5)],
)
def test_peak_rates_are_the_data_sheets(gpu, dtype, tflops):
    gpu = GPUS[gpu]
    assert gpu.peak_flops(dtype) * gpu.sms * gpu.clock_ghz / 1000 == pytest.approx(tflops, rel=0.01)


@pytest.mark.parametrize(("gpu", "columns", "blocks"), [("b200", 512, 1), ("b200", 256, 2), ("b300", 128, 4)])
def test_tensor_memory_bounds_the_occupancy(gpu, columns, blocks):
    assert blocks_per_sm(GPUS[gpu], Footprint(128, 64, 4, 32, KIB, columns)) == blocks


def default_tcgen05(problem, gpu, **pins):
    return variants(problem, GPUS[gpu], {"family": "tcgen05", **pins})[0].estimate(problem)


@pytest.mark.parametrize(
    "fields", [{}, {"causal": True}, {"dtype": "fp8"}, {"softcap": 50}, {"backward": True}], ids=str
)
def test_tcgen05_beats_mma_in_long_prefill(fields):
    problem = large(head_dim=128, **fields)
    assert default_tcgen05(problem, "b200").ms < best_ms(problem, "b200", family="mma") / 1.5


def test_exponentials_bound_head_dim_64_on_a_b200_and_not_on_a_b300():
    b200, b300 = (default_tcgen05(large(head_dim=64), gpu, polynomial_eighths=0) for gpu in ("b200", "b300"))
    assert (b200.bound, b300.bound) == ("exponentials", "products")
    assert b300.ms * GPUS["b300"].clock_ghz < 0.8 * b200.ms * GPUS["b200"].clock_ghz
