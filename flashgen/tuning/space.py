"""The feasible configs of a search, and the distributions that describe them to Optuna."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from flashgen.kernels import Variant
from flashgen.tuning.surrogate import Floats

LOG_SPAN = 16  # a knob whose largest value is more than this many times its smallest has a log scale


class FamilySpace:
    """Holds one family's feasible variants, best estimate first. A config's number is its index among them."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self.variants, self.knobs = variants, list(variants[0].knobs)
        settings = [[getattr(variant, knob) for variant in variants] for knob in self.knobs]
        self.values = {knob: sorted(set(column)) for knob, column in zip(self.knobs, settings, strict=True)}
        self._numbers = {point: number for number, point in enumerate(zip(*settings, strict=True))}
        self._ranks = np.array([np.unique(column, return_inverse=True)[1] for column in settings])
        self._counts = self._ranks.max(axis=1, keepdims=True) + 1

    @property
    def coordinates(self) -> Floats:
        """Returns a row for each knob, with each config's value scaled to the range 0 to 1."""
        coordinates: Floats = self._ranks / np.maximum(self._counts - 1, 1)
        return coordinates

    def __contains__(self, variant: Variant) -> bool:
        return tuple(getattr(variant, knob) for knob in self.knobs) in self._numbers

    def number(self, config: Mapping[str, Any]) -> int:
        return self._numbers[tuple(config[knob] for knob in self.knobs)]

    def distances(self, wanted: Mapping[str, Any]) -> Floats:
        """Returns the distance from each config to a point that need not be feasible."""
        ranks = [[np.interp(wanted[knob], values, range(len(values)))] for knob, values in self.values.items()]
        distances: Floats = (np.abs(self._ranks - ranks) / self._counts).sum(axis=0)
        return distances


class SearchSpace:
    """Holds all families' configs. A trial's params are its config: `family`, and that family's knobs."""

    def __init__(self, ranked: Iterable[Sequence[Variant]]) -> None:
        """Takes each family's feasible variants, with the fastest family first."""
        self.families = {variants[0].family: FamilySpace(variants) for variants in ranked}
        self.dropped: set[str] = set()  # families that get no more trials
        values: dict[str, list[int]] = {}
        for family in self.families.values():
            for knob, taken in family.values.items():
                values[knob] = sorted({*values.get(knob, ()), *taken})
        self.distributions: dict[str, BaseDistribution] = {"family": CategoricalDistribution(list(self.families))}
        self.distributions |= {knob: _distribution(taken) for knob, taken in values.items()}

    def __len__(self) -> int:
        return sum(len(family.variants) for family in self.families.values())

    def variant(self, config: Mapping[str, Any]) -> Variant:
        family = self.families[config["family"]]
        return family.variants[family.number(config)]


def _distribution(values: Sequence[int]) -> BaseDistribution:
    """Returns a knob's distribution. Sizes are integers and not categories, so that a sampler knows their order."""
    low, high = values[0], values[-1]
    if isinstance(low, bool):
        return CategoricalDistribution(values)
    if 0 < LOG_SPAN * low < high:
        return IntDistribution(low, high, log=True)
    return IntDistribution(low, high, step=math.gcd(*(value - low for value in values)) or 1)
