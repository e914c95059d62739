"""Score functions, mask functions and dropout in the forward kernels, beside each other and the built-in options."""

import functools

import numpy as np
import pytest

import flashgen
from flashgen.problem import Problem
from flashgen.spec.dropout import keep_mask
from tests.kernels.scenes import Scene

HEADS, SEED, DROPOUT = 3, 2**40 + 7, 0.25
GAINS = np.random.default_rng(0).uniform(0.5, 1.5, (3, HEADS)).astype(np.float32)
DISTANCES = np.random.default_rng(1).standard_normal((HEADS, 11)).astype(np.float32)
DENSE, RAGGED, CACHED = [(70, 150)] * 2, [(70, 150), (1, 97), (9, 5)], [(3, 150), (3, 0), (3, 70)]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

WGMMA = {"family": "wgmma", "block_m": 64, "block_n": 32, "stages": 2, "lazy_rescale": True, "persistent": True}
ONE = WGMMA | {"late_wait": True, "cluster": 1, "polynomial_eighths": 0, "l2_hints": False}
TWO = ONE | {"block_m": 128, "ping_pong": True}
TCGEN05 = {"family": "tcgen05", "block_m": 128, "block_n": 32, "stages": 2, "cluster": 1}
TALL = TCGEN05 | {"block_m": 256}
MMA = {"family": "mma", "block_m": 32, "block_n": 32, "warps": 2, "stages": 3, "q_in_registers": False}
SIMT = {"family": "simt", "block_m": 16, "block_n": 32, "warps": 4}
PACKED, SPLIT, FP8 = {"pack_gqa": True}, {"splits": 3}, {"lazy_rescale": False}


def score_mod(score, b, h, q_idx, kv_idx):
    """Each index changes the result, and so does the order in which it meets the built-in modifiers."""
    return score * GAINS[b, h] + DISTANCES[h, (2 * q_idx - kv_idx) % 11]


def mask_mod(b, h, q_idx, kv_idx):
    """It leaves full, partial and empty blocks, rows without a key, and one head of one sequence with no block."""
    keys = (kv_idx < 32) | ((kv_idx >= 64) & ((kv_idx >= 128) | (kv_idx + h <= q_idx + 60)))
    return keys & (q_idx != 68) & (q_idx != 148) & ((b != 1) | (h != 2))


class FunctionScene(Scene):
    def __init__(self, problem, lengths, **options):
        super().__init__(problem, lengths, **options)
        self.options |= {name: globals()[name] for name in ("score_mod", "mask_mod") if getattr(problem, name)}
        self.options |= {"dropout": DROPOUT, "seed": SEED} if problem.dropout else {}

    def exact(self, b, values=lambda v: v):
        problem, options = self.problem, self.options
        q, k, v = (x[b].astype(np.float64).swapaxes(0, 1) for x in (self.q, self.k, self.v))
        for name, x in zip("qkv", (q, k, v), strict=True):
            x *= self.descales[f"{name}_descale"][b, 0] if f"{name}_descale" in self.descales else 1
        (rows, keys), scores = self.lengths[b], q @ k.swapaxes(1, 2) * problem.head_dim**-0.5
        h, token, key = np.ogrid[:HEADS, :rows, :keys]
        q_idx, ahead = token + (keys - rows) * problem.spec.ragged, key - token - (keys - rows)
        ahead += (keys - rows) * (problem.causal == "top_left")

        if problem.softcap:
            scores = problem.softcap * np.tanh(scores / problem.softcap)
        if problem.alibi:
            scores -= options["alibi_slopes"][b][h] * abs(ahead)
        if problem.score_mod:
            scores = score_mod(scores, b, h, q_idx, key)
        if problem.mask:
            mask = options["mask"][b % len(options["mask"])]
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        left, right = problem.window or (np.inf, np.inf)
        visible = (ahead >= -left) & (ahead <= (0 if problem.causal else right))
        weights = np.exp(scores) * (visible & (mask_mod(b, h, q_idx, key) if problem.mask_mod else True))
        total = weights.sum(axis=2) + (np.exp(options["sinks"].astype(np.float64))[:, None] if problem.sinks else 0)
        if problem.dropout:
            weights *= keep_mask(SEED, DROPOUT, b, h, token, key) / (1 - DROPOUT)
        with np.errstate(divide="ignore"):
            return (weights @ values(v) / np.where(total, total, 1)[..., None]).swapaxes(0, 1), np.log(total)


