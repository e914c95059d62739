"""The backward kernels' main loops beside Triton's, in instructions per score. A count is no speed."""

import collections
import re

import numpy as np
import pytest
import triton

from benchmarks.triton_backward import GRID, KEYS, QUERIES, WHOLE, Config, best_forms, compiled, count
from flashgen.bench.machine_code import BACKWARD_FIGURES, backward_counts
from flashgen.cache import Cache
from flashgen.compiler import sass
from flashgen.gpus import GPUS
from flashgen.kernels import stored_variant
from tests.bench.exact import exact_attention, exact_gradients
from tests.emulator.conftest import private_triton_cache  # noqa: F401
from tests.emulator.foreign import described, run
from tests.kernels.targets import large

pytestmark = pytest.mark.usefixtures("private_triton_cache")

BEST = {
    ("h100", 64): Config(WHOLE, 128, 64, warps=4, stages=1, described=True, indexed=True),
    ("h100", 128): Config(WHOLE, 64, 64, warps=4, stages=1, described=True),
    ("a100", 64): Config(WHOLE, 32, 128, warps=4, stages=1),
    ("a100", 128): Config(WHOLE, 64, 128, warps=8, stages=1, indexed=True),
}
IS_QUOTED_VERSION = triton.__version__ == "3.9.0"
every_shape = pytest.mark.parametrize(("gpu", "head_dim"), BEST)


@pytest.fixture(scope="module")
def ours():
    return dict(zip(BACKWARD_FIGURES, backward_counts(Cache()), strict=True))


def in_all(counted):
    return counted.per_score + (counted.producers_per_score or 0)


@every_shape
def test_the_default_is_no_longer_than_tritons_best(ours, gpu, head_dim):
    theirs, quoted = count(gpu, head_dim, BEST[gpu, head_dim]), min(BACKWARD_FIGURES[gpu, head_dim])
    assert theirs.products == 5
    assert (theirs.per_score, theirs.fits) == (quoted, True) or not IS_QUOTED_VERSION
    assert in_all(ours[gpu, head_dim]) <= min(theirs.per_score, quoted)
    assert not ours[gpu, head_dim].spill_bytes


@every_shape
def test_the_counted_path_has_five_products_and_all_of_a_steps_work(ours, gpu, head_dim):
    variant = stored_variant(large("bf16", head_dim, backward=True), GPUS[gpu], ours[gpu, head_dim].config)
    listing, scores = sass.disassemble(Cache().build_kernel(variant).cubin), variant.scores_per_thread
    loop = sass.main_loop(listing)
    mix = collections.Counter(opcode.partition(".")[0] for opcode in loop)
    assert sass.multiply_adds(loop) == 5 * scores * head_dim
    assert loop.count("MUFU.EX2") == mix["F2FP"] == scores  # each F2FP rounds two of P or of dS
    dq_floats = variant.block_m * head_dim * scores // (variant.block_m * variant.block_n)  # a thread's
    if gpu == "a100":
        assert mix["LDGSTS"] >= 2 * dq_floats * 2 // 16 and mix["RED"] == dq_floats
    else:
        loading = " ".join(sass.loop_through(listing, "UTMALDG"))
        assert loading.count("UTMALDG") == 2 * head_dim // 64 and ours[gpu, head_dim].producers_per_score > 0
        assert mix["RED"] or (4 * mix["STS"] == dq_floats and sass.loop_through(listing, "UBLKRED"))


@pytest.mark.slow
@every_shape
def test_no_config_of_the_grid_is_shorter(ours, gpu, head_dim):
    counts = [count(gpu, head_dim, config) for config in GRID[gpu, head_dim]]
    assert all(one.products >= {WHOLE: 5, KEYS: 4, QUERIES: 3}[one.config.loop] for one in counts)
    assert best_forms(counts) == BACKWARD_FIGURES[gpu, head_dim] or not IS_QUOTED_VERSION
    assert in_all(ours[gpu, head_dim]) <= min(best_forms(counts))


def launch(kernel, matrices, vectors, tiles, edit=str):
    heads, length, _, head_dim = matrices[0].shape
    rows, maps = [x.reshape(-1, head_dim) for x in matrices], len(kernel.metadata.tensordesc_meta or ())
    values = *(described(kernel, *rows[:maps]) if maps else ()), *rows[maps:], *vectors
    run(kernel, *values, length, np.float32(head_dim**-0.5).tobytes(), uses=[], blocks=(tiles, heads, 1), edit=edit)


def stored_and_not_added(ptx):
    return re.sub(r"cp\.reduce(\S+)\.add", r"cp\1", ptx)


TWO_LOOPS = [
    ("h100", 64, [Config(KEYS, 128, 128, 8, 1), Config(QUERIES, 64, 128, 4, 2, described=True)]),
    ("a100", 128, [Config(KEYS, 32, 64, 4, 2), Config(QUERIES, 256, 32, 8, 2)]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "head_dim", "configs"), [*((*key, [BEST[key]]) for key in BEST), *TWO_LOOPS])
def test_tritons_kernels_give_the_gradients(gpu, head_dim, configs):
    heads, length, scale = 2, 256, head_dim**-0.5
    q, k, v, dout = np.random.default_rng(0).standard_normal((4, heads, length, 1, head_dim)).astype(np.float16)
    scores = scale * q[:, :, 0].astype(float) @ k[:, :, 0].astype(float).swapaxes(1, 2)
    lse = np.log2(np.exp(scores).sum(axis=-1)).astype(np.float32)
    delta = (dout * exact_attention(q, k, v, None)).sum(axis=-1).astype(np.float32)
    whole = configs[0].loop == WHOLE
    dq, dk, dv = np.zeros(q.shape, np.float32 if whole else np.float16), np.zeros_like(k), np.zeros_like(v)

    for config in configs:
        kernel = compiled(gpu, head_dim, config, "fp16")
        if config.loop == QUERIES:
            launch(kernel, [q, k, v, dout, dq], [lse, delta], length // config.queries)
        elif not config.described:
            launch(kernel, [q, k, v, dout, dq], [lse, delta, dk, dv], length // config.keys)
        else:  # the emulator has no sum through a tensor map, so each tile of keys stores its share, to be added here
            for _ in range(length // config.keys):
                share = np.zeros_like(dq)
                launch(kernel, [q, k, v, dout, share], [lse, delta, dk, dv], 1, edit=stored_and_not_added)
                k, v, dk, dv = (np.roll(x, config.keys, axis=1) for x in (k, v, dk, dv))
                dq += share

    # A weight and the result are each rounded to 11 bits. Over many terms of either sign, that is a share of the norm.
    for found, exact in zip((dq * (scale if whole else 1), dk, dv), exact_gradients(q, k, v, None, dout), strict=True):
        assert (np.linalg.norm(found - exact, axis=-1) <= 2 * 2.0**-11 * np.linalg.norm(exact, axis=-1)).all()
