"""What only the tcgen05 family has: its hand-overs of tensor memory and the faults of one, and its polynomial."""

import re

import numpy as np
import pytest

import flashgen
from flashgen.arithmetic import ceil_div
from flashgen.checking.correctness import check_cases
from flashgen.compiler import compile_source
from flashgen.errors import ArgumentError, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import families, variants
from flashgen.launch import Launch
from flashgen.problem import Problem
from tests.kernels.plain import assert_attends, assert_close, attend, normal, plain_attention
from tests.kernels.targets import BLACKWELL, BLACKWELL_ULTRA, build, large

B200 = GPUS[BLACKWELL.gpu]
SMALL = {"block_n": 32, "stages": 2, "polynomial_eighths": 1}
SHAPES = {
    "two tiles": {"block_m": 256, "cluster": 1},
    "one tile": {"block_m": 128, "cluster": 1},
    "a pair": {"block_m": 256, "cluster": 2},
}
RACE = "race|in-flight|fence"

# For each fault: the kernel's shape, the text to replace, what takes its place, and how the emulator's report starts.
FAULTS = {
    "no wait::st after P": (
        "two tiles",
        "tmem_wait_store();\n  slot.hand_over",
        "slot.hand_over",
        "in-flight: .*wait::st",
    ),
    "no wait::ld after S": ("two tiles", "tmem_wait_load();  // P will", "// P will", "in-flight: .*wait::ld"),
    "no fence after a wait": (
        "two tiles",
        "parity);\n    fence_after_sync();",
        "parity);",
        "fence: .*after_thread_sync",
    ),
    "no dealloc": ("two tiles", "shared.deallocate();", "", "tensor-memory: .*dealloc"),
    "the next S overwrites P": ("one tile", "return tmem + index * BLOCK_N;", "return tmem;", RACE),
}
MORE_FAULTS = {
    "no wait::st after O": ("two tiles", "  }\n  tmem_wait_store();", "  }", "in-flight: .*wait::st"),
    "no wait::ld after O": ("two tiles", "at);\n  tmem_wait_load();", "at);", "in-flight: .*wait::ld"),
    "no fence before a hand-over": (
        "two tiles",
        "event) const {\n    fence_before_sync();",
        "event) const {",
        "fence: .*before_thread_sync",
    ),
    "no fence before dealloc": ("one tile", "fence_before_sync();\n  __syncwarp();", "__syncwarp();", RACE),
    "P V starts before the rest of P": ("two tiles", "slot.wait(P_READY);", "", RACE),
    "O is corrected during P V": (
        "one tile",
        "summed.wait(PV_DONE);\n          summed.a",
        "summed.a",
        RACE + "|mbarrier",
    ),
    "O is read during the last P V": ("two tiles", "summed.wait(PV_DONE);\n      write_rows", "write_rows", RACE),
    "Q K^T is issued before P V": (
        "two tiles",
        "issue_pv(pv, v.tile(), n != start);  // O += P V\n      if (more) acquire(k), issue_qk(qk, q, k.tile());",
        "if (more) acquire(k), issue_qk(qk, q, k.tile());\n      issue_pv(pv, v.tile(), n != start);",
        RACE + "|mbarrier",
    ),
    "K and V are freed early": ("two tiles", "mma_commit(pipeline.empty())", "mbarrier_arrive(pipeline.empty())", RACE),
    "O's panel is freed early": ("two tiles", "        tma_store_wait();\n", "", RACE),
    "no proxy fence after O": ("two tiles", "fence_proxy_async();\n    mbarrier_arrive(", "mbarrier_arrive(", RACE),
    "no proxy fence after Q's sign": ("two tiles", "fence_proxy_async();\n    __syncwarp();", "__syncwarp();", RACE),
    "the other block's K is not awaited": ("a pair", "KV_ARRIVALS + leads_pair()", "KV_ARRIVALS", RACE + "|mbarrier"),
    "a block frees while the other works": ("a pair", "cluster_sync();  // Neither", "__syncthreads();  //", RACE),
}
POLYNOMIAL = re.compile(r"^// Each of these works on two floats.*? polynomial_exp2\(.*?^}$", re.MULTILINE | re.DOTALL)
MAIN_LOOPS = {
    "softmax": r"^  auto step = .*?^  };$",
    "products": r"^__device__[^\n]* issue_gemms\(.*?^}$",
    "correction": r"^__device__[^\n]* correct_tiles\(.*?^}$",
    "loading": r"^__device__[^\n]* load_tile\(.*?^}$",
}


