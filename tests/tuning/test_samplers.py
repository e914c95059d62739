import itertools
import math
import random
import statistics

import optuna
import pytest
from optuna import samplers

from flashgen.cache import Trial
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.tuning.samplers import SURROGATE_UNTIL, TPE_FROM
from flashgen.tuning.search import feasible_variants
from flashgen.tuning.space import SearchSpace
from flashgen.tuning.study import Study
from tests.cache.records import GPU

PROBLEM = Problem(heads=8, seqlen_q=2048, head_dim=64)
RANKED = variants(PROBLEM, GPU, {"family": "mma"})
HOPPER = feasible_variants(PROBLEM, GPUS["h100"])


def study_of(*families, sampler="guided", seed=0, publish=None):
    return Study(SearchSpace(families or [RANKED]), PROBLEM, sampler, seed, publish)


def tell(study, variant, time_ms):
    study.tell(variant, Trial(variant.config, "key", "ok" if time_ms < math.inf else "flawed", time_ms))


def bowl(target):
    """A smooth cost, whose best is 1, and of which the estimator knows nothing."""

    def cost(variant):
        gaps = [
            (values.index(getattr(variant, knob)) - values.index(getattr(target, knob))) / len(values)
            for knob, values in variant.knobs.items()
        ]
        return 1 + sum(gap**2 for gap in gaps)

    return cost


def test_offers_each_variant_once_even_if_most_fail_or_are_still_pending():
    few = RANKED[:: len(RANKED) // (SURROGATE_UNTIL + 5)][: SURROGATE_UNTIL + 5]
    study, offered = study_of(few), []
    for variant in iter(study.ask, None):
        offered.append(variant)
        if len(offered) > 3:
            tell(study, offered[-4], 1.0 if len(offered) % 5 == 0 else math.inf)
    assert len(offered) == len(few) > SURROGATE_UNTIL and set(offered) == set(few)


def drive(study, cost, trials):
    offered = []
    for variant in itertools.islice(iter(study.ask, None), trials):
        offered.append(variant)
        tell(study, variant, cost(variant))
    return offered


def estimate(variant):
    return variant.estimate(PROBLEM).ms


def test_starts_from_the_estimators_best_unless_that_has_a_result():
    fresh, resumed = study_of(), study_of()
    tell(fresh, RANKED[1], 1.0)
    tell(resumed, RANKED[0], math.inf)
    assert fresh.ask() == RANKED[0] != resumed.ask()


def test_a_lone_candidate_is_offered_once():
    assert drive(study_of(RANKED[:1]), estimate, 3) == RANKED[:1]


def test_learns_a_knob_that_the_estimator_has_the_wrong_way_round():
    def cost(variant):
        return estimate(variant) * (1.2 if variant.lazy_rescale else 1)

    assert min(RANKED, key=cost) in drive(study_of(), cost, 15)


def test_leaves_a_value_that_always_fails():
    def cost(variant):
        return math.inf if variant.q_in_registers == RANKED[0].q_in_registers else estimate(variant)

    offered = drive(study_of(), cost, 30)
    assert min(RANKED, key=cost) in offered
    assert sum(cost(variant) == math.inf for variant in offered) < 15  # fewer than chance would meet


def test_the_unit_of_time_changes_nothing():
    slow, fast = (drive(study_of(), lambda v, k=k: k * bowl(RANKED[99])(v), 12) for k in (1024, 2**-20))
    assert slow == fast


def test_tpe_takes_every_other_turn_once_it_has_joined():
    first, second = (drive(study_of(seed=seed), estimate, TPE_FROM + 8) for seed in (0, 1))
    assert first[:TPE_FROM] == second[:TPE_FROM] and first != second


def test_beats_random_search_where_the_estimator_knows_nothing():
    guided, blind = [], []
    for seed in range(5):
        chance = random.Random(seed)
        cost, study, times = bowl(chance.choice(RANKED)), study_of(seed=seed), []
        for _ in range(40):
            variant = study.ask()
            times.append(cost(variant))
            tell(study, variant, times[-1] * chance.gauss(1, 0.01))
        guided.append(min(times))
        blind += [min(map(cost, chance.sample(RANKED, 40))) for _ in range(20)]
    assert statistics.mean(guided) - 1 < (statistics.mean(blind) - 1) / 2


def test_leaves_optunas_logging_as_it_was(capfd):
    level = optuna.logging.get_verbosity()
    study = study_of(RANKED[:40])
    for variant in iter(study.ask, None):
        tell(study, variant, 1.0)
    assert (optuna.logging.get_verbosity(), capfd.readouterr().err) == (level, "")


@pytest.mark.parametrize(("mma_factor", "winner"), [(1, "wgmma"), (0.25, "mma")])
def test_the_trials_go_to_the_family_that_proves_faster(mma_factor, winner):
    def cost(variant):
        return 1000 * estimate(variant) * (mma_factor if variant.family == "mma" else 1)

    first, second, *later = (variant.family for variant in drive(study_of(*HOPPER), cost, 20))
    assert (first, second) == ("wgmma", "mma") and later.count(winner) >= 15


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: "tpe",
        lambda: "random",
        lambda: samplers.TPESampler(seed=0, n_startup_trials=2, multivariate=True, group=True),
        lambda: samplers.NSGAIISampler(population_size=4, seed=0),
        lambda: samplers.BruteForceSampler(seed=0),
    ],
)
def test_any_sampler_gets_distinct_feasible_trials_whose_params_are_their_configs(make):
    told, few = [], [ranked[::97] for ranked in HOPPER]
    study = study_of(*few, sampler=make(), publish=told.append)
    tell(study, study.ask(few[0][0]), 1.0)
    offered = [few[0][0], *drive(study, estimate, 24)]
    assert len(set(offered)) == 25 and {variant.family for variant in offered} == {"wgmma", "mma"}
    assert [(trial.number, trial.params) for trial in told] == list(enumerate(v.config for v in offered))


def test_a_feasible_choice_of_the_sampler_is_kept_and_a_finished_grid_ends_the_search():
    pins = {knob: value for knob, value in RANKED[0].config.items() if knob != "stages"}
    wanted = variants(PROBLEM, GPU, pins)
    grid = {knob: [value] for knob, value in pins.items()} | {"stages": [variant.stages for variant in wanted]}
    assert len(wanted) > 1 and set(drive(study_of(sampler=samplers.GridSampler(grid)), estimate, 20)) == set(wanted)


def test_a_sampler_that_cannot_serve_the_space_is_told_its_params():
    with pytest.raises(ArgumentError, match=r"GridSampler cannot sample.*its params are family, block_m"):
        study_of(sampler=samplers.GridSampler({"x": [1]})).ask()
