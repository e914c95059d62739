"""Each feature's smallest class of problems, and the small kernels that the tests of the features share."""

import functools

import pytest

import flashgen
from flashgen.gpus import GPUS
from flashgen.kernels import FAMILIES, families, variants
from flashgen.problem import Problem
from tests.kernels.targets import BLACKWELL, BLACKWELL_ULTRA, HOPPER, Target, build

GPU_NAMES = "h100", "a100", "rtx4090", "t4"
EVERY_TARGET = [Target(gpu, family) for gpu in GPU_NAMES for family in FAMILIES if Target(gpu, family).dtypes]
EVERY_TARGET += BLACKWELL, BLACKWELL_ULTRA
QUICK_TARGETS = [HOPPER, Target("rtx4090", "mma"), Target("t4", "simt")]

FEATURES = {
    "window": {"window": (40, 9)},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi": True},
    "sinks": {"sinks": True},
    "bool": {"mask": "bool"},
    "bias": {"mask": "bias"},
    "value_dim": {"value_dim": 48},
    "varlen": {"varlen": True},
    "paged_varlen": {"varlen": True, "page_size": 5},
    "kvcache": {"kvcache": True},
    "paged_kvcache": {"kvcache": True, "page_size": 5},
    "fp8": {"dtype": "fp8"},
}
RAGGED = [name for name, fields in FEATURES.items() if fields.keys() & {"varlen", "kvcache"}]
DIM = 32
GROUP = 3  # which divides no tile
BLOCK_N = 32
SPLITS = 4
_SMALL = {
    "tcgen05": {"block_m": 256, "stages": 2, "cluster": 1, "polynomial_eighths": 1},
    "wgmma": {"block_m": 128, "stages": 2, "ping_pong": True, "late_wait": True, "cluster": 1, "polynomial_eighths": 0},
    "mma": {"block_m": 32, "warps": 2},
    "simt": {"block_m": 16, "warps": 4},
}


def problem_with(feature, seqlen_q=1, seqlen_k=4096, **fields):
    sizes = {"heads": GROUP if feature in RAGGED else 1, "kv_heads": 1, "seqlen_q": seqlen_q, "seqlen_k": seqlen_k}
    return Problem(**sizes | {"head_dim": DIM} | FEATURES[feature] | fields)


def serves(target, problem):
    return target.family in families(problem.spec, GPUS[target.gpu])


def with_features(*features, slow=()):
    """Runs a test on each quick target with each feature that it serves, and slowly on Blackwell and on `slow`."""
    cases = [
        pytest.param(target, feature, marks=() if target in QUICK_TARGETS else pytest.mark.slow)
        for target in dict.fromkeys((*QUICK_TARGETS, BLACKWELL, *slow))
        for feature in features
        if serves(target, problem_with(feature))
    ]
    return pytest.mark.parametrize(("target", "feature"), cases, ids=str)


def small_variant(target, problem, **pins):
    block_n = max(BLOCK_N, min(FAMILIES[target.family].space_for(problem.spec)["block_n"]))
    pins = {"family": target.family, "block_n": block_n, **_SMALL[target.family], **pins}
    return _best(
        problem.spec,
        target.gpu,
        **({"splits": SPLITS if problem.kvcache else 1} if FAMILIES[target.family].split_kv else {}) | pins,
    )


@functools.cache
def _best(spec, gpu, **pins):
    """The sizes are fixed, so that a class has one binary."""
    fields = spec.problem_fields()
    fields |= {"window": (9, 9) if spec.window else None, "softcap": float(spec.softcap)}
    return variants(Problem(heads=spec.group, kv_heads=1, seqlen_q=4096, **fields), GPUS[gpu], pins)[0]


def load(variant, problem):
    """The variant as a user gets it. Every kernel that comes this way must compile without a warning."""
    name = next(name for name in GPUS if GPUS[name] == variant.gpu)
    kernel = flashgen.load(problem, device=f"emu:{name}", config=variant.config)
    assert kernel.source == variant.source
    assert "warning" not in _log(variant).lower(), _log(variant)
    return kernel


@functools.cache
def _log(variant):
    return build(variant).log


def small_kernel(target, problem, **pins):
    return load(small_variant(target, problem, **pins), problem)
