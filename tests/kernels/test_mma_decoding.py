"""The mma family's decoding loop: warps that share the keys, pages, a shared V, and the loop's machine code."""

import numpy as np
import pytest

from flashgen.checking.correctness import check_cases
from flashgen.checking.statistics import loop_bank_conflicts
from flashgen.compiler import compile_source, sass
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, variants
from flashgen.problem import Problem
from tests.kernels.features import load
from tests.kernels.scenes import Scene
from tests.kernels.targets import Target, build

slow = pytest.mark.slow
FOUR_WARPS = {"block_m": 16, "block_n": 64, "warps": 4}
TWO_BY_TWO = {"block_m": 32, "block_n": 32, "warps": 4}
CACHE = {"kvcache": True}
SCORES = {"causal": True, "softcap": 1.5, "alibi": True, "sinks": True}
LENGTHS = [(2, 200), (2, 17), (2, 64), (2, 0)]  # the last three leave some warps, or all of them, without a key


def small(**fields):
    sizes = {"batch": len(LENGTHS), "heads": 6, "kv_heads": 2, "seqlen_q": 2, "seqlen_k": 200, "head_dim": 32}
    return Problem(**sizes | fields)


def pinned(problem, gpu, **pins):
    pins = {"family": "mma", "stages": 1 if gpu == "t4" else 2, "splits": 2 if problem.kvcache else None} | pins
    return variants(problem, GPUS[gpu], {knob: value for knob, value in pins.items() if value is not None})[0]


def check(problem, gpu, **pins):
    variant = pinned(problem, gpu, **pins)
    Scene(problem, LENGTHS if problem.spec.ragged else None, mask_axes="bk").check(load(variant, problem))
    return variant


@pytest.mark.parametrize(
    ("gpu", "fields", "pins"),
    [
        ("h100", CACHE | SCORES | {"page_size": 16, "dtype": "bf16"}, FOUR_WARPS | {"stages": 3}),
        ("a100", {"mask": "bool", "seqlen_q": 7}, TWO_BY_TWO | {"lazy_rescale": False, "pack_gqa": True, "splits": 2}),
        ("t4", {"varlen": True, "window": (70, 0)}, FOUR_WARPS | {"splits": 4}),
        pytest.param("rtx4090", CACHE | {"dtype": "fp8"}, TWO_BY_TWO | {"block_n": 64}, marks=slow),
        pytest.param("a100", CACHE | {"dtype": "tf32", "window": (70, 0)}, FOUR_WARPS | {"stages": 1}, marks=slow),
        pytest.param("rtx4090", {"mask": "bias", "out_dtype": "fp32"}, FOUR_WARPS | {"stages": 1}, marks=slow),
        pytest.param("a100", CACHE | {"head_dim": 272}, TWO_BY_TWO | {"warps": 8}, marks=slow),
    ],
)
def test_warps_that_share_the_keys_match_float64(gpu, fields, pins):
    assert check(small(**fields), gpu, **pins).kv_warps > 1


@pytest.mark.parametrize(
    ("size", "fields", "pins"),
    [
        (1, {"varlen": True}, FOUR_WARPS | {"stages": 1}),
        (96, CACHE | {"head_dim": 64, "value_dim": 32}, {"block_m": 32, "block_n": 64, "warps": 2}),
        pytest.param(7, {"varlen": True}, {"block_m": 64, "block_n": 48, "warps": 4, "stages": 4}, marks=slow),
        pytest.param(256, CACHE | {"head_dim": 64}, FOUR_WARPS, marks=slow),
        pytest.param(16, CACHE, {"block_m": 128, "block_n": 16, "warps": 8}, marks=slow),
    ],
)
def test_pages_of_any_size_match_float64(size, fields, pins):
    check(small(page_size=size, **fields), "a100", **pins)


@pytest.mark.parametrize("pins", [TWO_BY_TWO, pytest.param({"block_m": 64, "block_n": 16, "stages": 1}, marks=slow)])
def test_warps_without_a_row_of_a_mixed_batch_only_load(pins):
    problem = small(varlen=True, causal=True, batch=3, heads=2, kv_heads=1, seqlen_q=21, seqlen_k=600, page_size=16)
    variant = pinned(problem, "a100", **pins, splits=4)
    assert "if (has_rows) gemm_qk" in variant.source
    Scene(problem, [(1, 600), (21, 40), (9, 33)]).check(load(variant, problem))