def small(shape):
    return BLACKWELL.variant("fp16", 16, **SMALL, **SHAPES[shape])


@pytest.mark.parametrize("shape", ["two tiles", "one tile", pytest.param("a pair", marks=pytest.mark.slow)])
def test_the_kernel_passes_before_a_fault_is_planted(shape):
    assert check_cases(BLACKWELL.device(), small(shape), build(small(shape)), "full") <= 1


@pytest.mark.parametrize("fault", [*FAULTS, *(pytest.param(fault, marks=pytest.mark.slow) for fault in MORE_FAULTS)])
def test_a_fault_in_a_hand_over_is_reported(fault):
    shape, old, new, report = (FAULTS | MORE_FAULTS)[fault]
    variant = small(shape)
    assert old in variant.source, "the fault was not planted: the template has changed"
    binary = compile_source(variant.source.replace(old, new), variant.target)
    with pytest.raises(KernelError, match=f"^(?:{report})"):
        check_cases(BLACKWELL.device(), variant, binary, "full")


@pytest.mark.parametrize("block_m", [256, pytest.param(128, marks=pytest.mark.slow)])
def test_both_blocks_of_a_pair_take_the_scales_sign(block_m):
    pins = {**SMALL, "block_m": block_m, "cluster": 2}
    assert_attends(BLACKWELL, *normal(4 * block_m - 3, 97, head_dim=16), scale=-0.25, **pins)


def test_both_blocks_of_a_pair_clear_the_padding_of_v_before_it_is_read():
    """The kernel for a dense bias is the only one that both runs in pairs and may meet key padding."""
    q, k, v = normal(130, 70, head_dim=32)
    bias = np.where(np.arange(70) % 3, 0.5, -np.inf).astype(np.float32).reshape(1, 1, 1, 70)
    exact = plain_attention(q, k, v, mask=bias)
    k[0, ::3] = v[0, ::3] = np.nan
    problem = Problem(heads=1, seqlen_q=130, seqlen_k=70, head_dim=32, mask="bias", dense_mask=True)
    config = {"family": "tcgen05", **SMALL, "block_m": 128, "cluster": 2}
    kernel = flashgen.load(problem, device="emu:b200", config=config)
    assert_close(kernel(q, k, v, mask=bias, return_lse=True), exact)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "head_dim", "value_dim", "pins"),
    [
        (BLACKWELL, "bf16", 192, 128, {"cluster": 2}),
        (BLACKWELL, "bf16", 192, 128, {"cluster": 1, "block_m": 256, "block_n": 96}),
        (BLACKWELL, "fp8", 256, 256, {"cluster": 2}),
        (BLACKWELL, "fp8", 80, 32, {"cluster": 2, "block_n": 96}),
        (BLACKWELL, "fp8", 96, 160, {"cluster": 1, "block_n": 64}),
        (BLACKWELL_ULTRA, "fp8", 128, 128, {"cluster": 1}),
        (BLACKWELL_ULTRA, "bf16", 128, 128, {"cluster": 2}),
        (BLACKWELL_ULTRA, "fp16", 48, 48, {"cluster": 1, "block_n": 96, "polynomial_eighths": 2}),
    ],
    ids=str,
)
def test_what_the_sweep_of_knobs_leaves_out_passes_the_full_check(target, dtype, head_dim, value_dim, pins):
    problem = large(dtype, head_dim, causal=pins["cluster"] == 1, value_dim=value_dim)
    variant = variants(problem, GPUS[target.gpu], {"family": target.family, **pins})[0]
    assert check_cases(target.device(), variant, build(variant), "full") <= 1


@pytest.mark.parametrize("gpu", GPUS)
def test_the_family_is_the_first_on_data_centre_blackwell_and_serves_no_other_gpu(gpu):
    for dtype, head_dim, value_dim in (("fp16", 256, 256), ("bf16", 192, 128), ("fp8", 256, 256)):
        served = families(large(dtype, head_dim, value_dim=value_dim).spec, GPUS[gpu])
        assert served[0] == "tcgen05" if gpu in ("b200", "b300") else "tcgen05" not in served


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "causal", "tile", "cluster"),
    [
        (64, 64, False, (256, 128), 1),
        (64, 64, True, (256, 128), 1),
        (128, 128, False, (256, 128), 2),
        (128, 128, True, (256, 128), 1),
        (192, 128, False, (256, 128), 2),
        (256, 256, False, (128, 128), 2),
    ],
)
def test_the_default_follows_flash_attentions_table(head_dim, value_dim, causal, tile, cluster):
    for gpu, eighths in (("b200", 1), ("b300", 0)):
        default = variants(large("bf16", head_dim, causal, value_dim=value_dim), GPUS[gpu])[0]
        assert (default.family, (default.block_m, default.block_n), default.cluster) == ("tcgen05", tile, cluster)
        assert (default.polynomial_eighths, default.max_with_load) == (eighths, gpu == "b300")