SCORE, MASK, DROP = {"score_mod": score_mod}, {"mask_mod": mask_mod}, {"dropout": DROPOUT}
BOTH, ALL = SCORE | MASK, SCORE | MASK | DROP
BUILT_IN = {"softcap": 3.0, "alibi": True, "sinks": True}
BIAS = {"mask": "bias", "dense_mask": True}
LATENT = {"head_dim": 320, "value_dim": 320}
CASES = {
    "blackwell": ("b200", TCGEN05, ALL),
    "hopper": ("h100", ONE, ALL),
    "mma, packed and split": ("a100", MMA | SPLIT, ALL | {"varlen": True, "alibi": True}),
}
SLOW_CASES = {
    "simt": ("t4", SIMT | SPLIT, ALL | BUILT_IN | {"varlen": True, "causal": "top_left"}),
    "blackwell, built-in options": ("b300", TCGEN05 | PACKED | SPLIT, ALL | BUILT_IN | {"window": (90, 20)}),
    "blackwell, bias": ("b200", TCGEN05 | SPLIT, ALL | BIAS | {"causal": True}),
    "blackwell, padding": ("b300", TCGEN05 | SPLIT, MASK | DROP | {"mask": "bool"}),
    "blackwell, pair": ("b200", TCGEN05 | {"cluster": 2}, SCORE | DROP | BIAS),
    "blackwell, ragged": ("b200", TCGEN05 | PACKED | {"block_n": 64}, ALL | {"varlen": True, "causal": True}),
    "blackwell, ragged and split": ("b200", TALL | SPLIT, ALL | {"varlen": True}),
    "blackwell, boxes": ("b200", TCGEN05 | SPLIT | {"paged_tma": True}, BOTH | {"kvcache": True, "page_size": 16}),
    "blackwell, pages": ("b200", TCGEN05 | PACKED, BOTH | {"varlen": True, "page_size": 5, "window": (90, 20)}),
    "blackwell, fp8": ("b200", TCGEN05 | {"block_n": 64}, ALL | {"dtype": "fp8", "varlen": True}),
    "blackwell, fp8 cache": ("b200", TALL | PACKED, BOTH | {"kv_dtype": "fp8", "kvcache": True}),
    "hopper, built-in options": ("h100", TWO | PACKED | SPLIT, ALL | BUILT_IN | {"window": (90, 20)}),
    "hopper, bias": ("h100", ONE | SPLIT, ALL | BIAS | {"causal": True}),
    "hopper, padding": ("h100", ONE | SPLIT, MASK | DROP | {"mask": "bool"}),
    "hopper, cluster": ("h100", ONE | {"cluster": 2}, SCORE | DROP | BIAS),
    "hopper, ragged": ("h100", TWO | PACKED, ALL | {"varlen": True, "causal": True}),
    "hopper, ragged and split": ("h100", TWO | SPLIT, ALL | {"varlen": True}),
    "hopper, boxes": ("h100", ONE | SPLIT | {"paged_tma": True}, BOTH | {"kvcache": True, "page_size": 16}),
    "hopper, pages": ("h100", ONE | PACKED, BOTH | {"varlen": True, "page_size": 5, "window": (90, 20)}),
    "hopper, fp8": ("h100", ONE | FP8, ALL | {"dtype": "fp8", "varlen": True}),
    "hopper, fp8 cache": ("h100", ONE | PACKED, BOTH | {"kv_dtype": "fp8", "kvcache": True}),
    "latent": ("h100", WGMMA | SPLIT, ALL | BIAS | LATENT),
    "latent, cache": ("h100", WGMMA, BOTH | LATENT | {"kvcache": True, "shared_kv": True, "page_size": 16}),
    "mma, built-in options": ("a100", MMA | {"block_m": 64, "stages": 1}, ALL | BUILT_IN | {"window": (90, 20)}),
    "mma, bias": ("a100", MMA | PACKED | {"block_m": 16, "stages": 2}, ALL | BIAS),
    "mma, padding": ("a100", MMA, BOTH | {"mask": "bias"}),
    "mma, pages": ("a100", MMA | SPLIT, BOTH | {"kvcache": True, "page_size": 5}),
    "mma, window of a cache": ("t4", MMA | {"stages": 1}, BOTH | {"kvcache": True, "window": (100, 0)}),
    "mma, latent": ("a100", MMA | {"block_m": 16, "stages": 1}, MASK | BIAS | LATENT | {"shared_kv": True}),
    "mma, fp8": ("rtx4090", MMA | FP8, ALL | {"dtype": "fp8"}),
    "simt, bias": ("a100", SIMT | PACKED, ALL | BIAS | {"dtype": "fp32"}),
    "simt, pages": ("a100", SIMT, BOTH | {"kvcache": True, "page_size": 5}),
}


@pytest.mark.parametrize(
    ("gpu", "pins", "fields"),
    [pytest.param(*case, id=name) for name, case in CASES.items()]
    + [slow(*case, id=name) for name, case in SLOW_CASES.items()],
)
def test_a_forward_kernel_matches_float64(gpu, pins, fields):
    lengths = RAGGED if fields.get("varlen") else CACHED if fields.get("kvcache") else DENSE
    sizes = {"batch": len(lengths), "heads": HEADS, "kv_heads": 1, "seqlen_q": lengths[0][0], "seqlen_k": 150}
    problem = Problem(**sizes | {"head_dim": 32, "dtype": "fp16"} | fields)
    if (pins["family"] in ("tcgen05", "wgmma") and problem.value_dim <= 256) or not problem.spec.ragged:
        pins = {"pack_gqa": False} | pins
    kernel = flashgen.load(problem, device=f"emu:{gpu}", config={"splits": 1} | pins)
    assert max(map(len, kernel.source.splitlines())) <= 120
    FunctionScene(problem, lengths, mask_axes="bhqk" if problem.dense_mask else "bk").check(kernel)
