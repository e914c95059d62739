"""FP8 that a kernel widens itself: a 16-bit Q over FP8 K and V, and FP8 on GPUs whose mma.sync lacks it."""

import numpy as np
import pytest

import flashgen
from flashgen.checking.correctness import check_cases
from flashgen.checking.statistics import loop_bank_conflicts
from flashgen.compiler import sass
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, families, variants
from flashgen.kernels.edited import EditedSource
from flashgen.problem import Problem
from tests.kernels.features import load
from tests.kernels.plain import TYPES
from tests.kernels.scenes import Scene
from tests.kernels.targets import Target, build, large

slow = pytest.mark.slow
DECODING = {"block_m": 16, "block_n": 32, "warps": 2}
PREFILL = {"block_m": 64, "block_n": 32, "warps": 2}
TCGEN05 = {"family": "tcgen05", "block_m": 128, "block_n": 64}


def small(**fields):
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 3, "seqlen_k": 75, "head_dim": 48}
    return Problem(**sizes | {"kv_dtype": "fp8"} | fields)


def pinned(problem, gpu, pins):
    return variants(problem, GPUS[gpu], {"family": "mma"} | pins)[0]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("gpu", ["a100", "rtx4090", pytest.param("b200", marks=slow)])  # only the first has no cvt
def test_every_e4m3_value_is_widened_exactly(gpu, dtype):
    """With one key, O is that key's V and the LSE is its score. Each head's Q picks one channel of K."""
    codes = np.arange(256, dtype=np.uint8).view(TYPES["fp8"]).reshape(16, 1, 1, 16)
    values = codes.astype(np.float32)
    problem = small(dtype=dtype, batch=16, heads=1, kv_heads=1, seqlen_q=16, seqlen_k=1, head_dim=16)
    kernel = load(pinned(problem, gpu, TCGEN05 if gpu == "b200" else DECODING), problem)
    q = np.tile(np.eye(16)[:, None], (16, 1, 1, 1)).astype(TYPES[dtype])

    out = kernel(q, np.zeros_like(codes), codes)
    np.testing.assert_array_equal(out.astype(np.float32), values.repeat(16, axis=1))
    finite = np.where(np.isnan(values), 0, values)
    _, lse = kernel(q, finite.astype(codes.dtype), codes, scale=1.0, return_lse=True)
    np.testing.assert_allclose(lse, finite[:, 0], 1e-6, 1e-5)


@pytest.mark.parametrize(
    ("gpu", "fields", "pins"),
    [
        ("h100", {"dtype": "bf16", "kvcache": True, "page_size": 16, "sinks": True}, DECODING | {"splits": 2}),
        ("a100", {"varlen": True, "causal": True, "out_dtype": "fp32"}, PREFILL | {"stages": 1, "splits": 1}),
        ("h100", {"dtype": "fp8", "kvcache": True, "window": (40, 0)}, DECODING),
        ("t4", {"dtype": "bf16", "kvcache": True, "page_size": 5}, {"family": "simt", "block_m": 8, "block_n": 16}),
        pytest.param("b200", {"dtype": "bf16", "kvcache": True, "page_size": 16, "sinks": True}, TCGEN05, marks=slow),
        pytest.param("b300", {"varlen": True, "page_size": 1, "value_dim": 80}, TCGEN05, marks=slow),
        pytest.param("b200", {"dtype": "fp8", "out_dtype": "fp32", "value_dim": 96}, TCGEN05, marks=slow),
        pytest.param("t4", {"kvcache": True}, DECODING, marks=slow),
        pytest.param("a100", {"dtype": "bf16", "mask": "bias", "softcap": 3, "seqlen_q": 70}, PREFILL, marks=slow),
        pytest.param("rtx4090", {"varlen": True, "page_size": 1, "value_dim": 80}, PREFILL, marks=slow),
        pytest.param("a100", {"dtype": "fp8", "seqlen_q": 70, "out_dtype": "fp32"}, PREFILL, marks=slow),
        pytest.param("rtx4090", {"dtype": "fp8", "out_dtype": "fp32", "value_dim": 96}, PREFILL, marks=slow),
    ],
)
def test_it_matches_float64_in_every_form_of_call(gpu, fields, pins):
    problem = small(**fields)
    scene = Scene(problem, [(3, 75), (3, 9)] if problem.spec.ragged else None, scale=-0.2)
    scene.check(load(pinned(problem, gpu, pins), problem))


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [("a100", "bf16"), *(pytest.param(*case, marks=slow) for case in (("rtx4090", "fp16"), ("h100", "fp8")))],
)
def test_it_passes_the_check_without_bank_conflicts(gpu, dtype):
    variant = pinned(small(dtype=dtype, head_dim=32), gpu, DECODING)
    binary = build(variant)
    assert 0.01 < check_cases(Target(gpu, "mma").device(), variant, binary, "full") <= 1
    assert loop_bank_conflicts(variant, binary) == 0


@slow
def test_an_edited_source_may_keep_its_fp8_products_where_the_template_widens(tmp_path):
    problem = small(dtype="fp8", head_dim=32)
    path = tmp_path / "k.cu"
    path.write_text(pinned(problem, "rtx4090", PREFILL).source.replace("; sm_89", "; sm_90a"))
    kernel = flashgen.load(problem, source=path, device="emu:h100")
    assert ".e4m3.e4m3" in kernel.ptx
    variant = EditedSource.read(path).variant(problem, GPUS["h100"])
    assert check_cases(Target("h100", "mma").device(), variant, build(variant), "short") <= 1


def test_tensor_cores_serve_it_from_sm_80_and_turing_says_what_it_lacks():
    for dtype in "fp16", "bf16", "fp8":
        spec = small(dtype=dtype).spec
        assert all("mma" in families(spec, gpu) for gpu in GPUS.values() if gpu.capability >= 80)
    with pytest.raises(ArgumentError, match="T4 has tensor cores for fp16 only"):
        pinned(small(dtype="bf16"), "t4", {})


@pytest.mark.parametrize(
    ("gpu", "head_dim", "product"),
    [
        ("h100", 256, "HMMA.16816.F32"),
        pytest.param("b200", 256, "HMMA.16816.F32", marks=slow),
        pytest.param("rtx4090", 256, "QMMA.16832.F32.E4M3.E4M3", marks=slow),
        pytest.param("rtx5090", 128, "QMMA.16832.F32.E4M3.E4M3", marks=slow),
    ],
)
def test_ptxas_emulates_no_fp8_product_and_the_default_does_not_spill(gpu, head_dim, product):
    _, binary = default_variant(large("fp8", head_dim), GPUS[gpu], build, {"family": "mma"})
    loop = sass.main_loop(sass.disassemble(binary.cubin))
    assert {opcode for opcode in loop if "MMA" in opcode and "HFMA2" not in opcode} == {product}
    assert (".e4m3.e4m3" in binary.ptx) == product.startswith("QMMA")
    assert binary.spill_bytes == 0
