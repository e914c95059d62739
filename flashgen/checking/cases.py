"""The cases of the short gate and of the whole one."""

import math
from itertools import islice

from flashgen.checking.backward.cases import BackwardMaker
from flashgen.checking.forward_cases import Maker, problem_of, tile_tokens
from flashgen.checking.inputs import Case
from flashgen.checking.verdicts import Level
from flashgen.kernels import Variant

__all__ = ["cases", "problem_of", "tile_tokens"]


def cases(variant: Variant, level: Level) -> list[Case]:
    maker = (BackwardMaker if variant.spec.backward else Maker)(variant)
    short = [*maker.short_numerics(), *maker.short_features()]
    if level == "short":
        return short
    # A large group multiplies the work of every case, so it gets only the first few of each list.
    count = 3 if _tiles_per_token(variant) > 2 else None
    return [*short, *islice(maker.more_numerics(), count), *islice(maker.more_features(), count)]


def _tiles_per_token(variant: Variant) -> int:
    """For one KV head, in the smallest case that the variant takes."""
    return math.ceil(variant.pack / variant.block_m)
