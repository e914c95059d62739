"""The on-disk cache of winners, binaries, correctness check results and trial logs."""

from flashgen.cache.store import Cache, rank_winners
from flashgen.cache.trials import Trial, TrialLog
from flashgen.cache.winners import Winner

__all__ = ["Cache", "Trial", "TrialLog", "Winner", "rank_winners"]