def test_the_check_passes_shared_keys_and_rejects_a_merge_that_does_not_rescale():
    variant, device = pinned(small(head_dim=16), "a100", **FOUR_WARPS), Target("a100", "mma").device
    assert check_cases(device(), variant, build(variant), "short") <= 1
    source = variant.source.replace("sum[0] += top * x.x", "sum[0] += x.x")
    assert source != variant.source
    with pytest.raises(KernelError, match="wrong result"):
        check_cases(device(), variant, compile_source(source, variant.target), "short")


@pytest.mark.parametrize(
    ("gpu", "fields", "pins"),
    [
        ("a100", CACHE | {"page_size": 16}, FOUR_WARPS),
        ("t4", {"varlen": True, "page_size": 5}, TWO_BY_TWO),
        pytest.param("rtx4090", CACHE | {"kv_dtype": "fp8"}, FOUR_WARPS | {"stages": 1}, marks=slow),
    ],
)
def test_a_v_that_is_part_of_k_is_not_read_again(gpu, fields, pins, blocks):
    def read(shared_kv):
        check(small(value_dim=16, shared_kv=shared_kv, **fields), gpu, **pins)
        return sum(block.read for block in blocks)

    problem = small(**fields)
    v_bytes = sum(keys for _, keys in LENGTHS) * problem.kv_heads * 16 * (1 if problem.kv_dtype else 2)
    assert read(False) - read(True) == v_bytes


@slow
@pytest.mark.parametrize("gpu", ["a100", "rtx4090", "t4"])
def test_latent_decoding_runs_on_tensor_cores_without_wgmma(gpu):
    sizes = {"batch": 1, "heads": 16, "kv_heads": 1, "seqlen_q": 1, "seqlen_k": 40, "head_dim": 576, "value_dim": 512}
    problem = small(**sizes, **CACHE, page_size=16, shared_kv=True)
    variant, binary = default_variant(problem, GPUS[gpu], build)
    assert (variant.family, binary.spill_bytes) == ("mma", 0)
    Scene(problem).check(load(variant, problem))


@pytest.mark.parametrize("target", [Target("a100", "mma"), Target("t4", "simt")], ids=str)
def test_an_fp32_output_is_not_rounded_to_16_bits(target):
    """Every weight is 1, so the only rounding is that of fp32 sums."""
    problem = small(dtype="bf16", out_dtype="fp32", batch=1)
    scene = Scene(problem, scale=0.0)
    variant = variants(problem, GPUS[target.gpu], {"family": target.family, "block_m": 32, "block_n": 32})[0]
    [(out, _)] = scene.check(load(variant, problem))
    np.testing.assert_allclose(out, scene.exact(0)[0], 0, 1e-6)


@pytest.mark.parametrize(
    ("gpu", "fields", "limit"),
    [
        ("h100", {}, 25),
        ("a100", {"page_size": 16, "batch": 32}, 28),
        pytest.param("a100", {}, 25, marks=slow),
        pytest.param("h100", {"page_size": 1}, 28, marks=slow),
        pytest.param("h100", {"page_size": 5}, 35, marks=slow),
        pytest.param("a100", {"page_size": 256, "kvcache": False, "varlen": True}, 25, marks=slow),
    ],
)
def test_the_default_decoding_loop_is_short_for_what_it_copies(gpu, fields, limit):
    sizes = {"heads": 32, "kv_heads": 8, "seqlen_q": 1, "seqlen_k": 8192, "head_dim": 128}
    problem = Problem(**sizes | CACHE | fields, dtype="bf16", causal=True)
    variant, binary = default_variant(problem, GPUS[gpu], build, {"family": "mma"})
    loop = [opcode.partition(".")[0] for opcode in sass.main_loop(sass.disassemble(binary.cubin))]
    assert (variant.kv_warps, binary.spill_bytes) == (variant.warps, 0)
    assert len(loop) / (loop.count("LDGSTS") * 32 * 16 / 1024) <= limit
    assert "I2F" not in loop  # a division starts with one
    assert loop.count("BRA") <= 4  # the loop's own, and those around the rescaling
    assert loop.count("LDG") <= loop.count("LDGSTS") / 4  # a row of K and one of V take two copies each
    assert loop_bank_conflicts(variant, binary) == 0
