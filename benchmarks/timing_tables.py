"""The time of every config of a search space: read from a GPU's run, or made up."""

import csv
import functools
import itertools
import json
import math
import random
from dataclasses import dataclass

from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS, Gpu
from flashgen.kernels import Variant, variants
from flashgen.problem import Problem

# The effects that the estimator does not know: spreads of the log of time. They come from what has been published of
# such kernels, and no search had a say in them. Changing one voids the figures in docs/search.md.
FAMILY = 0.15  # of each family as a whole
UNIT = 0.05  # the rate of each unit that can bound a kernel
SWITCH = 0.04  # on against off: published gains of overlap, ping-pong and persistence run from 0 to 13%
TREND = 0.08  # from one end of a knob's range to the other, as a random walk
INTERACTION = 0.02  # of each pair of knobs, at the ends of their ranges
BINARY = 0.01  # ptxas's luck with each binary's schedule
REGISTERS = 8  # how far ptxas's count lies from the arithmetic, which moves occupancy and decides spills
CLIFF = (0.03, 0.10)  # the cost of taking so much shared memory that L1 shrinks
WAVE = (0.0, 0.5)  # how much of an unfilled last wave costs more than the model says


@dataclass(frozen=True)
class Table:
    name: str
    origin: str  # "measured" or "synthetic"
    problem: Problem
    times_ms: dict[Variant, float]  # infinite for a config that spills or fails

    @functools.cached_property
    def families(self):
        """Each family's variants, which `times_ms` holds together and with the best estimate first."""
        return {family: list(ranked) for family, ranked in itertools.groupby(self.times_ms, lambda v: v.family)}


def read_table(path):
    """A table-N.csv that `.ci/gpu` wrote, with the table-N.json beside it."""
    try:
        about = json.loads(path.with_suffix(".json").read_text())
        rows = list(csv.DictReader(path.read_text().splitlines()))
        named = {gpu.name: gpu for gpu in GPUS.values()}
        gpu = Gpu(**about["limits"]) if "limits" in about else named[about["gpu"]]
        problem = Problem(**about["problem"])
        ranked = variants(problem, gpu, about["pinned"])
        knobs = ranked[0].config
        timed = {tuple(row[knob] for knob in knobs): float(row["measured_ms"] or math.inf) for row in rows}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{path} is no table of today's knobs ({error!r}): make one with .ci/gpu") from None
    times = {v: timed[key] for v in ranked if (key := tuple(map(str, v.config.values()))) in timed}
    if not 0 < min(times.values(), default=0) < math.inf:
        raise ArgumentError(f"{path} has no time for any of today's configs: make one with .ci/gpu")
    return Table(f"{path.parent.name}/{path.stem}", "measured", problem, times)


def synthetic_table(name, problem, families, seed, roughness=1.0):
    """The estimator's times for each family's variants, with effects drawn from `seed` and scaled by `roughness`."""
    times = {}
    for ranked in families:
        times |= _synthetic_times(f"{name} {ranked[0].family}", problem, ranked, seed, roughness)
    return Table(name, "synthetic", problem, times)


def _synthetic_times(name, problem, ranked, seed, roughness):
    chance = random.Random(f"{name} {seed}")
    knobs = {knob: sorted({getattr(variant, knob) for variant in ranked}) for knob in ranked[0].knobs}
    places = {
        knob: {value: index / (len(values) - 1) - 0.5 for index, value in enumerate(values)}
        for knob, values in knobs.items()
        if len(values) > 1
    }
    biases = {}
    for knob, values in places.items():
        step = SWITCH if len(values) == 2 else TREND / math.sqrt(len(values) - 1)
        biases[knob] = dict(zip(values, itertools.accumulate(chance.gauss(0, step) for _ in values), strict=True))
    pairs = {pair: chance.gauss(0, INTERACTION) for pair in itertools.combinations(places, 2)}
    earned = chance.random()  # how much of the estimator's handicap for unproven choices is real
    wave, cliff = chance.uniform(*WAVE), chance.uniform(*CLIFF)
    edge = chance.uniform(0.5, 1) * ranked[0].gpu.sm.shared_per_sm

    @functools.cache
    def fixed(*key):
        return random.Random(f"{name} {seed} {key}").gauss(0, 1)

    def time_ms(variant):
        binary, handicap = _facts(variant)
        # Most of ptxas's surprise belongs to the tile, and the rest to the binary.
        surprise = 0.8 * fixed("registers", variant.tile_shape) + 0.6 * fixed("registers", binary)
        registers = variant.registers + round(REGISTERS * surprise)
        if registers > variant.register_limit:
            return math.inf
        model = variant.estimate(problem, registers)
        at = {knob: values[getattr(variant, knob)] for knob, values in places.items()}
        effects = (
            FAMILY * fixed("family"),
            UNIT * fixed("unit", model.bound),
            sum(bias[getattr(variant, knob)] for knob, bias in biases.items()),
            sum(2 * weight * at[a] * at[b] for (a, b), weight in pairs.items()),
            cliff * (variant.shared_bytes * model.blocks_per_sm > edge),
            wave * math.log(math.ceil(model.waves) / model.waves) * (model.waves > 1),
            BINARY * fixed("schedule", binary),
        )
        return model.ms * handicap ** (earned - 1) * math.exp(roughness * math.fsum(effects))

    return {variant: time_ms(variant) for variant in ranked}


@functools.cache
def _facts(variant):
    """These are the same for every seed, and slow to find."""
    return variant.summary, variant.work().handicap
