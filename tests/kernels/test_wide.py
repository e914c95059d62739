"""Value dims of their own, and heads of up to 576."""

import pytest

import flashgen
from flashgen.gpus import GPUS
from flashgen.kernels import families
from flashgen.problem import Problem
from tests.kernels.features import small_kernel
from tests.kernels.plain import assert_close, normal, plain_attention
from tests.kernels.scenes import Scene
from tests.kernels.sparse import SparseLaunch
from tests.kernels.targets import BLACKWELL, HOPPER, Target

slow = pytest.mark.slow
LATENT = {"head_dim": 576, "value_dim": 512}
PAGED_DECODING = {"kvcache": True, "page_size": 16, "heads": 16, "seqlen_q": 1}


def wide(**fields):
    return Problem(**{"heads": 1, "kv_heads": 1, "seqlen_q": 19, "seqlen_k": 70, "dtype": "bf16"} | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 192, "value_dim": 128, "causal": True},
        LATENT | PAGED_DECODING,
        pytest.param({"head_dim": 512}, marks=slow),
        pytest.param(LATENT, marks=slow),
        pytest.param({"head_dim": 128, "dtype": "fp16"} | PAGED_DECODING, marks=slow),
    ],
    ids=lambda fields: str(wide(**fields).spec),
)
def test_h100_serves_it_on_tensor_cores(fields):
    problem = wide(**fields)
    kernel = flashgen.load(problem, device="emu:h100")
    assert "mma.sync" in kernel.ptx or "wgmma.mma_async" in kernel.ptx
    Scene(problem).check(kernel)


@slow
@pytest.mark.parametrize(
    ("fields", "family"),
    [({"head_dim": 192, "value_dim": 128, "causal": True}, "tcgen05"), (LATENT | PAGED_DECODING, "mma")],
    ids=["192-128", "latent"],
)
def test_b200_leaves_only_wider_heads_to_mma(fields, family):
    kernel = flashgen.load(wide(**fields), device="emu:b200")
    assert kernel.config["family"] == family
    Scene(wide(**fields)).check(kernel)


def test_a_slower_family_serves_where_shared_memory_is_too_small():
    gpu, dtype = "rtx4090", "tf32"
    problem = wide(**LATENT, dtype=dtype, seqlen_q=2, seqlen_k=9)
    assert families(wide(head_dim=64, dtype=dtype).spec, GPUS[gpu])[0] == "mma"
    assert families(problem.spec, GPUS[gpu]) == ["simt"]
    Scene(problem).check(gpu=gpu)


@pytest.mark.parametrize(
    "target",
    [HOPPER, *(pytest.param(t, marks=slow) for t in (BLACKWELL, Target("a100", "mma"), Target("a100", "simt")))],
    ids=str,
)
def test_v_may_be_twice_as_wide_as_k(target):
    problem = wide(head_dim=64, value_dim=128, seqlen_q=129, seqlen_k=769)
    Scene(problem).check(small_kernel(target, problem))


@slow
def test_the_last_of_33728_rows_at_head_dim_512():
    problem = wide(head_dim=512, dtype="fp32", seqlen_q=33728, seqlen_k=7)
    q, k, v = normal(1, 7, dtype="fp32", head_dim=512)
    sparse, last = SparseLaunch(Target("a100", "simt").variant("fp32", 512), problem), (0, 33727, 0)
    sparse.write("q", q, last)
    sparse.write("k", k)
    sparse.write("v", v)
    sparse.run([0])
    assert_close(sparse.results((1, 1, 1), last), plain_attention(q, k, v), "fp32")
