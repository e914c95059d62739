"""Features, sizes and configs drawn together."""

import random

import numpy as np
import pytest

from flashgen.gpus import GPUS
from flashgen.kernels import FAMILIES
from flashgen.problem import Problem
from tests.kernels.features import EVERY_TARGET, FEATURES, load, serves
from tests.kernels.plain import TYPES
from tests.kernels.scenes import Scene
from tests.kernels.targets import BLACKWELL, HOPPER, Target

QUICK = [(HOPPER, 0), (Target("h100", "mma"), 0), (Target("a100", "mma"), 0), (Target("t4", "mma"), 0)]
QUICK += [(Target("rtx4090", "simt"), 0), (BLACKWELL, 0)]
SEEDS = {"tcgen05": 7, "wgmma": 13, "mma": 5, "simt": 2}
DRAWS = [(target, seed) for target in EVERY_TARGET for seed in range(SEEDS[target.family])]
LAYOUTS = [{}, *(FEATURES[name] for name in ("bool", "bias", "varlen", "kvcache"))]
MAX_BLOCK_N = 96  # larger tiles take long to compile, and the sweep has them


def draw_class(chance, target):
    """The fields of a problem but for its batch and its lengths."""
    while True:
        layout, kv_heads = chance.choice(LAYOUTS), chance.choice([1, 2])
        head_dim = chance.choice([8, 20, 32, 64])
        fields = {
            "heads": kv_heads * chance.choice([1, 2, 3]),
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "value_dim": chance.choice([head_dim, head_dim, 5, 40, 72]),
            "dtype": chance.choice([*TYPES, "fp8"]),
            "causal": chance.choice([False, True, "top_left"]),
            "window": chance.choice([None, None, (chance.randrange(70), -1), (-1, 11), (chance.randrange(70), 33)]),
            "softcap": chance.choice([0, 0, 2.0]),
            "alibi": chance.random() < 0.4,
            "sinks": chance.random() < 0.4,
            "page_size": chance.choice([None, None, 1, 7, 48]) if layout.keys() - {"mask"} else None,
            **layout,
        }
        if serves(target, Problem(**fields, seqlen_q=1)):
            return fields


def draw_variant(chance, target, spec):
    family = FAMILIES[target.family]
    while True:
        knobs = {knob: chance.choice(values) for knob, values in family.space_for(spec).items()}
        variant = family(gpu=GPUS[target.gpu], spec=spec, **knobs)
        is_small = variant.block_n <= MAX_BLOCK_N and (variant.owns_rows or variant.scores_per_thread <= 48)
        if is_small and variant.infeasible_reason() is None:
            return variant


def draw_scene(chance, variant, fields):
    def length(tile, most):
        return chance.choice([chance.randint(1, most) * tile + chance.randint(-1, 1), chance.randint(1, most * tile)])

    batch, spec = chance.randint(1, 3 if variant.spec.ragged else 2), variant.spec
    rows = (
        chance.randint(1, 12)
        if spec.kvcache
        else length(variant.block_m // variant.packed_heads, 1 + (variant.kv_loader == "pointers"))
    )
    keys = length(variant.block_n, 4)
    lengths = [(rows, keys)] * batch
    if spec.ragged:
        lengths[1:] = [
            (rows if spec.kvcache else chance.randint(0, rows), chance.randint(0, keys)) for _ in lengths[1:]
        ]
        chance.shuffle(lengths)
    return Scene(
        Problem(**fields, batch=batch, seqlen_q=rows, seqlen_k=keys),
        lengths,
        mask_axes=chance.choice(["bk", "bk", "k", "hk", "qk", "bq", "bqk", "bhqk"]),
        bias_type=chance.choice([np.float32, TYPES[spec.dtype]]) if variant.itemsize == 2 else np.float32,
        scale=chance.choice([1, 1, -1, 0.3]) * spec.head_dim**-0.5,
        seed=chance.randrange(2**32),
    )


def draw(target, seed):
    chance = random.Random(f"{target} {seed}")
    fields = draw_class(chance, target)
    variant = draw_variant(chance, target, Problem(**fields, seqlen_q=1).spec)
    return variant, [draw_scene(chance, variant, fields) for _ in range(2)]


@pytest.mark.parametrize(
    ("target", "seed"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in DRAWS],
    ids=str,
)
def test_any_config_serves_any_combination_of_features(target, seed):
    variant, scenes = draw(target, seed)
    for scene, sm_margin in zip(scenes, (0, variant.gpu.sms - 2), strict=True):
        print(f"{scene.problem}; {scene.lengths}; {variant}")
        scene.check(load(variant, scene.problem), sm_margin=sm_margin)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_draws_leave_out_no_feature(family):
    specs = [draw(target, seed)[0].spec for target, seed in DRAWS if target.family == family]
    switches = ["causal", "window", "softcap", "alibi", "sinks", "varlen"]
    for switch in switches + ["kvcache", "page_size"] * FAMILIES[family].split_kv:
        assert {bool(getattr(spec, switch)) for spec in specs} == {False, True}, switch
    assert {spec.mask for spec in specs} == {None, "bool", "bias"}
    assert any(spec.dtype == "fp8" for spec in specs)
    assert any(spec.value_dim != spec.head_dim for spec in specs)
