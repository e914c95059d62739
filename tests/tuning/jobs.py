"""The worker's jobs, cut down for a stand-in GPU that needs no warming and emulates every launch."""

from flashgen.checking import verdicts
from flashgen.tuning import evaluators, timer


def time_trial(*arguments):
    timer.WARM_UP_SECONDS = 0
    return timer.time_trial(*arguments)


def time_finalists(*arguments):
    timer.WARM_UP_SECONDS = 0
    return timer.time_finalists(*arguments)


def run_check(device, variant, binary, level, problem):
    return verdicts.run_check(device, variant, binary, "short", None)


def install():
    """For the rest of this process. A job is pickled by its name, so every module must hold the same one."""
    timer.time_trial, timer.time_finalists = time_trial, time_finalists
    verdicts.run_check = evaluators.run_check = run_check
