"""The backward kernels as source and as machine code."""

import itertools
import re

import pytest

from flashgen.checking.correctness import check_cases
from flashgen.compiler import sass
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, variants
from tests.checking.backward_kernels import GPU_OF, PINS
from tests.kernels.targets import HOPPER, Target, build, large
from tests.kernels.test_source import TRACES
from tests.kernels.test_sweep import spread

FEATURES = {
    "window": {"causal": True, "window": (1023, 0)},
    "softcap": {"causal": True, "softcap": 30},
    "alibi": {"causal": True, "alibi": True},
    "sinks": {"causal": True, "sinks": True},
    "bool": {"mask": "bool"},
    "bias": {"mask": "bias"},
    "varlen": {"causal": True, "varlen": True},
}
MODELS = "h100", "a100", "rtx4090", "t4"
DIMS = (64, 64), (128, 128), (256, 256), (72, 72), (192, 128), (96, 96), (32, 32), (160, 160)


def defaults():
    """Each pair of dims on each GPU; and each feature there, with the dims that leave it the fewest registers."""
    for gpu, (turn, dims) in itertools.product(MODELS, enumerate(DIMS)):
        yield gpu, "fp16" if gpu == "t4" else "bf16", dims, {"causal": turn % 2 == 0}
    for gpu, (turn, features) in itertools.product(MODELS, enumerate(FEATURES.values())):
        yield gpu, "fp16", DIMS[(turn + MODELS.index(gpu)) % 3], features
    for gpu, dims in itertools.product(("rtx5090", "b200"), DIMS[:3]):
        yield gpu, "bf16", dims, {"causal": True}
    for turn, features in enumerate(FEATURES.values()):
        yield ("b200", "b300")[turn % 2], "fp16", (128, 128), features
    for gpu, dims in zip(MODELS, DIMS, strict=False):
        yield gpu, "fp32", dims, {"causal": True}


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "dtype", "dims", "features"), list(defaults()), ids=lambda x: str(x).replace(" ", ""))
def test_no_default_spills_or_draws_a_message(gpu, dtype, dims, features):
    problem = large(dtype, dims[0], value_dim=dims[1], backward=True, **features)
    _, binary = default_variant(problem, GPUS[gpu], build)
    assert binary.ptxas_warning is None
    assert "warning" not in binary.log


@pytest.mark.parametrize("head_dim", [64, 128])
def test_hoppers_exponentials_run_under_the_product_for_dp(head_dim):
    variant, binary = default_variant(large("bf16", head_dim, True, backward=True), GPUS[HOPPER.gpu], build)
    assert (variant.overlap, variant.block_n, binary.ptxas_warning) == (True, 128, None)
    listing = re.sub(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", r"WAIT.\1", sass.disassemble(binary.cubin))
    running, overlapped = False, 0
    for opcode in sass.main_loop(listing):
        running = opcode != "WAIT.0" if opcode.startswith("WAIT.") else running
        overlapped += running and opcode == "MUFU.EX2"
    assert overlapped == variant.scores_per_thread


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [HOPPER, Target("a100", "mma"), Target("t4", "mma"), Target("rtx5090", "mma"), Target("t4", "simt")],
    ids=str,
)
def test_every_knob_value_passes_the_gate(target):
    chosen, feasible = spread(target, backward=True)
    assert {setting for variant in chosen for setting in variant.config.items()} == feasible
    for variant in chosen:
        assert check_cases(target.device(), variant, build(variant), "short") <= 1, f"{variant.spec} {variant}"


def test_every_tile_on_hopper_starts_where_its_swizzle_does():
    """TMA and wgmma swizzle by address, and hardware need not report a tile that starts elsewhere."""
    for head_dim, value_dim in itertools.product(range(16, 257, 16), repeat=2):
        problem = large("bf16", head_dim, value_dim=value_dim, backward=True)
        for variant in variants(problem, GPUS["h100"], {"splits": 1, "l2_hints": False}):
            tiles = "KV" + "QO" * variant.stages + "SS" * variant.slice_count
            if not variant.transposes_scores:
                tiles = "KV" + "Q" * variant.stages + "O" * variant.dout_stages + "SS"
            start = 0
            for tile in map(variant.layouts.get, tiles):
                assert start % (8 * tile.panel) == 0, (head_dim, value_dim, str(variant))
                start += tile.nbytes
            assert start == variant.offsets["dq"]


def source(family, **features):
    problem = large("bf16", 64, backward=True, **features)
    gpu = GPU_OF[family] if family == "tcgen05" else "h100"
    return variants(problem, GPUS[gpu], {"family": family, **PINS[family]})[0].source


@pytest.mark.parametrize("family", PINS)
def test_every_barrier_says_why_it_is_there(family):
    sources = "".join(source(family, **features) for features in FEATURES.values())
    barriers = re.findall(r".*(?:__syncthreads|__syncwarp|  consumers_sync)\(.*", sources)
    assert barriers
    assert [line for line in barriers if not re.search(r"// \w+ \w+", line)] == []


@pytest.mark.parametrize("family", PINS)
def test_a_feature_that_is_off_leaves_no_trace(family):
    traces = {**TRACES, "window": r"window|key_begin|unmasked_end", "kvcache": r"partial_|appended"}
    for feature, features in FEATURES.items():
        found = {name for name, trace in traces.items() if re.search(trace, source(family, **features))}
        assert found == {name for name in traces if re.search(name, feature)}, feature