def test_two_tiles_that_do_not_fit_tensor_memory_are_refused():
    with pytest.raises(ArgumentError, match="columns of tensor memory"):
        variants(large("fp8", 256), B200, {"family": "tcgen05", "block_m": 256})


def polynomial_exp2(x):
    variant = small("one tile")
    source = f"""using u32 = unsigned;
{POLYNOMIAL.search(variant.source)[0]}
extern "C" __global__ void apply(float2* x) {{ x += blockIdx.x * 256 + threadIdx.x; *x = polynomial_exp2(*x); }}
"""
    device, values = BLACKWELL.device(), np.resize(x, ceil_div(len(x), 512) * 512)
    address = device.allocate(values.nbytes)
    device.upload(address, values)
    launch = Launch("apply", len(values) // 512, 256, 0, ("x",), ())
    device.bind(compile_source(source, variant.target), launch)(0, address)
    device.download(address, values)
    return values[: len(x)]


def test_the_polynomial_is_as_close_as_the_instruction():
    x = np.concatenate([np.linspace(-1, 1, 2**16), np.linspace(-125, 17, 2**16)]).astype(np.float32)
    assert np.abs(polynomial_exp2(x) / np.exp2(x.astype(np.float64)) - 1).max() <= 2**-22  # the bound of ex2.approx


def test_the_polynomial_is_exact_at_whole_numbers_and_falls_to_zero():
    x = np.array([0, 8, -126, -127, -1e30, -np.inf], np.float32)
    np.testing.assert_array_equal(polynomial_exp2(x), [1, 256, 2.0**-126, 0, 0, 0])
    tiny = polynomial_exp2(np.linspace(-128, -126, 512).astype(np.float32))
    assert ((tiny >= 0) & (tiny <= 2.0**-126)).all()


@pytest.mark.parametrize("target", [BLACKWELL, BLACKWELL_ULTRA], ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_no_number_spoils_its_row_even_where_the_polynomial_would_drop_it(target, value):
    """Key 32 is the first of an unmasked block, so the polynomial takes it. Rows 0 to 3 give it the opposite sign."""
    q, k, v = normal(8, 96, head_dim=16)
    q[0, :4, 0, 0], q[0, 4:, 0, 0], k[0, 32, 0, 0] = -1, 1, value
    out, lse = attend(target, q, k, v, **SMALL, **SHAPES["one tile"])
    first_spoilt = 0 if np.isnan(value) else 4
    assert np.isnan(out[0, first_spoilt:]).all() and np.isnan(lse[0, 0, first_spoilt:]).all()
    exact = plain_attention(q[:, :first_spoilt], np.delete(k, 32, axis=1), np.delete(v, 32, axis=1))
    assert_close((out[:, :first_spoilt], lse[..., :first_spoilt]), exact)


def test_a_rows_bits_do_not_depend_on_when_its_neighbours_rescale():
    q, k, v = normal(32, 160, head_dim=16)
    loud, pins = q.copy(), {**SMALL, **SHAPES["one tile"]}
    loud[0, 1:] *= 40
    (out, lse), (other_out, other_lse) = (attend(BLACKWELL, rows, k, v, **pins) for rows in (q, loud))
    np.testing.assert_array_equal(out[0, 0], other_out[0, 0])
    assert lse[0, 0, 0] == other_lse[0, 0, 0]


@pytest.mark.parametrize("target", [BLACKWELL, BLACKWELL_ULTRA], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_main_loop_fits_one_screen(target, shape):
    source = target.variant(**SHAPES[shape]).source
    for role, pattern in MAIN_LOOPS.items():
        loop = re.search(pattern, source, re.MULTILINE | re.DOTALL)[0]
        assert 10 < len(loop.splitlines()) <= 40 and "asm" not in loop, role
