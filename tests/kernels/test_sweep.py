"""A spread of configs through the full check, with every feasible value of every knob on each GPU."""

import itertools
import random

import pytest

from flashgen.checking.cases import cases
from flashgen.checking.correctness import case_error, check_cases
from flashgen.gpus import GPUS
from flashgen.kernels import FAMILIES, variants
from flashgen.kernels.planning import splits_used
from flashgen.kernels.variant import KV_SPLITS
from tests.kernels.features import FEATURES, QUICK_TARGETS, problem_with, serves, small_variant
from tests.kernels.targets import BLACKWELL, TARGETS, Target, build, large

HEAD_DIMS = (64, 128, 20, 256, 80, 3, 32, 184)
MORE_HEAD_DIMS = {"wgmma": (16, 72, 96, 160)}  # with each swizzle in one panel and in several
_PAIRS = (Target(gpu, family) for gpu in ("t4", "a100", "rtx4090", "rtx5090") for family in FAMILIES)
SWEPT = [target for target in dict.fromkeys((*_PAIRS, *TARGETS)) if target.dtypes]


def spread(target, backward=False):
    """Variants that each add the most knob values not yet seen, as the classes take turns; and all feasible values."""
    chance = random.Random(str(target))
    masks = itertools.cycle((False, True, True, False, True))
    served = [dtype for dtype in target.dtypes if not backward or dtype != "tf32"]
    dtypes = itertools.cycle(chance.sample(served, len(served)))
    pins = {"family": target.family}
    head_dims = *HEAD_DIMS, *MORE_HEAD_DIMS.get(target.family, ())
    problems = (large(next(dtypes), dim, next(masks), backward=backward) for dim in head_dims)
    pools = [variants(problem, GPUS[target.gpu], pins) for problem in problems]
    feasible = {setting for pool in pools for variant in pool for setting in variant.config.items()}
    chosen, unseen = [], set(feasible)
    for pool in itertools.cycle(pools):
        if not unseen and len(chosen) >= len(pools):
            return chosen, feasible
        chosen.append(max(chance.sample(pool, len(pool)), key=lambda variant: len(unseen & variant.config.items())))
        unseen -= chosen[-1].config.items()


@pytest.mark.slow
@pytest.mark.parametrize("target", SWEPT, ids=str)
def test_every_knob_value_passes_the_full_check(target):
    chosen, feasible = spread(target)
    assert {setting for variant in chosen for setting in variant.config.items()} == feasible
    assert {variant.spec.dtype for variant in chosen} == set(target.dtypes)
    assert {variant.spec.causal for variant in chosen} == {False, True}
    for variant in chosen:
        assert check_cases(target.device(), variant, build(variant), "full") <= 1, f"{variant.spec} {variant}"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_sweep_leaves_out_no_knob_value(family):
    swept = [variant for target in SWEPT if target.family == family for variant in spread(target)[0]]
    for knob, values in FAMILIES[family].space.items():
        assert {variant.config[knob] for variant in swept} == set(values), knob


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "feature"),
    [
        (target, feature)
        for target in (*QUICK_TARGETS, BLACKWELL)
        for feature in FEATURES
        if serves(target, problem_with(feature))
    ],
    ids=str,
)
def test_every_feature_passes_the_full_check(target, feature):
    variant = small_variant(target, problem_with(feature))
    assert check_cases(target.device(), variant, build(variant), "full") <= 1


@pytest.mark.slow
@pytest.mark.parametrize("splits", KV_SPLITS)
def test_every_number_of_splits_passes_the_gates_longest_split(splits):
    """They share a binary, which the test above takes through the full check."""
    target = Target("rtx4090", "mma")
    variant = small_variant(target, problem_with("paged_kvcache"), splits=splits)
    case = max(cases(variant, "full"), key=lambda case: splits_used(variant, case.problem))
    assert splits_used(variant, case.problem) == splits
    assert case_error(target.device(), variant, build(variant), case).ratio <= 1
