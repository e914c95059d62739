"""The worker's jobs, cut down for a stand-in GPU that needs no warming and emulates every launch."""

from flashgen.checking import verdicts
from flashgen.tuning import timer


def time_trial(*arguments):
    timer.WARM_UP_SECONDS = 0
    return timer.time_trial(*arguments)


def time_finalists(*arguments):
    timer.WARM_UP_SECONDS = 0
    return timer.time_finalists(*arguments)


def run_check(device, variant, binary, level, problem):
    return verdicts.run_check(device, variant, binary, "short", None)
