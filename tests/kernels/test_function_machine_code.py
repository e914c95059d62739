"""What functions, a dense bias and dropout cost the default forward kernel, in instructions and in registers."""

import functools

import numpy as np
import pytest

from flashgen.compiler import compile_source, sass
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, variants
from flashgen.kernels.space import family_table
from tests.kernels.targets import build, large

SLOPES, DOCUMENTS, DISTANCES = np.ones(32, np.float32), np.zeros(4096, np.int32), np.ones((32, 8191), np.float32)
BIAS = {"mask": "bias", "dense_mask": True}
TILE = 128, 128
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def same_document(b, h, q_idx, kv_idx):
    return DOCUMENTS[q_idx] == DOCUMENTS[kv_idx]


def alibi(score, b, h, q_idx, kv_idx):
    return score + SLOPES[h] * (kv_idx - q_idx)


def computed_alibi(score, b, h, q_idx, kv_idx):
    return score + (kv_idx - q_idx) * np.exp2(-(h + 1) * 8.0 / 32)


def relative_bias(score, b, h, q_idx, kv_idx):
    return score + DISTANCES[h, q_idx - kv_idx + 4095]


@functools.cache
def first_default(gpu="h100", head_dim=128, pins=(), **fields):
    """The default, which must be the first kernel that is compiled. At head dim 256 it may be the third."""
    built = []
    problem = large("bf16", head_dim, **fields)
    variant, binary = default_variant(problem, GPUS[gpu], lambda v: built.append(v) or build(v), dict(pins))
    assert binary.ptxas_warning is None and len(built) <= (3 if head_dim == 256 else 1)
    return variant, binary


def main_loop(binary):
    """The loop over full tiles, on the path that loads."""
    opcodes = sass.main_loop(sass.disassemble(binary.cubin))
    assert sass.multiply_adds(opcodes) == 64 * 2 * 128 and opcodes.count("MUFU.EX2") >= 64  # It is a whole step.
    return opcodes


@functools.cache
def per_score(**fields):
    variant, binary = first_default(**fields)
    assert (variant.family, variant.block_m, variant.block_n) == ("wgmma", *TILE)
    return len(main_loop(binary)) / variant.scores_per_thread


def without_features():
    return per_score(pins=(("block_m", TILE[0]), ("block_n", TILE[1]), ("cluster", 1)))


@pytest.mark.parametrize("varlen", [False, slow(True)])
def test_causal_as_a_function_costs_what_the_option_does(varlen):
    assert per_score(mask_mod=causal, varlen=varlen) <= 1.05 * per_score(causal=True, varlen=varlen)


@pytest.mark.parametrize("function", [alibi, slow(computed_alibi)])
def test_alibi_as_a_function(function):
    assert per_score(score_mod=function) <= 9.7


@pytest.mark.parametrize(
    "fields",
    [
        {"mask_mod": causal},
        slow({"mask_mod": same_document}),
        slow({"block_mask": True}),
        slow(BIAS | {"mask": "bool"}),
    ],
    ids=["causal", "documents", "lists", "dense"],
)
def test_a_full_tile_costs_what_no_mask_does(fields):
    assert per_score(**fields) <= 1.1 * without_features()


@pytest.mark.parametrize("itemsize", [2, 4])
def test_a_dense_bias_arrives_in_chunks_and_is_cheap(itemsize):
    """A call chooses the bias's type, and the busiest path is that of fp32. So the other is compiled in."""
    variant, binary = first_default(**BIAS)
    if itemsize == 2:
        binary = compile_source(variant.source.replace("p.bias_is_fp32", "false"), variant.target)
    loop = main_loop(binary)
    assert sass.copied_bytes(loop) == itemsize * variant.scores_per_thread
    assert not [opcode for opcode in loop if opcode.startswith("LDG.")]
    assert len(loop) <= 12 * variant.scores_per_thread


@pytest.mark.parametrize(("gpu", "family"), [("h100", "wgmma"), slow("a100", "mma")])
@pytest.mark.parametrize("head_dim", [64, slow(128), slow(256)])
def test_a_sparse_default_has_tiles_that_divide_the_usual_block(gpu, family, head_dim):
    problem = large("bf16", head_dim, block_mask=True)
    best = variants(problem, GPUS[gpu], {"family": family, **family_table(problem.spec)[family].default_knobs})[0]
    assert 128 % best.block_m == 128 % best.block_n == 0


def test_dropout():
    assert 2 < per_score(dropout=0.1) - without_features() <= 8


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "head_dim"), [("h100", 64), ("h100", 128), ("h100", 256), ("a100", 64), ("a100", 128)])
@pytest.mark.parametrize(
    "fields",
    [
        BIAS | {"causal": True, "dropout": 0.1},
        {"mask": "bool", "dropout": 0.1},
        {"varlen": True, "causal": True, "dropout": 0.1},
        {"score_mod": relative_bias},
        {"score_mod": alibi, "mask_mod": same_document},
    ],
    ids=["bias", "padding", "ragged", "gather", "functions"],
)
def test_a_common_class_soon_finds_a_default_that_does_not_spill(gpu, head_dim, fields):
    variant, binary = first_default(gpu, head_dim, **fields)
    assert (variant.family, binary.spill_bytes) == ({"h100": "wgmma", "a100": "mma"}[gpu], 0)
