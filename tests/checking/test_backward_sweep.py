"""Gradients against float64 through the full check, over GPUs, precisions, head dims and features."""

import pytest

from flashgen.checking.correctness import check_cases
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant
from tests.kernels.targets import Target, build, large

FEATURES = {
    "plain": {},
    "causal": {"causal": True},
    "window-sinks": {"causal": True, "window": (9, 0), "sinks": True},
    "softcap-alibi": {"window": (9, 9), "softcap": 30, "alibi": True},
    "bool": {"mask": "bool", "causal": True},
    "bias": {"mask": "bias"},
    "varlen": {"varlen": True, "causal": True, "kv_heads": 16},
    "varlen-scores": {"varlen": True, "window": (9, 9), "softcap": 30, "alibi": True, "sinks": True},
    "bias-scores": {"mask": "bias", "causal": True, "softcap": 30, "alibi": True, "sinks": True},
}
DIMS = ((128, 128), (256, 256), (64, 64), (72, 72), (3, 3), (192, 128), (32, 80), (20, 20))
NARROW_DIMS = (*(dims for dims in DIMS if max(dims) <= 128), (128, 40))
TENSOR_CORES = [Target("h100", "wgmma"), Target("a100", "mma"), Target("rtx4090", "mma"), Target("t4", "mma")]


def sweep():
    """Every feature and pair of dims on each GPU's tensor cores, paired differently; and once on simt and tcgen05."""
    for i, features in enumerate(FEATURES):
        for turn, target in enumerate(TENSOR_CORES):
            yield target, target.prefer(("bf16", "fp16")[(i + turn) % 2]), DIMS[(i + 3 * turn) % len(DIMS)], features
        yield (
            Target(TENSOR_CORES[i % 4].gpu, "simt"),
            ("fp32", "bf16", "tf32", "fp16")[i // 2 % 4],
            DIMS[-i % len(DIMS)],
            features,
        )
        if features not in ("causal", "bias"):  # other rows have both, and this family's full check is long
            dtype = ("bf16", "fp16")[i // 2 % 2]
            yield Target(("b200", "b300")[i % 2], "tcgen05"), dtype, NARROW_DIMS[i % len(NARROW_DIMS)], features


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtype", "dims", "features"), list(sweep()), ids=lambda x: str(x).replace(" ", ""))
def test_the_default_kernel_passes_the_full_check(target, dtype, dims, features, record_property):
    problem = large(dtype, dims[0], value_dim=dims[1], backward=True, **FEATURES[features])
    variant, binary = default_variant(problem, GPUS[target.gpu], build, {"family": target.family})
    ratio = check_cases(target.device(), variant, binary, "full")
    record_property("error_ratio", ratio)
    assert 0.01 < ratio <= 1
