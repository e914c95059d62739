"""How near the search comes to the best of a timing table: `python benchmarks/search_replay.py`. It needs no GPU.

It replays the tables in benchmarks/tables, or in the folders given, which `.ci/gpu` measured. With none, it makes
synthetic ones: a new table for each seed. README.md here has the method, and docs/search.md the figures.
"""

import argparse
import collections
import functools
import itertools
import math
import random
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

from timing_tables import read_table, synthetic_table

from flashgen.cache import Trial
from flashgen.cli.output import print_table
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant
from flashgen.problem import Problem
from flashgen.tuning.evaluators import TimingEvaluator
from flashgen.tuning.plan import SAMPLERS
from flashgen.tuning.search import feasible_variants
from flashgen.tuning.space import SearchSpace
from flashgen.tuning.study import Study
from flashgen.tuning.timer import COMPARISON_PRECISION

TABLES = Path(__file__).with_name("tables")
GOAL = 0.01
TRIAL_NOISE = 0.01
AHEAD = 8  # compiles under way, as on a machine with 8 cores or more: each is chosen before the others are timed

LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": "bf16", "causal": True}
SMALL_HEADS = {"batch": 16, "heads": 32, "seqlen_q": 1024, "head_dim": 64}
SHAPES = {
    "h100 causal d128": Problem(**LLAMA, seqlen_q=4096),
    "h100 d64": Problem(**SMALL_HEADS),
    "a100 causal d128": Problem(**LLAMA, seqlen_q=4096),
    "rtx4090 d64": Problem(**SMALL_HEADS),
    "h100 decoding": Problem(**LLAMA, batch=4, seqlen_q=1, seqlen_k=8192, kvcache=True),
    # The search was not worked on with these.
    "h100 causal d256": Problem(heads=16, kv_heads=8, seqlen_q=8192, head_dim=256, causal=True, softcap=50),
    "a100 paged decoding": Problem(**LLAMA, batch=32, seqlen_q=1, seqlen_k=2048, kvcache=True, page_size=16),
    "h100 backward": Problem(**LLAMA, seqlen_q=4096, backward=True),
    "a100 backward d64": Problem(**SMALL_HEADS, backward=True),
}


def searched(sampler, table, defaults, measure, trials, seed, ahead):
    """The tuner's study, asked and told in the order of Search. A config with no time counts as one that spills."""
    study = Study(SearchSpace(table.families.values()), table.problem, sampler, seed)

    def finish(variant):
        time_ms = measure(variant)
        study.tell(variant, Trial(variant.config, "", "ok" if time_ms < math.inf else "flawed", time_ms))

    for default in defaults[:trials]:
        finish(study.ask(default))
    asked, pending = itertools.islice(iter(study.ask, None), max(trials - len(defaults), 0)), collections.deque()
    pending.extend(itertools.islice(asked, ahead))
    while pending:
        finish(pending.popleft())
        pending.extend(itertools.islice(asked, 1))


def in_order(table, defaults, measure, trials, seed, ahead):
    leaders = [variant for ranked in table.families.values() for variant in ranked[:trials]]
    leaders.sort(key=lambda variant: variant.estimate(table.problem).ms)
    for variant in list(dict.fromkeys([*defaults, *leaders]))[:trials]:
        measure(variant)


def table_defaults(table):
    """Each family's default. A table that was cut short may lack it, and then its best estimate stands in."""

    def build(variant):
        return SimpleNamespace(
            ptxas_warning="spills" if table.times_ms.get(variant) == math.inf else None, spill_bytes=0
        )

    def default(family, ranked):
        usual = default_variant(table.problem, ranked[0].gpu, build, {"family": family})[0]
        return next((v for v in [usual, *ranked] if table.times_ms.get(v, math.inf) < math.inf), ranked[0])

    return [default(family, ranked) for family, ranked in table.families.items()]


def replay(table, trials, seed, ahead=AHEAD):
    """For each method, the share by which its winner's time lies above the table's best."""
    defaults, best_ms = table_defaults(table), min(table.times_ms.values())
    default = defaults[0]

    def regret(method):
        chance, timed = random.Random(seed), {}

        def measure(variant):
            timed[variant] = table.times_ms[variant] * math.exp(chance.gauss(0, TRIAL_NOISE))
            return timed[variant]

        method(table, defaults, measure, trials, seed, ahead)
        finalists = dict.fromkeys([default, *sorted(timed, key=timed.get)[: TimingEvaluator.finalists]])
        final = {v: table.times_ms[v] * math.exp(chance.gauss(0, COMPARISON_PRECISION / 2)) for v in finalists}
        final[default] /= 1 + COMPARISON_PRECISION  # it stays, unless it is beaten by more than the noise
        return table.times_ms[min(final, key=final.get)] / best_ms - 1

    return {
        **{sampler: regret(functools.partial(searched, sampler)) for sampler in SAMPLERS},
        "estimator's order": regret(in_order),
        "estimator alone": table.times_ms[default] / best_ms - 1,
    }


def tables(folders, seeds, roughness):
    """For each row of the result, a table for each seed."""
    paths = [path for folder in folders or [TABLES] for path in sorted(folder.rglob("table-*.csv"))]
    if folders and not paths:
        raise ArgumentError(f"there is no table-N.csv in {', '.join(map(str, folders))}: make one with .ci/gpu")
    for path in paths:
        yield [read_table(path)] * len(seeds)
    for name, problem in {} if paths else SHAPES.items():
        ranked = feasible_variants(problem, GPUS[name.split()[0]])
        yield [synthetic_table(name, problem, ranked, seed, roughness) for seed in seeds]


def summary(drawn, seeds, trials, ahead):
    results = [replay(table, trials, seed, ahead) for table, seed in zip(drawn, seeds, strict=True)]
    medians = {method: statistics.median(result[method] for result in results) for method in results[0]}
    found = sorted(result["guided"] for result in results)
    return {
        "table": drawn[0].name,
        "times": drawn[0].origin,
        "families": ", ".join(drawn[0].families),
        "configs": len(drawn[0].times_ms),
        **{method: f"{median:.1%}" for method, median in medians.items()},
        "guided, 9 in 10": f"{found[math.ceil(0.9 * len(found)) - 1]:.1%}",
        "seeds within 1%": f"{sum(regret <= GOAL for regret in found)} of {len(found)}",
        "goal": "met" if medians["guided"] <= GOAL else "missed",
    }


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="with tables from .ci/gpu")
    parser.add_argument("--trials", type=positive, default=30)
    parser.add_argument("--seeds", type=positive, default=41, help="how many")
    parser.add_argument("--first-seed", type=int, default=1000, help="those below 1000 are for working on the search")
    parser.add_argument("--ahead", type=positive, default=AHEAD, help="how many compiles run ahead of the timer")
    parser.add_argument("--roughness", type=positive, default=1, help="multiplies the synthetic effects")
    options = parser.parse_args(arguments)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    try:
        drawings = tables(options.folders, seeds, options.roughness)
        rows = [summary(drawn, seeds, options.trials, options.ahead) for drawn in drawings]
    except ArgumentError as error:
        parser.error(str(error))
    print(f"Time above the table's best after {options.trials} trials: the median of {len(seeds)} seeds")
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main(sys.argv[1:])
