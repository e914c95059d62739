"""The cases of the short check and of the full check."""

import math
from itertools import islice

from flashgen.checking.backward.cases import BackwardCaseGenerator
from flashgen.checking.forward_cases import CaseGenerator
from flashgen.checking.inputs import Case
from flashgen.checking.levels import Level
from flashgen.kernels import Variant


def cases(variant: Variant, level: Level) -> list[Case]:
    generator = (BackwardCaseGenerator if variant.spec.backward else CaseGenerator)(variant)
    short = [*generator.short_numerics(), *generator.short_features(), *generator.short_sparsity()]
    if level == "short":
        return short
    # A large group multiplies the work of every case, so it gets only the first few of each list.
    count = 3 if _tiles_per_token(variant) > 2 else None
    more = generator.more_numerics(), generator.more_features(), generator.more_sparsity()
    return [*short, *(case for listed in more for case in islice(listed, count))]


def _tiles_per_token(variant: Variant) -> int:
    """Returns how many tiles one token of one KV head fills, in the smallest case that the variant takes."""
    return math.ceil(variant.packed_heads / variant.block_m)
