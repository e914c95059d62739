"""With this folder on PYTHONPATH, a command and its workers skip the warm-up, which the stand-in GPU does not need."""

from flashgen.tuning import timer

timer.WARM_UP_SECONDS = 0
