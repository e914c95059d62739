import itertools
import math
import random
import statistics

import optuna

from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.tuning.proposer import SURROGATE_LEAVES, TPE_JOINS, Proposer
from tests.cache.records import GPU

PROBLEM = Problem(heads=8, seqlen_q=2048, head_dim=64)
RANKED = variants(PROBLEM, GPU, {"family": "mma"})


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
    few = RANKED[:: len(RANKED) // (SURROGATE_LEAVES + 5)][: SURROGATE_LEAVES + 5]
    proposer, offered = Proposer(few, PROBLEM), []
    for variant in iter(proposer.propose, None):
        offered.append(variant)
        if len(offered) > 3:
            proposer.tell(offered[-4], 1.0 if len(offered) % 5 == 0 else math.inf)
    assert len(offered) == len(few) > SURROGATE_LEAVES and set(offered) == set(few)


def drive(proposer, cost, trials):
    offered = []
    for variant in itertools.islice(iter(proposer.propose, None), trials):
        offered.append(variant)
        proposer.tell(variant, cost(variant))
    return offered


def estimate(variant):
    return variant.estimate(PROBLEM).ms


def test_starts_from_the_estimators_best_unless_that_has_a_result():
    fresh, resumed = Proposer(RANKED, PROBLEM), Proposer(RANKED, PROBLEM)
    fresh.tell(RANKED[1], 1.0)
    resumed.tell(RANKED[0], math.inf)
    assert fresh.propose() == RANKED[0] != resumed.propose()


def test_a_lone_candidate_is_offered_once():
    assert drive(Proposer(RANKED[:1], PROBLEM), estimate, 3) == RANKED[:1]


def test_learns_a_knob_that_the_estimator_has_the_wrong_way_round():
    def cost(variant):
        return estimate(variant) * (1.2 if variant.lazy_rescale else 1)

    assert min(RANKED, key=cost) in drive(Proposer(RANKED, PROBLEM), cost, 15)


def test_leaves_a_value_that_always_fails():
    def cost(variant):
        return math.inf if variant.q_in_registers == RANKED[0].q_in_registers else estimate(variant)

    offered = drive(Proposer(RANKED, PROBLEM), cost, 30)
    assert min(RANKED, key=cost) in offered
    assert sum(cost(variant) == math.inf for variant in offered) < 15  # fewer than chance would meet


def test_the_unit_of_time_changes_nothing():
    slow, fast = (drive(Proposer(RANKED, PROBLEM), lambda v, k=k: k * bowl(RANKED[99])(v), 12) for k in (1024, 2**-20))
    assert slow == fast


def test_tpe_takes_every_other_turn_once_it_has_joined():
    first, second = (drive(Proposer(RANKED, PROBLEM, seed), estimate, TPE_JOINS + 8) for seed in (0, 1))
    assert first[:TPE_JOINS] == second[:TPE_JOINS] and first != second


def test_beats_random_search_where_the_estimator_knows_nothing():
    guided, blind = [], []
    for seed in range(5):
        chance = random.Random(seed)
        cost, proposer, times = bowl(chance.choice(RANKED)), Proposer(RANKED, PROBLEM, seed), []
        for _ in range(40):
            variant = proposer.propose()
            times.append(cost(variant))
            proposer.tell(variant, times[-1] * chance.gauss(1, 0.01))
        guided.append(min(times))
        blind += [min(map(cost, chance.sample(RANKED, 40))) for _ in range(20)]
    assert statistics.mean(guided) - 1 < (statistics.mean(blind) - 1) / 2


def test_leaves_optunas_logging_as_it_was(capfd):
    level = optuna.logging.get_verbosity()
    proposer = Proposer(RANKED[:40], PROBLEM)
    for variant in iter(proposer.propose, None):
        proposer.tell(variant, 1.0)
    assert (optuna.logging.get_verbosity(), capfd.readouterr().err) == (level, "")
