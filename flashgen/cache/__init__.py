"""The on-disk cache of winners, binaries, correctness check results and trial logs."""

from flashgen.cache.store import Cache, CheckStore, rank_winners
from flashgen.cache.trials import Trial, TrialLog
from flashgen.cache.winners import Winner

__all__ = ["Cache", "CheckStore", "Trial", "TrialLog", "Winner", "rank_winners"]
